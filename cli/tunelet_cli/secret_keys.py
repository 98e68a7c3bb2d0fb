"""The variables in which the Secret of `storage.secretName` holds each cloud's keys."""

from typing import NamedTuple


class SecretKeys(NamedTuple):
    """One cloud's variables."""

    usual: tuple[str, ...]
    """What a Secret has in the manual's example."""
    one_of: tuple[str, ...]
    """With one of these, the Secret logs in instead of the user."""
    others: tuple[str, ...]
    """What may go with it."""
    replaces: tuple[str, ...]
    """Prefixes of the user's own variables that would otherwise be sent too, or instead."""


_KEYS = {
    "s3://": SecretKeys(
        usual=("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        one_of=("AWS_ACCESS_KEY_ID",),
        others=("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
        replaces=("AWS_SESSION_TOKEN",),
    ),
    "gs://": SecretKeys(
        usual=("GOOGLE_SERVICE_ACCOUNT_KEY",),
        one_of=("GOOGLE_SERVICE_ACCOUNT_KEY",),
        others=(),
        replaces=("GOOGLE_",),
    ),
    "az://": SecretKeys(
        usual=("AZURE_STORAGE_ACCOUNT_KEY",),
        one_of=("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_KEY"),
        others=("AZURE_STORAGE_ACCOUNT_NAME",),
        replaces=("AZURE_",),
    ),
}


def keys_for(uri: str) -> SecretKeys:
    """Returns the variables for a URI in a bucket."""
    return next(keys for scheme, keys in _KEYS.items() if uri.startswith(scheme))
