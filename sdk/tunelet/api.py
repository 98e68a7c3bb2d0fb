"""Requests to the API server, on plain JSON. The `kubernetes` package's typed models take seconds to import."""

import json
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode

import urllib3
from kubernetes.client.exceptions import ApiException
from kubernetes.client.rest import RESTClientObject

from tunelet.errors import ForbiddenError, NotFoundError, UnreachableError, UserError
from tunelet.job import Object
from tunelet.kubeconfig import Context, Login, log_in
from tunelet_api.report import escape_controls

_TIMEOUTS = (30, 120)
"""Seconds to connect, and to wait for data."""
_PAGE_SIZE = "500"


def error_for(code: int, body: bytes) -> UserError:
    """Returns the error for a reply that is no success."""
    try:
        message = str(json.loads(body)["message"])
    except (KeyError, TypeError, ValueError):
        message = f"the server answers {code}: {body[:200].decode(errors='replace').strip()}"
    message = escape_controls(message)
    if code == 401:
        return UnreachableError(f"you must be logged in to the server ({message})")
    if code == 403:
        return ForbiddenError(message)
    if code == 404:
        return NotFoundError(message)
    if code in (408, 429) or code >= 500:
        return UnreachableError(message)
    return UserError(message)


class Api:
    """A connection to one context's API server. Threads may share it."""

    def __init__(self, context: Context, namespace: str | None) -> None:
        self.context = context
        self.namespace = namespace or context.namespace
        self._lock = threading.Lock()
        self._session: tuple[Login, RESTClientObject] | None = None

    def path(self, plural: str, *name: str, group: str = "v1", namespace: str | None = None) -> str:
        """Returns the path of a namespace's resource, or of one object. `group` includes its version."""
        root = "/api/v1" if group == "v1" else f"/apis/{group}"
        parts = ("namespaces", namespace or self.namespace, plural, *name)
        if any(part in ("", ".", "..") for part in parts):
            raise UserError("a name may not be empty, . or ..")
        return "/".join([root, *(quote(part, safe="") for part in parts)])

    def session(self, renew: bool = False) -> tuple[Login, RESTClientObject]:
        """Returns a valid login, and the connection pool that has its client certificate."""
        with self._lock:
            expiry = self._session[0].expiry if self._session else None
            if self._session is None or renew or (expiry and expiry <= datetime.now(UTC)):
                login = log_in(self.context)
                self._session = login, RESTClientObject(login.configuration)
            return self._session

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except (ApiException, OSError, urllib3.exceptions.HTTPError) as error:
            cause = error.reason if isinstance(error, ApiException) else error.__cause__ or error
            server = self.context.cluster.get("server", "the API server")
            raise UnreachableError(escape_controls(f"{server} cannot be reached: {cause}")) from None

    def open(
        self, method: str, path: str, query: dict[str, str], body: Object | None = None, content_type: str | None = None
    ) -> urllib3.BaseHTTPResponse:
        """Sends a request, and returns its unread reply. If the credentials are refused, it logs in once more."""
        timeouts = (_TIMEOUTS[0], None) if "follow" in query else _TIMEOUTS
        with self._explaining_failures():
            for renew in (False, True):
                login, pool = self.session(renew)
                headers = urllib3.HTTPHeaderDict(login.headers)
                headers.update({"Content-Type": content_type or "application/json", "User-Agent": "tunelet"})
                url = f"{login.configuration.host}{path}?{urlencode(query)}"
                reply: urllib3.BaseHTTPResponse = pool.request(method, url, headers, body, None, timeouts).response
                if reply.status < 300:
                    return reply
                error = error_for(reply.status, reply.data)
                if reply.status != 401:
                    break
        raise error

    def read(self, path: str, **query: str) -> bytes:
        """Returns the content at a path, such as a log."""
        with self._explaining_failures():
            return self.open("GET", path, query).data

    def lines(self, reply: urllib3.BaseHTTPResponse) -> Iterator[bytes]:
        """Yields each complete line of a reply as it arrives."""
        pending = b""
        with self._explaining_failures(), closing(reply):
            for chunk in iter(lambda: reply.read1(2**16), b""):
                *complete, pending = (pending + chunk).split(b"\n")
                yield from complete
        if pending:
            yield pending

    def request(
        self, method: str, path: str, body: Object | None = None, content_type: str | None = None, **query: str
    ) -> Object:
        """Sends a request, and returns the object in its reply."""
        with self._explaining_failures():
            content = self.open(method, path, query, body, content_type).data
        try:
            return dict[str, Any](json.loads(content))
        except (TypeError, ValueError):
            raise UnreachableError("the server that answers is not a Kubernetes API server") from None

    def get(self, path: str) -> Object:
        """Returns one object."""
        return self.request("GET", path)

    def list(self, path: str, selector: str | None = None) -> list[Object]:
        """Returns the objects that match a label selector, from all pages."""
        query = {"labelSelector": selector or "", "limit": _PAGE_SIZE}
        items = []
        while True:
            page = self.request("GET", path, None, None, **query)
            items += page["items"]
            query["continue"] = page.get("metadata", {}).get("continue")
            if not query["continue"]:
                return items
