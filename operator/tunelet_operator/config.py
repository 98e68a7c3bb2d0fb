"""The operator's own settings, which the chart passes as JSON."""

from tunelet_api.schema import Record


class Config(Record):
    trainer_image: str
    trainer_pull_policy: str = "IfNotPresent"
    trainer_pull_secrets: list[dict[str, str]] = []
