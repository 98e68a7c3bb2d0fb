"""`kubectl exec`, for a command that only writes.

`kubernetes.stream` would drop the impersonation headers, and buffers without limit what a slow disk has not taken.
"""

import json
import ssl
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from urllib.parse import urlencode, urlsplit

import websocket
from requests.utils import should_bypass_proxies

from tunelet.api import Api, error_for
from tunelet.errors import UnreachableError, UserError
from tunelet_api.report import escape_controls

_STDOUT, _STDERR, _STATUS = b"\x01", b"\x02", b"\x03"
_TIMEOUT_SECONDS = 120


def _connect(api: Api, path: str) -> websocket.WebSocket:
    login, _ = api.session()
    settings = login.configuration
    tls = {
        "cert_reqs": ssl.CERT_REQUIRED if settings.verify_ssl else ssl.CERT_NONE,
        "ca_certs": settings.ssl_ca_cert,
        "certfile": settings.cert_file,
        "keyfile": settings.key_file,
        "server_hostname": settings.tls_server_name,
    }
    route: dict[str, Any] = {"http_no_proxy": ["*"]}
    if settings.proxy and not should_bypass_proxies(settings.host, settings.no_proxy or None):
        proxy = urlsplit(settings.proxy)
        route = {"http_proxy_host": proxy.hostname, "http_proxy_port": proxy.port, "proxy_type": proxy.scheme}
        if proxy.username:
            route["http_proxy_auth"] = (proxy.username, proxy.password)
    return websocket.create_connection(
        f"ws{settings.host.removeprefix('http')}{path}",
        timeout=_TIMEOUT_SECONDS,
        header=[f"{name}: {value}" for name, value in login.headers],
        subprotocols=["v4.channel.k8s.io"],
        sslopt={name: value for name, value in tls.items() if value is not None},
        redirect_limit=0,
        **route,
    )


def output_of(api: Api, pod: str, container: str, command: list[str]) -> Iterator[bytes]:
    """Runs a command in a pod, and yields its stdout in chunks. Raises `UserError` if it fails."""
    query = urlencode({"command": command, "container": container, "stdout": "true", "stderr": "true"}, doseq=True)
    received = {_STDERR: b"", _STATUS: b""}
    try:
        with closing(_connect(api, f"{api.path('pods', pod, 'exec')}?{query}")) as socket:
            while True:
                opcode, message = socket.recv_data()
                if opcode == websocket.ABNF.OPCODE_CLOSE:
                    break
                channel = message[:1]
                if channel == _STDOUT:
                    yield message[1:]
                elif channel in received:
                    received[channel] += message[1:]
    except websocket.WebSocketBadStatusException as error:
        raise error_for(error.status_code, error.resp_body or b"") from None
    except (OSError, websocket.WebSocketException) as error:
        if not received[_STATUS]:
            raise UnreachableError(f"the connection to the pod {pod} has failed: {error}") from None
    status = json.loads(received[_STATUS] or b"{}")
    if status.get("status") != "Success":
        printed = received[_STDERR].decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(escape_controls(printed or status.get("message", f"the pod {pod} has ended")))
