"""The status of a FineTuneJob."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from tunelet_api.defaults import JobDefaults
from tunelet_api.report import Export, Facts, Printable
from tunelet_api.schema import Record

Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
ConditionType = Literal[
    "Scheduled", "Running", "Checkpointed", "Published", "Suspended", "Succeeded", "Failed", "Finished"
]


def duration(seconds: int) -> str:
    """Formats seconds in the two largest units, as kubectl writes an age."""
    minutes = seconds // 60
    hours = minutes // 60
    days = hours // 24
    if days:
        return f"{days}d{hours % 24}h"
    if hours:
        return f"{hours}h{minutes % 60}m"
    return f"{minutes}m{seconds % 60}s" if minutes else f"{seconds}s"


class Phase(StrEnum):
    """Where a job is in its lifecycle."""

    PENDING = "Pending"
    STAGING = "Staging"
    TRAINING = "Training"
    PUBLISHING = "Publishing"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Condition(Record):
    """One aspect of the job's state, in Kubernetes' standard form."""

    type: ConditionType
    """What the condition is about. `Finished` is true after both success and failure."""
    status: Literal["True", "False"]
    """Whether the condition is true."""
    reason: Printable
    """The cause, as one word."""
    message: Printable
    """The cause and, where something is wrong, the fix."""
    observed_generation: int
    """Generation of the job for which it was set."""
    last_transition_time: Timestamp
    """When `status` last changed."""


class Status(Facts):
    """What the pods have reported, and the operator's record of the job's attempts."""

    phase: Phase | None = None
    """A one-word summary of the conditions."""
    conditions: list[Condition] = Field(
        [], json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """The job's state, and the reason for it."""
    start_time: Timestamp | None = None
    """When the job was first neither suspended nor queued."""
    completion_time: Timestamp | None = None
    """When the job succeeded or failed. It is removed if an edit starts the job again."""
    output_uri: Printable | None = None
    """`output.uri`, or the default output that the job has got."""
    export: Export | None = None
    """Set once training has ended, if an export pod publishes the result. Later attempts start only that pod."""
    result_digest: str | None = None
    """Digest of the formats, destinations and scoring that the last pods were given. An edit that changes it starts a
    finished job again."""
    observed_generation: int | None = None
    """Generation of the job that the operator last reconciled."""
    observed_length: str | None = None
    """`training.maxSteps`, or else `training.epochs`, as last reconciled. After a change, the job trains again."""
    first_attempt_at_length: int | None = None
    """The first attempt since that length was changed. A result of an earlier one no longer counts."""
    restarts: int = 0
    """Attempts before the current one, whatever ended them."""
    retries: int = 0
    """Restarts that count against `run.backoffLimit`, since the checkpoint last advanced."""
    restarts_without_progress: int | None = None
    """Restarts that count against `run.maxRestartsWithoutProgress`, since the checkpoint last advanced."""
    highest_checkpoint_step: int | None = None
    """The highest step that was ever stored. Only a checkpoint beyond it counts as progress."""
    retry_at: Timestamp | None = None
    """When the next attempt starts, while the job backs off."""
    last_progress_time: Timestamp | None = None
    """When the phase, the step, the checkpoint or the export's progress last changed."""
    active_since: Timestamp | None = None
    """Since when the job has been neither suspended, queued nor finished."""
    active_seconds: int | None = None
    """Active time before `activeSince`, which counts against `run.activeDeadlineSeconds`."""
    trainer_image: str | None = None
    """Image of the first attempt that ran. Later ones use it too, so that an upgrade does not change a running job."""
    defaults: JobDefaults | None = None
    """The chart's `jobDefaults` when the job began. It keeps them, so that a change of the chart moves no job."""
    requested_disk_bytes: int | None = None
    """Set once an attempt has run out of disk. Later ones request this much, unless the job names its own amount."""
    score: str | None = None
    """One of `scores` in readable form, such as `exact 0.03 -> 0.82`: the gate's first, else the first grader's."""
    eta: str | None = None
    """`progress.etaSeconds` in readable form, such as `1h5m`."""

    def condition(self, kind: ConditionType) -> Condition | None:
        """Returns the condition of that type, if it is set."""
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def holds(self, kind: ConditionType) -> bool:
        """Returns whether the condition of that type is set and true."""
        return any(condition.type == kind and condition.status == "True" for condition in self.conditions)
