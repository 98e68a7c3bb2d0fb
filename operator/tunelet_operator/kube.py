"""The few calls that the operator makes to the API server, as its service account and on plain JSON."""

import os
import ssl
from pathlib import Path

import aiohttp
from yarl import URL

from tunelet_api.spec import GROUP, KIND, PLURAL, VERSION
from tunelet_operator.names import Object

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_RESOURCES = {
    KIND: (f"apis/{GROUP}/{VERSION}", PLURAL),
    "Event": ("api/v1", "events"),
    "Job": ("apis/batch/v1", "jobs"),
    "Pod": ("api/v1", "pods"),
    "Service": ("api/v1", "services"),
}


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Kube:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
        self._server = URL.build(scheme="https", host=host, port=port)
        self._tls = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")

    async def _call(
        self, method: str, kind: str, namespace: str, *path: str, body: Object | None = None, **query: str
    ) -> Object:
        api, plural = _RESOURCES[kind]
        url = self._server.joinpath(api, "namespaces", namespace, plural, *path)
        headers = {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}"}  # The kubelet rotates it.
        async with self._session.request(method, url, params=query, json=body, headers=headers, ssl=self._tls) as reply:
            is_json = reply.content_type == "application/json"
            answer: Object = await reply.json() if is_json else {"message": await reply.text()}
        if not reply.ok:
            raise ApiError(reply.status, answer.get("message", ""))
        return answer

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        try:
            return await self._call("GET", kind, namespace, name)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def find(self, kind: str, namespace: str, **selectors: str) -> list[Object]:
        return list((await self._call("GET", kind, namespace, body=None, **selectors))["items"])

    async def create(self, child: Object) -> None:
        # Strict, or a misspelt field of podTemplate would be dropped in silence.
        await self._call("POST", child["kind"], child["metadata"]["namespace"], body=child, fieldValidation="Strict")

    async def delete_job(self, job: Object) -> None:
        metadata = job["metadata"]
        options = {"propagationPolicy": "Background", "preconditions": {"uid": metadata["uid"]}}
        await self._call("DELETE", "Job", metadata["namespace"], metadata["name"], body=options)

    async def write_status(self, owner: Object, status: Object) -> None:
        """Fails with 409 if `owner` has changed since it was read."""
        metadata = owner["metadata"]
        await self._call(
            "PUT", KIND, metadata["namespace"], metadata["name"], "status", body=owner | {"status": status}
        )
