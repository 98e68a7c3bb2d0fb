"""The operator's own settings, which the chart passes as JSON."""

from typing import Any, Literal

from tunelet_api.schema import Record


class Config(Record):
    trainer_image: str
    trainer_pull_policy: str = "IfNotPresent"
    trainer_pull_secrets: list[dict[str, str]] = []
    namespaces: list[str] = []
    """Those whose jobs are run. None means all."""
    own_namespace: str = ""
    own_name: str = ""
    """Of the operator's service account and of its Lease."""
    status_readers: list[dict[str, Any]] | None = None
    """The peers that a job's NetworkPolicy lets reach the status port. None means that jobs get no policy."""
    log_format: Literal["json", "text"] = "json"
