"""Finds out which conditional writes an S3-compatible object store honours, by trying each on a small object.

Ceph and DigitalOcean Spaces refuse a quoted ETag in `If-Match`, and others require the quotes. Google Cloud Storage's
S3 API ignores the conditions, and Backblaze answers 501.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import ClientError

from tunelet_api.reasons import Reason
from tunelet_sidecar.storage.bucket import reason_of, unconditional_writes_notice
from tunelet_sidecar.storage.s3_objects import S3Object

_SPELLINGS = ('"{}"', "{}")
_ABSENT: dict[str, Any] = {"IfNoneMatch": "*"}


@dataclass(frozen=True)
class Dialect:
    """What one bucket does with writes."""

    creates: bool
    """`If-None-Match: *` works on PutObject."""
    creates_multipart: bool
    """It works on CompleteMultipartUpload."""
    etag_format: str | None
    """The spelling of an ETag with which `If-Match` works, if any."""
    is_versioned: bool
    is_locked: bool
    """Object Lock retains each new version."""

    def condition(self, etag: str | None) -> dict[str, Any]:
        """Returns boto3's arguments for writing only over that ETag or, given None, over nothing. They may be none."""
        if etag is None:
            return _ABSENT if self.creates else {}
        return {"IfMatch": self.etag_format.format(etag.strip('"'))} if self.etag_format else {}

    def multipart_condition(self) -> dict[str, Any]:
        return _ABSENT if self.creates_multipart else {}

    def notices(self, uri: str) -> list[str]:
        """Returns what a job that writes to `uri` should be told."""
        notices = []
        if not self.creates or not self.etag_format:
            notices.append(unconditional_writes_notice(uri))
        elif not self.creates_multipart:
            notices.append(
                f"{uri} has no conditional multipart uploads, so a replaced pod that is still uploading can overwrite "
                "a large file of its successor; the checksums would show that"
            )
        if self.is_locked:
            notices.append(f"{uri} has Object Lock, so pruned checkpoints are billed until their retention ends")
        elif self.is_versioned:
            notices.append(
                f"{uri} has versioning, so pruning frees no space unless a lifecycle rule expires noncurrent versions"
            )
        return notices


def _outcome(write: Callable[[], object]) -> str:
    """Returns whether a conditional write was `written`, `lost` to its condition, or is `unsupported`."""
    try:
        write()
    except ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status in (409, 412):
            return "lost"
        if reason_of(status, error.response["Error"].get("Code", "")) == Reason.STORAGE_REFUSED:
            return "unsupported"
        raise
    return "written"


def _honours_if_match(target: S3Object, spelling: str) -> bool:
    """Returns whether `If-Match`, so spelled, stops a write with a wrong ETag and admits one with the right ETag."""
    if _outcome(lambda: target.put(b"stale", IfMatch=spelling.format("0" * 32))) != "lost":
        return False
    etag: str = target.head()["ETag"].strip('"')
    if _outcome(lambda: target.put(spelling.encode(), IfMatch=spelling.format(etag))) == "written":
        return True
    return str(target.head()["ETag"]).strip('"') != etag  # A retried request loses to its own first try.


def _honours_multipart(target: S3Object) -> bool:
    upload_id = target.create_upload()
    outcome = None
    try:
        etags = [target.upload_part(upload_id, 1, b"part")]
        outcome = _outcome(lambda: target.complete_upload(upload_id, etags, **_ABSENT))
    finally:
        if outcome != "written":
            target.abort_upload(upload_id)
    return outcome == "lost"


def probe(target: S3Object) -> Dialect:
    """Tries each kind of write on `target`, and deletes it."""
    version = target.put(b"").get("VersionId")
    try:
        return Dialect(
            creates=_outcome(lambda: target.put(b"again", **_ABSENT)) == "lost",
            creates_multipart=_honours_multipart(target),
            etag_format=next((spelling for spelling in _SPELLINGS if _honours_if_match(target, spelling)), None),
            is_versioned=version not in (None, "", "null"),
            is_locked=target.needs_md5() or "ObjectLockMode" in target.head(),
        )
    finally:
        target.delete()
