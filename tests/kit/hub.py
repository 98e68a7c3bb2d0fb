"""A mock of the Hugging Face Hub, for the requests of a commit. It follows huggingface_hub's source.

Large files come over Git LFS or over Xet, of which it takes only chunks that are not compressed.
"""

import base64
import hashlib
import json
import math
import re
import secrets
import struct
import time
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlsplit

from tests.kit.http_proxy import Server

PART_BYTES = 2**20
SIGNATURE = "signature=s3cr3t"


def aim_client(endpoint, set_attribute=setattr):
    """Points an imported huggingface_hub at the mock, as HF_ENDPOINT and HF_HUB_DISABLE_XET do before its import.

    A request to any other address fails before it is sent.
    """
    from huggingface_hub import constants
    from huggingface_hub.utils import httpx

    send = httpx.HTTPTransport.handle_request

    def send_only_to_this_machine(transport, request):
        assert request.url.host == "127.0.0.1", request.url
        return send(transport, request)

    set_attribute(httpx.HTTPTransport, "handle_request", send_only_to_this_machine)
    set_attribute(constants, "ENDPOINT", endpoint)
    set_attribute(constants, "HF_HUB_DISABLE_XET", True)
    set_attribute(constants, "HF_HUB_OFFLINE", False)


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=lambda: {".gitattributes": b""})
    commits: int = 1

    @property
    def sha(self):
        return f"{self.commits:040x}"


def _json(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()


def _error(status, message):
    return status, {"X-Error-Message": message}, json.dumps({"error": message}).encode()


def _chunks(xorb):
    """Splits a block of Xet's chunks, each of which has 8 bytes before it."""
    chunks = []
    start = 0
    while start < len(xorb):
        assert xorb[start + 4] == 0, "the chunk is compressed"
        end = start + 8 + int.from_bytes(xorb[start + 1 : start + 4], "little")
        chunks.append(xorb[start + 8 : end])
        start = end
    return chunks


def _assembled(shard, xorbs):
    """Yields the files that a Xet shard describes, as ranges of chunks. Its records have 48 bytes."""
    records = struct.iter_unpack("<4Q4I", shard[48:])
    for *file_hash, flags, count, _, _ in records:
        if file_hash == [2**64 - 1] * 4:
            return
        chunks = []
        for _ in range(count):
            *xorb_hash, _, _, first, end = next(records)
            chunks += xorbs["".join(f"{word:016x}" for word in xorb_hash)][first:end]
        for _ in range(count * (flags >> 31) + (flags >> 30 & 1)):  # Checksums.
            next(records)
        yield b"".join(chunks)


class MockHub(Server):
    """`token` may write to the repositories of the owner `me`, and `read_token` only read them.

    `intercept` may answer a request first.
    """

    def __init__(self):
        super().__init__(lambda request: self.intercept(request) or self._route(request))
        self.intercept = lambda request: None
        self.token = f"hf_{secrets.token_hex(8)}"
        self.read_token = f"hf_{secrets.token_hex(8)}"
        self.repos = {}
        self._objects = {}
        self._parts = {}
        self._xorbs = {}
        self.environment = {"HF_ENDPOINT": self.endpoint, "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": self.token}
        self.aim_client = partial(aim_client, self.endpoint)

    def writes(self):
        """Returns the requests that have sent a file's content, or a commit."""
        return [request for request in self.requests if request.method == "PUT" or "/commit/" in request.path]

    def _route(self, request):
        path = urlsplit(request.path).path
        if path.startswith("/lfs/"):
            return self._store(request, *path.split("/")[2:])
        if re.match("/v[0-9]/", path):
            return self._store_by_xet(request, path)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in (self.token, self.read_token):
            return _error(401, "Invalid credentials in Authorization header")
        if path == "/api/validate-yaml":
            return _json({})
        if token != self.token and (request.method == "POST" or path.endswith("/write")):
            return _error(403, "You don't have the rights to write")
        if path == "/api/repos/create":
            return self._create(json.loads(request.body))
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(/.*|)", path).groups()
        if name not in self.repos:
            return _error(404, "Repository not found")
        return self._answer_for(name, rest, request)

    def _create(self, fields):
        name = f"{fields['organization']}/{fields['name']}"
        if fields["organization"] != "me":
            return _error(403, "You don't have the rights to create a model under this namespace")
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(private=fields.get("visibility") == "private"))
        return _json({"url": f"{self.endpoint}/{name}"}, status)

    def _answer_for(self, name, rest, request):
        repo = self.repos[name]
        if rest in ("", "/auth-check/write"):
            siblings = [{"rfilename": file} for file in repo.files]
            return _json({"id": name, "sha": repo.sha, "private": repo.private, "siblings": siblings})
        if rest.startswith(f"/resolve/{repo.sha}/"):
            return 200, {}, repo.files[rest.split("/", 3)[3]]
        if rest == "/xet-write-token/main":
            return _json({"casUrl": self.endpoint, "accessToken": "xet", "exp": int(time.time()) + 999})
        if rest == "/preupload/main":
            files = json.loads(request.body)["files"]
            modes = {file["path"]: "lfs" if file["path"].endswith(".safetensors") else "regular" for file in files}
            return _json(
                {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
            )
        if rest == "/info/lfs/objects/batch":
            return _json({"objects": [self._actions(**entry) for entry in json.loads(request.body)["objects"]]})
        assert rest == "/commit/main", rest
        for line in map(json.loads, request.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                repo.files[value["path"]] = self._objects[value["oid"]]
            elif line["key"] == "deletedFile":
                del repo.files[value["path"]]
        repo.commits += 1
        return _json({"commitUrl": f"{self.endpoint}/{name}/commit/{repo.sha}", "commitOid": repo.sha})

    def _actions(self, oid, size):
        """Returns how to upload an object: not at all, in one request, or in parts."""
        if oid in self._objects:
            return {"oid": oid, "size": size}
        url = f"{self.endpoint}/lfs/{oid}"
        upload = {"href": f"{url}?{SIGNATURE}"}
        if size > PART_BYTES:
            numbers = range(1, math.ceil(size / PART_BYTES) + 1)
            upload["header"] = {"chunk_size": str(PART_BYTES)} | {str(n): f"{url}/{n}?{SIGNATURE}" for n in numbers}
        return {"oid": oid, "size": size, "actions": {"upload": upload}}

    def _store(self, request, oid, number=None):
        if number:
            self._parts[oid, int(number)] = request.body
            return 200, {"ETag": number}, b""
        content = request.body
        if request.method == "POST":
            content = b"".join(self._parts.pop((oid, part["partNumber"])) for part in json.loads(content)["parts"])
        if hashlib.sha256(content).hexdigest() != oid:
            return _error(400, "The content does not match its oid")
        self._objects[oid] = content
        return 200, {}, b""

    def _store_by_xet(self, request, path):
        if path.startswith("/v1/xorbs/"):
            self._xorbs[path.rpartition("/")[2]] = _chunks(request.body)
            return _json({"was_inserted": True})
        if path == "/v1/shards":
            self._objects |= {hashlib.sha256(file).hexdigest(): file for file in _assembled(request.body, self._xorbs)}
            return _json({"result": 1})
        return 404, {}, b""
