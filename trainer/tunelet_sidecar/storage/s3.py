"""An S3 prefix as a store."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    CredentialRetrievalError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
)
from s3transfer.exceptions import RetriesExceededError

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Storage
from tunelet_sidecar.storage.store import Versioned

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_DENIED = {"AuthorizationHeaderMalformed", "ExpiredToken", "InvalidToken"}


class _AbsentError(Exception):
    pass


class _ChangedError(Exception):
    pass


@cache
def _client(storage: Storage) -> "S3Client":
    default: Literal["path", "auto"] = "path" if storage.endpoint else "auto"
    config = Config(
        s3={"addressing_style": default if storage.path_style is None else "path" if storage.path_style else "virtual"},
        retries={"mode": "standard", "total_max_attempts": 4},
        connect_timeout=5,
        max_pool_connections=32,
        # Several S3-compatible stores refuse boto3's default checksums. Manifests hold our own.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return boto3.Session().client("s3", endpoint_url=storage.endpoint, region_name=storage.region, config=config)


class S3Store:
    def __init__(self, uri: str, storage: Storage) -> None:
        self._bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        self._prefix, self._storage = prefix.strip("/"), storage

    def _key(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def uri(self, key: str = "") -> str:
        return f"s3://{self._bucket}/{self._key(key)}"

    @contextmanager
    def _doing(self, action: str, key: str) -> Iterator["S3Client"]:
        """Only an error's code or kind is passed on: its own message may quote the access key."""
        what = f"Cannot {action} {self.uri(key)}"
        try:
            yield _client(self._storage)
        except ClientError as error:
            code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
            if code == "NoSuchBucket":
                raise JobError(Reason.BUCKET_NOT_FOUND, f"{what}: there is no bucket {self._bucket}") from None
            if status == 404 and action == "read":
                raise _AbsentError from None
            if status in (404, 409, 412) and action == "claim":
                raise _ChangedError from None
            if status in (401, 403) or code in _DENIED:
                raise JobError(Reason.STORAGE_DENIED, f"{what}: the store refused the credentials ({code})") from None
            raise JobError(Reason.STORAGE_UNAVAILABLE, f"{what}: the store answered {status} {code}") from None
        except (NoCredentialsError, PartialCredentialsError, CredentialRetrievalError) as error:
            raise JobError(Reason.STORAGE_DENIED, f"{what}: no credentials ({error})") from None
        except ParamValidationError:
            raise JobError(Reason.INVALID_SPEC, f"{what}: {self._bucket!r} is not a bucket's name") from None
        except (BotoCoreError, Boto3Error, RetriesExceededError) as error:
            if isinstance(error.__context__, ValueError):  # http.client refuses a header, and quotes it.
                raise JobError(Reason.STORAGE_DENIED, f"{what}: a credential holds a line break") from None
            where = self._storage.endpoint or "the store"
            raise JobError(Reason.STORAGE_UNAVAILABLE, f"{what}: {type(error).__name__} from {where}") from None
        except ValueError as error:
            raise JobError(Reason.INVALID_SPEC, f"{what}: {error}") from None

    def sizes(self, folder: str) -> dict[str, int]:
        prefix = f"{self._key(folder)}/".lstrip("/")  # With the slash, run1 does not match run10.
        with self._doing("list", folder) as s3:
            pages = s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            found = (item for page in pages for item in page.get("Contents", ()) if not item["Key"].endswith("/"))
            return {item["Key"].removeprefix(prefix): item["Size"] for item in found}

    def read(self, key: str) -> Versioned | None:
        with suppress(_AbsentError), self._doing("read", key) as s3:
            answer = s3.get_object(Bucket=self._bucket, Key=self._key(key))
            return Versioned(answer["Body"].read(), answer["ETag"])
        return None

    def write(self, key: str, content: bytes) -> None:
        with self._doing("write", key) as s3:
            s3.put_object(Bucket=self._bucket, Key=self._key(key), Body=content)

    def swap(self, key: str, content: bytes, version: str | None) -> bool:
        condition: dict[str, Any] = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with suppress(_ChangedError), self._doing("claim", key) as s3:
            s3.put_object(Bucket=self._bucket, Key=self._key(key), Body=content, **condition)
            return True
        return False

    def upload(self, source: Path, key: str) -> None:
        # upload_file would flatten the error into text.
        with source.open("rb") as file, self._doing("write", key) as s3:
            s3.upload_fileobj(file, self._bucket, self._key(key))

    def download(self, key: str, target: Path) -> bool:
        if not self._key(key):
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(_AbsentError), self._doing("read", key) as s3:
            s3.download_file(self._bucket, self._key(key), str(target))
            return True
        return False

    def delete(self, key: str) -> None:
        # One by one: some stores refuse a batch without Content-MD5.
        with self._doing("delete", key) as s3:
            s3.delete_object(Bucket=self._bucket, Key=self._key(key))
