"""The `Store` for a prefix in Amazon S3, or in any object store with its API."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    CredentialRetrievalError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
)

from tunelet_api.reasons import JobError, Reason
from tunelet_pod.process import log
from tunelet_sidecar.storage.bucket import Bucket, NotFoundError, PreconditionError, RangeError, Stat, reason_of
from tunelet_sidecar.storage.remote import RemoteFile
from tunelet_sidecar.storage.s3_client import client, forget_credentials, without_credentials
from tunelet_sidecar.storage.s3_dialect import Dialect, probe
from tunelet_sidecar.storage.s3_objects import S3Object
from tunelet_sidecar.storage.store import Versioned
from tunelet_sidecar.storage.transfer import (
    NO_HOOKS,
    PART_BYTES,
    RestartError,
    UploadHooks,
    read_parts,
    retrying,
    send_parts,
)

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_CHUNK_BYTES = 2**19

_dialects: dict[tuple[str | None, str], Dialect] = {}
_dialects_lock = threading.Lock()


class S3Store(Bucket):
    """Implements `ObjectStore` with boto3."""

    @contextmanager
    def _request(self, action: str, key: str) -> Iterator["S3Client"]:
        """Yields a client, and translates boto3's errors into a `JobError` that never quotes a credential."""
        what = f"Cannot {action} {self.uri(key)}"
        try:
            yield client(self._storage)
        except ClientError as error:
            raise self._response_error(error, what, action) from None
        except CredentialRetrievalError as error:  # Its message may quote what a credential process printed.
            cause = f"{what}: the provider {error.kwargs['provider']} gave no credentials"
            raise JobError(Reason.CREDENTIALS_UNAVAILABLE, cause) from None
        except (NoCredentialsError, PartialCredentialsError) as error:
            forget_credentials()
            cause = f"{what}: no credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY ({error})"
            raise JobError(Reason.STORAGE_DENIED, cause) from None
        except ParamValidationError:
            raise JobError(Reason.INVALID_SPEC, f"{what}: {self._bucket!r} is not a bucket's name") from None
        except BotoCoreError as error:
            raise self._connection_error(error, what) from None
        except ValueError as error:
            raise JobError(Reason.INVALID_SPEC, f"{what}: {error}") from None

    def _response_error(self, error: ClientError, what: str, action: str) -> Exception:
        """Returns the exception to raise for an error response."""
        code = error.response["Error"].get("Code", "")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if error.operation_name.startswith("AssumeRole") and status != 403:
            return JobError(Reason.CREDENTIALS_UNAVAILABLE, f"{what}: STS gave no credentials ({code})")
        if code == "NoSuchBucket":
            return JobError(Reason.BUCKET_NOT_FOUND, f"{what}: there is no bucket {self._bucket}")
        if code == "NoSuchUpload" and error.operation_name == "UploadPart":  # No retry of this part can succeed.
            return RestartError(f"{what}: another process has aborted the upload")
        if status == 404 and action == "read":
            return NotFoundError()
        if status == 416 and action == "read":
            return RangeError(what)
        if (status in (409, 412) and action == "create") or (status in (404, 409, 412) and action == "replace"):
            return PreconditionError()
        reason = reason_of(status, code)
        if reason == Reason.STORAGE_DENIED:  # Its message may quote any access key.
            forget_credentials()
            cause = f"{what}: the object store refused the credentials ({code})"
            if code == "AccessDenied" and action == "write" and not self._storage.server_side_encryption:
                cause += "; if the bucket's policy requires an encryption header, set storage.serverSideEncryption"
            return JobError(reason, cause)
        cause = f"{what}: the object store answered {status} {code}"
        message = error.response["Error"].get("Message")
        if message and reason != Reason.STORAGE_UNAVAILABLE:
            cause += f": {without_credentials(message, self._storage)}"
        return JobError(reason, cause)

    def _connection_error(self, error: Exception, what: str) -> JobError:
        """Returns the exception to raise for a request that got no response."""
        if isinstance(error.__context__, ValueError):  # http.client refuses a header, and quotes it.
            return JobError(Reason.STORAGE_DENIED, f"{what}: a credential holds a line break")
        endpoint = self._storage.endpoint or "the object store"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            forget_credentials()
            return JobError(Reason.STORAGE_UNTRUSTED, f"{what}: the certificate of {endpoint} is not trusted")
        return JobError(Reason.STORAGE_UNAVAILABLE, f"{what}: {type(error).__name__} from {endpoint}")

    def _list(self, folder: str) -> dict[str, Stat]:
        prefix = f"{self._key(folder)}/".lstrip("/")  # With the slash, run1 does not match run10.
        with self._request("list", folder) as s3:
            pages = s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            items = (item for page in pages for item in page.get("Contents", ()) if not item["Key"].endswith("/"))
            return {item["Key"].removeprefix(prefix): Stat(item["Size"], item.get("ETag", "")) for item in items}

    def _stat(self, key: str) -> Stat | None:
        with suppress(NotFoundError), self._request("read", key) as s3:
            response = s3.head_object(Bucket=self._bucket, Key=self._key(key))
            return Stat(response["ContentLength"], response.get("ETag", ""))
        return None

    def read(self, key: str) -> Versioned | None:
        with suppress(NotFoundError), self._request("read", key) as s3:
            response = s3.get_object(Bucket=self._bucket, Key=self._key(key))
            return Versioned(response["Body"].read(), response["ETag"])
        return None

    def _get_range(self, key: str, start: int, length: int) -> tuple[bytes, str] | None:
        last = start + length - 1
        try:
            with self._request("read", key) as s3:
                response = s3.get_object(Bucket=self._bucket, Key=self._key(key), Range=f"bytes={start}-{last}")
                content = response["Body"].read()
        except NotFoundError:
            return None
        except RangeError:
            return b"", ""
        offset = 0 if "ContentRange" in response else start  # HTTP lets a server ignore the range, and send it all.
        return content[offset : offset + length], response.get("ETag", "")

    def _open(self, key: str, stat: Stat) -> RemoteFile:
        return replace(super()._open(key, stat), fetch_chunks=partial(self._fetch_chunks, key, stat.etag))

    def _fetch_chunks(self, key: str, etag: str, start: int, length: int) -> Iterator[bytes]:
        """Streams a range. Any response but the expected one is left to `_fetch`, which asks again."""
        last = start + length - 1
        with suppress(NotFoundError, RangeError), self._request("read", key) as s3:
            response = s3.get_object(Bucket=self._bucket, Key=self._key(key), Range=f"bytes={start}-{last}")
            with closing(response["Body"]) as body:
                if response.get("ETag") == etag and response.get("ContentLength") == length:
                    yield from body.iter_chunks(_CHUNK_BYTES)  # It raises if the response is cut short.
                    return
        yield self._fetch(key, etag, start, length)

    @contextmanager
    def _object(self, action: str, key: str) -> Iterator[S3Object]:
        with self._request(action, key) as s3:
            yield S3Object(s3, self._storage, self._bucket, self._key(key))

    def _dialect(self) -> Dialect:
        """Probes the bucket, once in each process."""
        bucket = (self._storage.endpoint, self._bucket)
        with _dialects_lock:
            if bucket not in _dialects:
                with self._object("write", f".write-test-{uuid.uuid4().hex[:8]}") as target:
                    _dialects[bucket] = probe(target)
            return _dialects[bucket]

    def notices(self) -> list[str]:
        return self._dialect().notices(f"s3://{self._bucket}")

    def write(self, key: str, content: bytes) -> None:
        with self._object("write", key) as target:
            target.put(content)

    def _may_write(self, key: str, version: str | None, condition: dict[str, Any]) -> bool:
        """Compares the version just before a write, where the object store's own condition cannot be relied on.

        That is so where it takes none, and for `If-Match` on a deleted key, which MinIO admits.
        """
        if condition and version is None:
            return True
        stat = self._stat(key)
        return version == (stat.etag if stat else None)

    def swap(self, key: str, content: bytes, version: str | None) -> bool:
        condition = self._dialect().condition(version)
        if not self._may_write(key, version, condition):
            return False
        with suppress(PreconditionError), self._object("replace" if version else "create", key) as target:
            target.put(content, **condition)
            return True
        return False

    def upload(self, source: Path, key: str, hooks: UploadHooks = NO_HOOKS) -> bool:
        if source.stat().st_size > PART_BYTES:
            return self._upload_in_parts(source, key, hooks)
        content = b"".join(read_parts(source, hooks))
        return retrying(lambda: self.swap(key, content, None), hooks.abandon)

    def _upload_in_parts(self, source: Path, key: str, hooks: UploadHooks) -> bool:
        condition = self._dialect().multipart_condition()
        hooks.raise_if_abandoned()
        with self._object("write", key) as target:
            upload_id = target.create_upload()

        def send(number: int, part: bytes) -> str:
            with self._object("write", key) as target:
                return target.upload_part(upload_id, number, part)

        is_complete = False
        try:
            etags = send_parts(read_parts(source, hooks), send, hooks)
            if self._may_write(key, None, condition):
                with suppress(PreconditionError), self._object("create", key) as target:
                    target.complete_upload(upload_id, etags, **condition)
                    is_complete = True
        finally:
            if not is_complete:
                target.abort_upload(upload_id)
        return is_complete

    def delete(self, key: str) -> None:
        # One by one: some object stores refuse a batch without Content-MD5.
        with self._request("delete", key) as s3:
            s3.delete_object(Bucket=self._bucket, Key=self._key(key))

    def abort_uploads(self, folders: tuple[str, ...]) -> None:
        """Aborts multipart uploads. That only saves space, so a refusal is a warning."""
        prefixes = tuple(f"{self._key(folder)}/" for folder in folders)
        try:
            with self._request("abort the incomplete uploads in", "") as s3:
                # Without a prefix, which MinIO treats as a complete key.
                for page in s3.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket):
                    for upload in page.get("Uploads", ()):
                        if not upload["Key"].startswith(prefixes):
                            continue
                        with suppress(s3.exceptions.NoSuchUpload):
                            s3.abort_multipart_upload(
                                Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                            )
        except JobError as error:
            log.warning("%s", error)
