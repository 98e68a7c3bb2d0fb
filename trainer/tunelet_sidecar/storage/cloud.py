"""The `Store` for a prefix in Google Cloud Storage or Azure Blob Storage.

obstore's multipart uploads take no condition, nor do those of Google's API. So a large file is uploaded under a
temporary name, and then copied within the bucket on the condition that its key is free.
"""

import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from obstore.exceptions import BaseError, InvalidPathError

from tunelet_api.reasons import JobError, Reason
from tunelet_pod.process import log
from tunelet_sidecar.storage import transfer
from tunelet_sidecar.storage.bucket import (
    Bucket,
    NotFoundError,
    PreconditionError,
    RangeError,
    Stat,
    reason_of,
    unconditional_writes_notice,
)
from tunelet_sidecar.storage.cloud_client import Client, client, forget_credentials, without_credentials
from tunelet_sidecar.storage.store import Versioned, temporary_name
from tunelet_sidecar.storage.transfer import NO_HOOKS, PART_BYTES, UploadHooks, part_size, read_parts, retrying

_RETRY_SECONDS = 10.0  # For a request that is not a part of an upload.
_BYTES_IN_FLIGHT = 12 * PART_BYTES  # For each file.
_COPY_SECONDS = 3600
_NO_BUCKET = {"ContainerNotFound", "NoSuchBucket"}


def _found(pattern: str, text: str) -> str:
    match = re.search(pattern, text, re.DOTALL)
    return match[1] if match else ""


