"""The requests that write one S3 object, with the headers that its bucket requires. Errors are boto3's own."""

import base64
import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from botocore.exceptions import BotoCoreError, ClientError

from tunelet_api.spec import Storage

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# The endpoints and buckets that have asked for Content-MD5, as AWS does under Object Lock. It is slow to compute.
_needing_md5: set[tuple[str | None, str]] = set()


class S3Object:
    """One key of a bucket."""

    def __init__(self, s3: "S3Client", storage: Storage, bucket: str, key: str) -> None:
        self._s3 = s3
        self._bucket = (storage.endpoint, bucket)
        self._name: dict[str, Any] = {"Bucket": bucket, "Key": key}
        encryption = {"ServerSideEncryption": storage.server_side_encryption, "SSEKMSKeyId": storage.kms_key_id}
        self._encryption: dict[str, Any] = {name: value for name, value in encryption.items() if value}

    def needs_md5(self) -> bool:
        return self._bucket in _needing_md5

    def _send(self, request: Callable[..., Mapping[str, Any]], content: bytes, **arguments: Any) -> Mapping[str, Any]:
        if not self.needs_md5():
            try:
                return request(Body=content, **self._name, **arguments)
            except ClientError as error:
                if "content-md5" not in str(error).lower():
                    raise
                _needing_md5.add(self._bucket)
        md5 = base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()
        return request(Body=content, ContentMD5=md5, **self._name, **arguments)

    def head(self) -> Mapping[str, Any]:
        return self._s3.head_object(**self._name)

    def put(self, content: bytes, **condition: Any) -> Mapping[str, Any]:
        return self._send(self._s3.put_object, content, **self._encryption, **condition)

    def delete(self) -> None:
        self._s3.delete_object(**self._name)

    def create_upload(self) -> str:
        """Starts a multipart upload, and returns its id."""
        return self._s3.create_multipart_upload(**self._name, **self._encryption)["UploadId"]

    def upload_part(self, upload_id: str, number: int, content: bytes) -> str:
        """Sends a part, and returns its ETag."""
        return str(self._send(self._s3.upload_part, content, UploadId=upload_id, PartNumber=number)["ETag"])

    def complete_upload(self, upload_id: str, etags: list[str], **condition: Any) -> None:
        parts: Any = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        upload: Any = {"Parts": parts}
        self._s3.complete_multipart_upload(UploadId=upload_id, MultipartUpload=upload, **self._name, **condition)

    def abort_upload(self, upload_id: str) -> None:
        """Frees an upload's parts if it can. Otherwise `Store.abort_uploads` does so later."""
        with suppress(BotoCoreError, ClientError):
            self._s3.abort_multipart_upload(UploadId=upload_id, **self._name)
