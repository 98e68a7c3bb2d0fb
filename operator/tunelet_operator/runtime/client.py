"""A small Kubernetes API client: the few requests that the operator makes, on plain JSON."""

import os
import ssl
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
from yarl import URL

from tunelet_api.spec import GROUP, KIND, PLURAL, VERSION
from tunelet_operator.resources.names import Object
from tunelet_operator.runtime.metrics import API_REQUESTS

RESOURCES = {
    KIND: (GROUP, VERSION, PLURAL),
    "ConfigMap": ("", "v1", "configmaps"),
    "Event": ("", "v1", "events"),
    "Job": ("batch", "v1", "jobs"),
    "Lease": ("coordination.k8s.io", "v1", "leases"),
    "NetworkPolicy": ("networking.k8s.io", "v1", "networkpolicies"),
    "Pod": ("", "v1", "pods"),
    "Service": ("", "v1", "services"),
}
"""The API group, version and plural of each kind."""

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PAGE_SIZE = "200"
_MAX_LOG_BYTES = str(2 * 2**20)


class ApiError(Exception):
    """An error reply from the API server, with its HTTP status code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Client:
    """Calls the API server from inside a pod, as that pod's service account."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        host = os.environ["KUBERNETES_SERVICE_HOST"]
        port = int(os.environ["KUBERNETES_SERVICE_PORT"])
        self._server = URL.build(scheme="https", host=host, port=port)
        self._tls = ssl.create_default_context(cafile=_SERVICE_ACCOUNT / "ca.crt")

    async def _request(
        self, method: str, kind: str, namespace: str | None, *path: str, body: Object | None = None, **query: str
    ) -> Object:
        group, version, plural = RESOURCES[kind]
        root = f"apis/{group}" if group else "api"
        scope = ("namespaces", namespace) if namespace else ()
        url = self._server.joinpath(root, version, *scope, plural, *path)
        token = (_SERVICE_ACCOUNT / "token").read_text()  # Read each time, because the kubelet rotates it.
        headers = {"Authorization": f"Bearer {token}"}
        async with self._session.request(method, url, params=query, json=body, headers=headers, ssl=self._tls) as reply:
            is_json = reply.content_type == "application/json"
            content: Object = await reply.json() if is_json else {"message": await reply.text(errors="replace")}
        API_REQUESTS.labels(method, kind, reply.status).inc()
        if not reply.ok:
            raise ApiError(reply.status, content.get("message", ""))
        return content

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        """Returns an object, or None if it does not exist."""
        try:
            return await self._request("GET", kind, namespace, name)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def find(self, kind: str, namespace: str | None, selectors: dict[str, str]) -> AsyncIterator[Object]:
        """Lists the objects that match the selectors, page by page. Without a namespace it lists all namespaces."""
        query = selectors | {"limit": _PAGE_SIZE}
        while True:
            page = await self._request("GET", kind, namespace, body=None, **query)
            for item in page["items"]:
                yield item | {"kind": kind}
            token = page["metadata"].get("continue")
            if not token:
                return
            query["continue"] = token

    async def log(self, pod: Object, container: str, lines: int) -> str:
        """Returns the last lines of a container's log, with timestamps."""
        metadata = pod["metadata"]
        query = {"container": container, "tailLines": str(lines), "limitBytes": _MAX_LOG_BYTES, "timestamps": "true"}
        reply = await self._request("GET", "Pod", metadata["namespace"], metadata["name"], "log", body=None, **query)
        return str(reply["message"])

    async def create(self, new: Object) -> Object:
        """Creates an object. Validation is strict, or a misspelt field of podTemplate would be dropped silently."""
        namespace = new["metadata"]["namespace"]
        return await self._request("POST", new["kind"], namespace, body=new, fieldValidation="Strict")

    async def replace(self, changed: Object, *subresource: str) -> Object:
        """Updates an object. Fails with 409 if it has changed since it was read."""
        metadata = changed["metadata"]
        path = (metadata["name"], *subresource)
        return await self._request("PUT", changed["kind"], metadata["namespace"], *path, body=changed)

    async def write_status(self, owner: Object, status: Object) -> Object:
        """Updates a FineTuneJob's status. The spec is not sent, because the API server keeps the stored one."""
        header = {name: owner[name] for name in ("apiVersion", "kind", "metadata")}
        return await self.replace(header | {"status": status}, "status")

    async def delete(self, obj: Object) -> None:
        """Deletes an object, but never another of the same name, nor a FineTuneJob that changed since it was read."""
        metadata = obj["metadata"]
        preconditions = {"uid": metadata["uid"]}
        if obj["kind"] == KIND:
            preconditions["resourceVersion"] = metadata["resourceVersion"]
        options = {"propagationPolicy": "Background", "preconditions": preconditions}
        await self._request("DELETE", obj["kind"], metadata["namespace"], metadata["name"], body=options)
