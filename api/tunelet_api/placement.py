"""How a pod's programs learn their node rank, paths and resources: from environment variables named after fields."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

STALL_SECONDS = 1800

# What follows `python` in each container. A job keeps its image when the operator is upgraded, so these are fixed.
PROGRAMS = {
    "stage": ("-m", "tunelet_sidecar", "stage"),
    "sidecar": ("-m", "tunelet_sidecar", "sidecar"),
    "trainer": ("-m", "tunelet_trainer"),
}
EXPORT_PROGRAM = ("-m", "tunelet_sidecar", "export")
"""What follows `python` in the export pod's container."""

ExportPodChoice = Literal["auto", "always", "never"]


def variable(field: str) -> str:
    """Returns the name of the environment variable for a field of `Placement`."""
    return f"TUNELET_{field.upper()}"


class Placement(BaseModel):
    """What a program needs to know about the pod and the gang that it runs in."""

    job_file: Path
    work_dir: Path
    owner: str
    """The FineTuneJob's uid, which distinguishes this job from another with the same job manifest."""
    attempt: int
    """The number of that owner's attempt, from 0."""
    gang: str
    """The batch Job's uid, which is the same in all pods of one attempt and never reused."""
    node: int
    """This pod's node rank."""
    master_address: str
    master_port: int
    cpus: int
    gpus: int = 0
    """The GPUs that the pod requested. With any, it never falls back to the CPU."""
    memory: int | None = None
    """Bytes that the trainer may use: its container's limit, else the node's."""
    disk_request: int | None = None
    """The trainer's request for ephemeral storage in bytes, or 0. None if the work directory is not such storage."""
    disk_limit: int | None = None
    """The trainer's limit on ephemeral storage, else the node's."""
    sidecar_disk: int = 0
    """The sidecar's request for ephemeral storage, which is its limit where a cluster sets both."""
    stage_disk: int = 0
    """The same for stage."""
    work_size_limit: int | None = None
    """The `sizeLimit` of the work directory's volume."""
    stall_seconds: int = STALL_SECONDS
    """The stall timeout. It is not in the job file, where an image older than that field would reject it."""
    export_pod: ExportPodChoice = "never"
    """When the gang leaves the final export to an export pod. An operator that cannot start one does not set it."""
    export_memory: int | None = None
    """In the export pod, the `status.export.memoryBytes` that the pod was sized for."""
    export_disk: int | None = None
    """The same for `diskBytes`."""
    publish_secrets: Path | None = None
    """The folder that has a subfolder for each `secretName` of `output.publish`."""
    outcome_file: Path
    """Where the program writes its termination message."""
    pod_ip: str | None = None
    """Where the sidecar serves /status."""
    shared_host: bool = False
    """Whether all nodes run on one machine, and split its GPUs among them."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        """Reads a placement from `TUNELET_*` variables."""
        return cls.model_validate(
            {field: environment[variable(field)] for field in cls.model_fields if variable(field) in environment}
        )

    def environment(self) -> dict[str, str]:
        """Returns the `TUNELET_*` variables for this placement."""
        return {variable(field): str(value) for field, value in self if value is not None}
