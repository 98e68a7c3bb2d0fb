"""Creates and caches boto3 clients, configured to work with S3-compatible object stores too."""

import threading
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

import boto3
from botocore.config import Config

from tunelet_api.spec import Storage
from tunelet_sidecar.storage.certificates import ca_file
from tunelet_sidecar.storage.transfer import CONCURRENT_PARTS, backoff

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_THROTTLED_RETRIES = 10

_cache_lock = threading.Lock()


def _wait_out_throttling(response: Any, attempts: int, **_: Any) -> float | None:
    """Tells botocore to keep retrying a throttled request, for about 20 seconds. Its own four tries may take one."""
    is_throttled = response is not None and response[0].status_code in (429, 503)
    return backoff(attempts) if is_throttled and attempts <= _THROTTLED_RETRIES else None


def _addressing_style(storage: Storage) -> Literal["auto", "path", "virtual"]:
    if storage.path_style is None:
        return "path" if storage.endpoint else "auto"
    return "path" if storage.path_style else "virtual"


@cache
def _client(storage: Storage) -> tuple["S3Client", boto3.Session]:
    config = Config(
        s3={"addressing_style": _addressing_style(storage)},
        retries={"mode": "standard", "total_max_attempts": 4},
        connect_timeout=5,
        max_pool_connections=4 * CONCURRENT_PARTS,
        # Several S3-compatible stores refuse boto3's default checksums. The folder manifests hold SHA-256s.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    verify = ca_file(storage.ca_bundle).name if storage.ca_bundle else None
    session = boto3.Session()
    s3 = session.client("s3", storage.region, endpoint_url=storage.endpoint, verify=verify, config=config)
    s3.meta.events.register_first("needs-retry.s3", _wait_out_throttling)  # type: ignore[arg-type]
    return s3, session


def client(storage: Storage) -> "S3Client":
    """Returns the shared client for these settings."""
    with _cache_lock:
        return _client(storage)[0]


def forget_credentials() -> None:
    """Drops the cached clients, which keep the credentials that they started with. The next one reloads them."""
    with _cache_lock:
        _client.cache_clear()


def without_credentials(text: str, storage: Storage) -> str:
    """Returns the text with the client's credentials masked."""
    with _cache_lock:
        credentials = _client(storage)[1].get_credentials()
    if not credentials:
        return text
    keys = credentials.get_frozen_credentials()
    for secret in (keys.token, keys.secret_key, keys.access_key):
        if secret:
            text = text.replace(secret, "***")
    return text
