"""The operator's configuration."""

from typing import Any, Literal

from tunelet_api.defaults import JobDefaults
from tunelet_api.schema import Record


class Config(Record):
    """The settings that the chart passes as JSON in `TUNELET_CONFIG`."""

    trainer_image: str
    trainer_pull_policy: str = "IfNotPresent"
    trainer_pull_secrets: list[dict[str, str]] = []
    set_fs_group: bool = True
    """Whether a pod that writes to a PVC gets an fsGroup. OpenShift assigns one itself, and rejects any other."""
    job_defaults: JobDefaults = JobDefaults()
    """What a new job gets where its manifest says nothing."""
    namespaces: list[str] = []
    """The namespaces to watch. Empty means all."""
    own_namespace: str = ""
    """The namespace that the operator runs in."""
    own_name: str = ""
    """The name of the operator's service account and of its Lease."""
    status_readers: list[dict[str, Any]] | None = None
    """The peers that a job's NetworkPolicy lets reach the status port. None means that jobs get no NetworkPolicy."""
    egress: list[dict[str, Any]] = []
    """Egress rules for a job's pods, besides traffic among themselves. Empty leaves egress unrestricted."""
    log_format: Literal["json", "text"] = "json"
