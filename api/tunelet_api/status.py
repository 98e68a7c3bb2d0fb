"""The status of a FineTuneJob."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from tunelet_api.report import Facts
from tunelet_api.schema import Record

Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
ConditionType = Literal[
    "Scheduled", "Running", "Checkpointed", "Published", "Suspended", "Succeeded", "Failed", "Finished"
]


class Phase(StrEnum):
    PENDING = "Pending"
    STAGING = "Staging"
    TRAINING = "Training"
    PUBLISHING = "Publishing"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Condition(Record):
    type: ConditionType
    """What the condition is about. `Finished` is true at either end."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """The cause, as one word."""
    message: str
    """The cause and, where something is wrong, the fix."""
    observed_generation: int
    """Generation of the job for which it was set."""
    last_transition_time: Timestamp
    """When `status` last changed."""


class Status(Facts):
    phase: Phase | None = None
    """The conditions in one word."""
    conditions: list[Condition] = Field(
        [], json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """What happens, and why."""
    observed_generation: int | None = None
    """Generation of the job that the operator last acted on."""
    restarts: int = 0
    """Attempts before the current one, whatever ended them."""
    retries: int = 0
    """Those restarts that count against `run.backoffLimit`."""
    retry_at: Timestamp | None = None
    """After a crash or an incomplete gang, when the next attempt starts."""
    active_since: Timestamp | None = None
    """Since when the job has been neither suspended, queued nor finished."""
    active_seconds: int | None = None
    """The time before that which counts against `run.activeDeadlineSeconds`."""
    trainer_image: str | None = None
    """Image of the first attempt that ran. Later ones use it too, so that an upgrade does not change a running job."""
    eta: str | None = None
    """`progress.etaSeconds` for people."""

    def condition(self, kind: ConditionType) -> Condition | None:
        return next((found for found in self.conditions if found.type == kind), None)

    def holds(self, kind: ConditionType) -> bool:
        return any(found.type == kind and found.status == "True" for found in self.conditions)
