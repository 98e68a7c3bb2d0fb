"""A mock of Google Cloud Storage's XML API, written from its reference. The emulators on PyPI have only the JSON API.

It has what obstore uses: generations, `x-goog-if-generation-match`, copies, listings and multipart uploads.
"""

import hashlib
import itertools
import re
import threading
import uuid
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.kit.http_proxy import Server, error

TOKEN = "test-bearer-token"

_PAGE = 1000
_SMALLEST_PART = 5 * 2**20


class _Object(NamedTuple):
    content: bytes
    etag: str
    generation: int

    def headers(self):
        modified = "Thu, 01 Jan 2026 00:00:00 GMT"
        return {"ETag": self.etag, "x-goog-generation": self.generation, "Last-Modified": modified}


def _xml(root, content):
    return 200, {}, f"<{root}>{content}</{root}>".encode()


class MockGcs(Server):
    def __init__(self):
        super().__init__(self._answer)
        self.buckets = {}
        self.uploads = {}
        self._generations = itertools.count(1_700_000_000_000_000)
        self._lock = threading.Lock()

    def new_bucket(self):
        name = uuid.uuid4().hex
        self.buckets[name] = {}
        return name

    def _answer(self, request):
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        name, _, key = unquote(url.path[1:]).partition("/")
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return error(401, "AuthenticationRequired")
        with self._lock:
            bucket = self.buckets.get(name)
            if bucket is None:
                return error(404, "NoSuchBucket")
            if not key:
                return self._list(bucket, query)
            if "uploads" in query or "uploadId" in query:
                return self._multipart(request, bucket, key, query)
            if request.method == "PUT":
                return self._put(request, bucket, key)
            if key not in bucket:
                return error(404, "NoSuchKey")
            if request.method == "DELETE":
                del bucket[key]
                return 204, {}, b""
            return self._get(request, bucket[key])

    def _store(self, bucket, key, content):
        bucket[key] = _Object(content, f'"{hashlib.md5(content).hexdigest()}"', next(self._generations))
        return bucket[key].headers()

    def _put(self, request, bucket, key):
        generation = bucket[key].generation if key in bucket else 0
        if int(request.headers.get("x-goog-if-generation-match", generation)) != generation:
            return error(412, "PreconditionFailed")
        content = request.body
        if "x-goog-copy-source" in request.headers:
            name, _, source = unquote(request.headers["x-goog-copy-source"]).partition("/")
            if source not in self.buckets[name]:
                return error(404, "NoSuchKey")
            content = self.buckets[name][source].content
        return 200, self._store(bucket, key, content), b""

    def _get(self, request, found):
        size = len(found.content)
        if "Range" not in request.headers:
            return 200, found.headers() | {"Content-Length": size}, found.content
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["Range"]).groups())
        if first >= size:
            return error(416, "InvalidRange")
        last = min(last, size - 1)
        return 206, found.headers() | {"Content-Range": f"bytes {first}-{last}/{size}"}, found.content[first : last + 1]

    def _list(self, bucket, query):
        prefix = query.get("prefix", "")
        keys = sorted(key for key in bucket if key.startswith(prefix) and key > query.get("continuation-token", ""))
        if "delimiter" in query:
            keys = [key for key in keys if "/" not in key.removeprefix(prefix)]
        content = ""
        for key in keys[:_PAGE]:
            fields = f"<Key>{escape(key)}</Key><Size>{len(bucket[key].content)}</Size><ETag>{bucket[key].etag}</ETag>"
            content += f"<Contents>{fields}<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
        if len(keys) > _PAGE:
            content += f"<NextContinuationToken>{escape(keys[_PAGE - 1])}</NextContinuationToken>"
        return _xml("ListBucketResult", content)

    def _multipart(self, request, bucket, key, query):
        if "x-goog-if-generation-match" in request.headers:
            return error(400, "NotImplemented", "Preconditions are not supported in a multipart upload")
        if "uploads" in query:
            upload_id = uuid.uuid4().hex
            self.uploads[upload_id] = {}
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{upload_id}</UploadId>")
        if query["uploadId"] not in self.uploads:
            return error(404, "NoSuchUpload")
        if request.method == "PUT":
            self.uploads[query["uploadId"]][query["partNumber"]] = request.body
            return 200, {"ETag": f'"{query["partNumber"]}"'}, b""
        uploaded = self.uploads.pop(query["uploadId"])
        if request.method == "DELETE":
            return 204, {}, b""
        parts = [uploaded[number] for number in re.findall(r"<PartNumber>(\d+)", request.body.decode())]
        if any(len(part) < _SMALLEST_PART for part in parts[:-1]):
            return error(400, "EntityTooSmall")
        headers = self._store(bucket, key, b"".join(parts))
        return 200, headers, _xml("CompleteMultipartUploadResult", f"<ETag>{headers['ETag']}</ETag>")[2]
