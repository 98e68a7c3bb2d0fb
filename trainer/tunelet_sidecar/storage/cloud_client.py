"""Creates and caches obstore's clients for Google Cloud Storage and Azure Blob Storage.

obstore finds the credentials: in `GOOGLE_*` and `AZURE_*` variables, else through workload identity.
"""

import os
import re
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Storage
from tunelet_sidecar.storage.certificates import ca_file

Client = AzureStore | GCSStore

_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*")
_VARIABLE_PREFIXES = {"gs": "GOOGLE_", "az": "AZURE_"}
_SHORTEST_SECRET = 8


def _options(storage: Storage, retry_seconds: float) -> dict[str, Any]:
    # Plain HTTP is used only where the user has named such an endpoint.
    options: dict[str, Any] = {"allow_http": True, "connect_timeout": "5s", "timeout": "120s"}
    if storage.ca_bundle:
        options["root_certificate"] = Path(ca_file(storage.ca_bundle).name).read_bytes()
    backoff = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=3), "base": 2}
    retries = {"backoff": backoff, "max_retries": 1000, "retry_timeout": timedelta(seconds=retry_seconds)}
    return {"client_options": options, "retry_config": retries}


def _google(bucket: str, storage: Storage, options: dict[str, Any]) -> GCSStore:
    if storage.endpoint:
        options["base_url"] = storage.endpoint.rstrip("/")
    return GCSStore(bucket, **options)


def _azure(container: str, storage: Storage, options: dict[str, Any]) -> AzureStore:
    account = storage.azure_account or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    if not account:
        fix = "set storage.azureAccount, or the variable AZURE_STORAGE_ACCOUNT_NAME"
        raise JobError(Reason.INVALID_SPEC, f"az://{container} needs a storage account: {fix}")
    if storage.endpoint:
        options["endpoint"] = storage.endpoint.rstrip("/")
    return AzureStore(container, account_name=account, **options)


@cache
def client(scheme: str, bucket: str, storage: Storage, retry_seconds: float) -> Client:
    """Returns the shared client for a bucket. It retries each failing request for that long."""
    if not _BUCKET_NAME.fullmatch(bucket):
        raise JobError(Reason.INVALID_SPEC, f"{bucket!r} is not a bucket's name")
    create = _google if scheme == "gs" else _azure
    try:
        return create(bucket, storage, _options(storage, retry_seconds))
    except BaseError:  # Its message may quote a key.
        problem = f"the credentials that the {_VARIABLE_PREFIXES[scheme]}* variables name are missing or malformed"
        raise JobError(Reason.STORAGE_DENIED, f"Cannot open {scheme}://{bucket}: {problem}") from None


def forget_credentials() -> None:
    """Drops the cached clients, which keep the credentials that they started with. The next one reloads them."""
    client.cache_clear()


def without_credentials(text: str) -> str:
    """Returns the text with the values of the clouds' variables masked."""
    for name, value in os.environ.items():
        if name.startswith(tuple(_VARIABLE_PREFIXES.values())) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return text
