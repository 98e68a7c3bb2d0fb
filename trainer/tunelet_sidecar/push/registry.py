"""A client for one repository of an OCI registry, after the distribution specification.

Credentials go only to the registry and to the token service that it names. No error quotes a URL, which may be signed.
"""

import hashlib
import re
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from tunelet_api.reasons import JobError, Reason
from tunelet_sidecar.push.docker_config import DOCKER_HUB, Login, canonical_host
from tunelet_sidecar.push.errors import reason_for

INDEX = "application/vnd.oci.image.index.v1+json"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_DOCKER_TYPES = (
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
# A registry may take minutes to move a large layer into its store before it answers.
_TIMEOUT = httpx.Timeout(600, connect=15)
_MAX_DETAIL = 300
_PARAMETER = re.compile(r'(\w+)="([^"]*)"')  # Of a WWW-Authenticate header.

Content = Callable[[], Iterable[bytes]]
"""Yields a blob's bytes, anew on each call."""


def digest_of(parts: Iterable[bytes]) -> str:
    """Returns the digest by which a registry names these bytes."""
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return f"sha256:{checksum.hexdigest()}"


class Reference(NamedTuple):
    """An image's name."""

    host: str
    repository: str
    version: str
    """A tag or a digest."""

    @classmethod
    def parse(cls, image: str) -> Self:
        """Splits `registry/repository:tag`, or the same with `@digest`."""
        name, _, path = image.partition("/")
        path, _, digest = path.partition("@")
        repository, _, tag = path.partition(":")
        host = canonical_host(name)
        if host == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(host, repository, digest or tag)


class Repository:
    """One repository. `actions` are the rights that it asks a token for. Every error is raised as a `JobError`."""

    def __init__(
        self, reference: Reference, login: Login | None, actions: str, plain_http: bool, tls: ssl.SSLContext
    ) -> None:
        self._name = f"{reference.host}/{reference.repository}"
        self._login = login
        self._scope = f"repository:{reference.repository}:{actions}"
        scheme = "http" if plain_http else "https"
        self._root = httpx.URL(f"{scheme}://{reference.host}/v2/{reference.repository}/")
        self._client = httpx.Client(verify=tls, timeout=_TIMEOUT)
        self._authorization: str | None = None

    def check_push(self) -> None:
        """Starts an upload and cancels it, which takes the same right as a push and leaves nothing behind."""
        location = self._start_upload()
        with suppress(JobError):  # Not every registry can cancel. It then expires.
            self._request("DELETE", location)

    def manifest(self, version: str) -> bytes | None:
        """Returns the manifest or the index at a tag or a digest, or None if there is none."""
        accept = ", ".join((INDEX, MANIFEST, *_DOCKER_TYPES))
        response = self._request("GET", self._root.join(f"manifests/{version}"), {"Accept": accept})
        if response.status_code == 404:
            return None
        content: bytes = self._checked(response, f"read {version}").content
        if version.startswith("sha256:") and digest_of([content]) != version:
            raise JobError(Reason.PUBLISH_REFUSED, f"What {self._name} has sent as {version} has another digest")
        return content

    def put_manifest(self, version: str, media_type: str, content: bytes) -> None:
        """Stores a manifest or an index under a tag, or under its digest."""
        url = self._root.join(f"manifests/{version}")
        headers = {"Content-Type": media_type, "Content-Length": str(len(content))}
        self._checked(self._request("PUT", url, headers, lambda: [content]), f"write {version}")

    def blob(self, digest: str) -> Iterator[bytes]:
        """Yields a blob's bytes."""
        response = self._request("GET", self._root.join(f"blobs/{digest}"), stream=True)
        try:
            with self._connecting():
                yield from self._checked(response, f"read {digest}").iter_bytes()
        finally:
            response.close()

    def put_blob(self, digest: str, size: int, content: Content) -> None:
        """Uploads a blob in one request, unless the repository has it. The registry verifies the digest."""
        if self._request("HEAD", self._root.join(f"blobs/{digest}")).is_success:
            return
        location = self._start_upload()
        query = b"&".join(filter(None, (location.query, f"digest={digest}".encode())))
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
        response = self._request("PUT", location.copy_with(query=query), headers, content)
        self._checked(response, f"take a layer of {size} bytes")

    def _start_upload(self) -> httpx.URL:
        response = self._checked(self._request("POST", self._root.join("blobs/uploads/")), "start an upload")
        if "Location" not in response.headers:
            raise JobError(Reason.PUBLISH_REFUSED, f"{self._name} does not answer as an OCI registry does")
        return response.url.join(response.headers["Location"])

    def _request(
        self,
        method: str,
        url: httpx.URL,
        headers: dict[str, str] | None = None,
        content: Content | None = None,
        stream: bool = False,
    ) -> httpx.Response:
        """Sends a request and, if the registry asks for a login or its token has expired, logs in and repeats it."""
        is_registry = (url.scheme, url.netloc) == (self._root.scheme, self._root.netloc)

        def send() -> httpx.Response:
            request = self._client.build_request(method, url, headers=headers, content=content() if content else None)
            if is_registry and self._authorization:
                request.headers["Authorization"] = self._authorization
            # httpx drops the Authorization header when a redirect leaves the host.
            return self._client.send(request, stream=stream, follow_redirects=content is None)

        with self._connecting():
            response = send()
            if response.status_code == 401 and is_registry and response.url.netloc == url.netloc:
                response.close()
                self._log_in(response.headers.get("WWW-Authenticate", ""))
                response = send()
            return response

    def _log_in(self, challenge: str) -> None:
        if challenge.lower().startswith("bearer "):
            self._authorization = f"Bearer {self._token(dict(_PARAMETER.findall(challenge)))}"
        elif self._login:
            self._authorization = f"Basic {self._login.basic}"

    def _token(self, challenge: dict[str, str]) -> str:
        """Asks the registry's token service for a token."""
        realm = httpx.URL(challenge.get("realm", ""))
        if realm.scheme not in ("https", self._root.scheme):
            raise JobError(Reason.PUBLISH_REFUSED, f"{self._name} names a token service without TLS")
        fields = {"service": challenge.get("service", ""), "scope": self._scope}
        login = self._login
        if login and login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.identity_token, "client_id": "tunelet"}
            response = self._client.post(realm, data=fields | grant)
        else:
            headers = {"Authorization": f"Basic {login.basic}"} if login else {}
            response = self._client.get(realm.copy_merge_params(fields), headers=headers, follow_redirects=True)
        answer = _json_object(self._checked(response, "give a token"))
        token = answer.get("token") or answer.get("access_token")
        if not isinstance(token, str):
            raise JobError(Reason.PUBLISH_DENIED, f"The token service of {self._name} has sent no token")
        return token

    @contextmanager
    def _connecting(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                cause = f"The certificate of {self._name} is not trusted; name its CA in storage.caBundle"
                raise JobError(Reason.PUBLISH_REFUSED, cause) from None
            if re.search("WRONG_VERSION_NUMBER|record.layer.failure", str(error), re.IGNORECASE):
                raise JobError(Reason.PUBLISH_REFUSED, f"{self._name} does not speak TLS; set plainHttp") from None
            raise JobError(Reason.PUBLISH_UNAVAILABLE, f"Cannot reach {self._name}: {type(error).__name__}") from None

    def _checked(self, response: httpx.Response, action: str) -> httpx.Response:
        if response.is_success:
            return response
        reason = reason_for(response.status_code)
        cause = f"{self._name} would not {action} (HTTP {response.status_code}{self._detail(response)})"
        if reason == Reason.PUBLISH_DENIED and self._login is None:
            cause += f", and there is no login for {self._root.netloc.decode()}"
        raise JobError(reason, cause)

    def _detail(self, response: httpx.Response) -> str:
        """Returns the registry's own explanation, without any credentials that it repeats."""
        response.read()
        try:
            detail = str(_json_object(response)["errors"][0]["message"])
        except (LookupError, TypeError):
            return ""
        secrets = [(self._authorization or "").partition(" ")[2]]
        if self._login:
            secrets += [self._login.basic, self._login.password, self._login.identity_token]
        for secret in filter(None, secrets):
            detail = detail.replace(secret, "***")
        return f": {detail[:_MAX_DETAIL]}"


def _json_object(response: httpx.Response) -> dict[str, Any]:
    with suppress(ValueError):
        value = response.json()
        if isinstance(value, dict):
            return value
    return {}