class CloudStore(Bucket):
    """Implements `ObjectStore` with obstore."""

    @contextmanager
    def _request(self, action: str, key: str, is_in_parts: bool = False) -> Iterator[Client]:
        """Yields a client, and translates obstore's errors into a `JobError` that never quotes a credential."""
        what = f"Cannot {action} {self.uri(key)}"
        retry_seconds = transfer.RETRY_SECONDS if is_in_parts else _RETRY_SECONDS
        try:
            yield client(self._scheme, self._bucket, self._storage, retry_seconds)
        except (InvalidPathError, ValueError):
            problem = "a name in it is empty, is . or .., or has a control character"
            raise JobError(Reason.INVALID_SPEC, f"{what}: {problem}") from None
        except (BaseError, FileNotFoundError) as error:
            if isinstance(error, FileNotFoundError) and error.filename:  # A local file.
                raise
            raise self._translated(str(error), what, action) from None

    def _translated(self, text: str, what: str, action: str) -> Exception:
        """Returns the exception to raise for an error of obstore, which has the response only as text."""
        status = int(_found(r"(?:status code: |\(code: )(\d{3})", text) or 0)  # The latter is from an Azure batch.
        code = _found(r"<Code>(\w+)</Code>", text)
        if re.search("token request|token response|federated token|Azure CLI", text, re.IGNORECASE):
            reason = Reason.STORAGE_DENIED if status in (401, 403) else Reason.CREDENTIALS_UNAVAILABLE
            return JobError(reason, f"{what}: the identity provider gave no token ({status or 'no response'})")
        if not status:
            return self._connection_error(text, what)
        if code in _NO_BUCKET:
            return JobError(Reason.BUCKET_NOT_FOUND, f"{what}: there is no bucket {self._bucket}")
        if status == 404 and action in ("read", "delete"):
            return NotFoundError()
        if status == 416 and action == "read":
            return RangeError(what)
        has_lost = status == 412 or code == "BlobAlreadyExists" or (status == 404 and action == "replace")
        if has_lost and action in ("create", "replace"):
            return PreconditionError()
        reason = reason_of(status, code)
        if reason == Reason.STORAGE_DENIED:  # Its message may quote a signature.
            forget_credentials()
            return JobError(reason, f"{what}: the object store refused the credentials ({code or status})")
        cause = f"{what}: the object store answered {status} {code}"
        message = _found(r"<Message>([^<\n]*)", text)
        if message and reason != Reason.STORAGE_UNAVAILABLE:
            cause += f": {without_credentials(message)}"
        return JobError(reason, cause)

    def _connection_error(self, text: str, what: str) -> JobError:
        endpoint = self._storage.endpoint or "the object store"
        if "InvalidCertificate" in text:
            forget_credentials()
            return JobError(Reason.STORAGE_UNTRUSTED, f"{what}: the certificate of {endpoint} is not trusted")
        return JobError(Reason.STORAGE_UNAVAILABLE, f"{what}: no valid response from {endpoint}")

    def _list(self, folder: str) -> dict[str, Stat]:
        prefix = f"{self._key(folder)}/".lstrip("/")
        with self._request("list", folder) as bucket:
            items = [item for item in bucket.list(prefix or None).collect() if item["path"].startswith(prefix)]
        # obstore drops the slash that ends a folder's placeholder, which Google's console creates.
        folders = {str(parent) for item in items for parent in Path(item["path"]).parents}
        files = (item for item in items if item["size"] or item["path"] not in folders)
        return {item["path"].removeprefix(prefix): Stat(item["size"], item["e_tag"] or "") for item in files}

    def _stat(self, key: str) -> Stat | None:
        with suppress(NotFoundError), self._request("read", key) as bucket:
            found = bucket.head(self._key(key))
            return Stat(found["size"], found["e_tag"] or "")
        return None

    def _get_range(self, key: str, start: int, length: int) -> tuple[bytes, str] | None:
        try:
            with self._request("read", key) as bucket:
                response = bucket.get(self._key(key), options={"range": (start, start + length)})
                etag = response.meta["e_tag"] or ""
                return response.bytes().to_bytes(), etag
        except NotFoundError:
            return None
        except RangeError:
            return b"", ""

    def read_range(self, key: str, start: int, length: int) -> bytes | None:
        """Asks for the size first, because obstore has several errors for a range beyond the end."""
        stat = self._stat(key)
        return self._open(key, stat).read(start, length) if stat else None

    @property
    def _version_field(self) -> Any:
        """What a conditional write compares: on Google's side the object's generation, and on Azure's its ETag."""
        return "version" if self._scheme == "gs" else "e_tag"

    def read(self, key: str) -> Versioned | None:
        with suppress(NotFoundError), self._request("read", key) as bucket:
            response = bucket.get(self._key(key))
            version = str(dict(response.meta)[self._version_field])
            return Versioned(response.bytes().to_bytes(), version)
        return None

    def write(self, key: str, content: bytes) -> None:
        with self._request("write", key) as bucket:
            bucket.put(self._key(key), content, use_multipart=False)

    def swap(self, key: str, content: bytes, version: str | None) -> bool:
        mode: Any = {self._version_field: version} if version else "create"
        with suppress(PreconditionError), self._request("replace" if version else "create", key) as bucket:
            bucket.put(self._key(key), content, mode=mode)
            return True
        return False

    def upload(self, source: Path, key: str, hooks: UploadHooks = NO_HOOKS) -> bool:
        size = source.stat().st_size
        if size <= PART_BYTES:
            content = b"".join(read_parts(source, hooks))
            return retrying(lambda: self.swap(key, content, None), hooks.abandon)
        temporary = temporary_name(key.partition("/")[0])
        try:
            with self._request("write", key, is_in_parts=True) as bucket:
                parts = read_parts(source, hooks)
                concurrency = max(2, _BYTES_IN_FLIGHT // part_size(size))
                bucket.put(self._key(temporary), parts, chunk_size=part_size(size), max_concurrency=concurrency)
            return self._copy(temporary, key, size)
        finally:
            with suppress(JobError):  # Otherwise `abort_uploads` deletes it later.
                self.delete(temporary)

    def _copy(self, temporary: str, key: str, size: int) -> bool:
        """Copies a file unless the key exists. Azure may copy in the background, and shows an empty file until then."""
        is_created = False
        with suppress(PreconditionError), self._request("create", key, is_in_parts=True) as bucket:
            bucket.copy(self._key(temporary), self._key(key), overwrite=False)
            is_created = True
        if not is_created:
            return False
        deadline = time.monotonic() + _COPY_SECONDS
        while True:
            copy = retrying(lambda: self._stat(key))
            if copy and copy.size == size:
                return True
            if copy is None or time.monotonic() > deadline:
                self.delete(key)
                raise JobError(Reason.STORAGE_UNAVAILABLE, f"The object store did not finish writing {self.uri(key)}")
            time.sleep(0.2)

    def delete(self, key: str) -> None:
        with suppress(NotFoundError), self._request("delete", key) as bucket:
            bucket.delete(self._key(key))

    def abort_uploads(self, folders: tuple[str, ...]) -> None:
        """Deletes temporary files. That only saves space, so a refusal is a warning."""
        try:
            with self._request("list", "") as bucket:
                items = bucket.list_with_delimiter(self._prefix or None)["objects"]
            for name in (Path(item["path"]).name for item in items):
                if any(fnmatchcase(name, temporary_name(folder, "*")) for folder in folders):
                    self.delete(name)
        except JobError as error:
            log.warning("%s", error)

    def notices(self) -> list[str]:
        """Tries two writes that must lose. Both clouds honour conditions, but an emulator or a gateway may not."""
        key = f".write-test-{uuid.uuid4().hex[:8]}"
        self.write(key, b"")
        try:
            stale_version = "1" if self._scheme == "gs" else '"0x1"'
            is_ignored = self.swap(key, b"", None) or self.swap(key, b"", stale_version)
        finally:
            self.delete(key)
        return [unconditional_writes_notice(f"{self._scheme}://{self._bucket}")] if is_ignored else []
