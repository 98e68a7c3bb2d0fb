"""A proxy that records each request to an object store, and can answer or rewrite it as another store would."""

import http.client
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    path: str
    """With the query."""
    headers: http.client.HTTPMessage
    body: bytes
    """Dropped once the request is answered."""
    status: int = 0
    received: int = 0
    """The length of the response's body."""

    @property
    def access_key(self):
        match = re.search("Credential=([^/]+)/", self.headers.get("Authorization", ""))
        return match and match[1]


def error(status, code, message=""):
    """Returns an error response, in the XML that S3, Google Cloud Storage and Azure share."""
    return status, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        request.status, headers, content = self.server.answer(request)
        headers = {name.lower(): value for name, value in headers.items()}
        headers.pop("transfer-encoding", None)
        if self.command == "HEAD":
            content = b""
            headers.setdefault("content-length", 0)
        else:
            headers["content-length"] = len(content)
        request.body = b""
        request.received = len(content)
        self.server.requests.append(request)
        self.send_response_only(request.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET  # noqa: N815


class Server(ThreadingHTTPServer):
    """Serves what `answer` returns for each `Request`: a status, headers and a body."""

    request_queue_size = 128

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that hangs up is no error."""

    def fetched(self, path_part=""):
        """Returns the bytes that were downloaded from the paths that contain `path_part`."""
        return sum(request.received for request in self.requests if path_part in request.path)


class HttpProxy(Server):
    """Forwards each request, unless `intercept` returns a response for it."""

    def __init__(self, endpoint, intercept=lambda request: None):
        super().__init__(lambda request: self.intercept(request) or self.forward(request))
        target = urlsplit(endpoint)
        self._target = target.netloc
        self.endpoint += target.path
        self.intercept = intercept

    def forward(self, request):
        connection = http.client.HTTPConnection(self._target)
        try:
            connection.request(request.method, request.path, request.body, dict(request.headers))
            response = connection.getresponse()
            return response.status, dict(response.headers), response.read()
        finally:
            connection.close()
