"""The HTTP server. It listens only on the loopback address, and answers no web page that a browser has open."""

import hmac
import json
import logging
import os
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch

from tunelet_cli.manifest import UserError
from tunelet_cli.results.fetch import Result
from tunelet_cli.results.loading import open_result
from tunelet_cli.serve.completions import Completions, Json
from tunelet_cli.serve.requests import ApiError, ChatRequest, CompletionRequest

_HOST = "127.0.0.1"
_MAX_BODY_BYTES = 8 * 2**20
_MODELS = "/v1/models"

log = logging.getLogger("tunelet.cli")


class Server(ThreadingHTTPServer):
    """Listens from its creation on. `completions` must be set before it serves. An empty `api_key` allows any."""

    request_queue_size = 128
    completions: Completions

    def __init__(self, port: int, api_key: str) -> None:
        super().__init__((_HOST, port), _Handler)
        self.api_key = api_key
        self.model_lock = threading.Lock()
        self.is_stopping = False


class _Handler(BaseHTTPRequestHandler):
    """Answers the one request of a connection."""

    server: Server
    timeout = 60  # A client that stops reading would otherwise keep the model for ever.
    _is_streaming = False

    def do_GET(self) -> None:
        self._respond(self._get)

    def do_POST(self) -> None:
        self._respond(self._post)

    def log_message(self, format: str, *args: Any) -> None:
        log.info(format, *args)

    def _check_caller(self) -> None:
        # A web page can have its own name resolve to this address, but cannot hide that name.
        if self.headers.get("Host", "").split(":")[0] not in (_HOST, "localhost") or "Origin" in self.headers:
            raise ApiError("tunelet serve is only for programs on localhost", status=HTTPStatus.FORBIDDEN)
        given = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.server.api_key and not hmac.compare_digest(given.encode(), self.server.api_key.encode()):
            raise ApiError("the API key is not that of TUNELET_API_KEY", status=HTTPStatus.UNAUTHORIZED)

    def _not_found(self) -> ApiError:
        message = f"tunelet serve has GET {_MODELS}, POST /v1/chat/completions and POST /v1/completions"
        return ApiError(message, status=HTTPStatus.NOT_FOUND)

    def _get(self) -> Json:
        self._check_caller()
        completions = self.server.completions
        if self.path == _MODELS:
            return {"object": "list", "data": [completions.describe(name) for name in completions.model_names]}
        if self.path.startswith(f"{_MODELS}/"):
            return completions.describe(self.path.removeprefix(f"{_MODELS}/"))
        raise self._not_found()

    def _post(self) -> Json | None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > _MAX_BODY_BYTES:
            raise ApiError(f"a request needs a Content-Length of at most {_MAX_BODY_BYTES}")
        body = self.rfile.read(int(length))  # Closing a connection with unread bytes could lose the response.
        self._check_caller()
        if self.path not in ("/v1/chat/completions", "/v1/completions"):
            raise self._not_found()
        with self.server.model_lock:
            self._check_still_wanted()
            if self.path == "/v1/completions":
                return self.server.completions.complete(CompletionRequest.parse(body), self._send_chunk)
            return self.server.completions.chat(ChatRequest.parse(body), self._send_chunk)

    def _check_still_wanted(self) -> None:
        """Raises `ConnectionError` if the client has gone, or the server is stopping."""
        is_readable, _, _ = select.select([self.connection], [], [], 0)
        if self.server.is_stopping or (is_readable and not self.connection.recv(1, socket.MSG_PEEK)):
            raise ConnectionAbortedError

    def _send_chunk(self, chunk: Json | None) -> None:
        self._check_still_wanted()
        if chunk is None:
            return
        if not self._is_streaming:
            self._is_streaming = True
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
        self._send_event(json.dumps(chunk))

    def _send_event(self, data: str) -> None:
        self.wfile.write(f"data: {data}\n\n".encode())

    def _send_json(self, status: HTTPStatus, body: Json) -> None:
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _send_failure(self, error: ApiError) -> None:
        if self._is_streaming:
            self._send_event(json.dumps(error.body()))
        else:
            self._send_json(error.status, error.body())

    def _respond(self, handle: Callable[[], Json | None]) -> None:
        """Sends what `handle` returns or raises. It returns None after it has sent a stream."""
        with suppress(ConnectionError, TimeoutError):
            try:
                body = handle()
            except (ConnectionError, TimeoutError):
                raise
            except ApiError as error:
                self._send_failure(error)
            except torch.OutOfMemoryError:
                self._send_failure(ApiError("the GPU has too little memory for this request"))
            except Exception as error:
                log.exception("A request has failed")
                self._send_failure(ApiError(repr(error), status=HTTPStatus.INTERNAL_SERVER_ERROR))
            else:
                if body is None:
                    self._send_event("[DONE]")
                else:
                    self._send_json(HTTPStatus.OK, body)


def serve(result: Result, model: str | None, port: int, max_new_tokens: int) -> None:
    """Serves a result until it is interrupted. It prints the base URL once it is ready."""
    try:
        server = Server(port, os.environ.get("TUNELET_API_KEY", ""))  # Before the model is downloaded.
    except OSError as error:
        raise UserError(f"port {port}: {error.strerror}; give another --port") from None
    with server, open_result(result, model) as local:
        server.completions = Completions(local, max_new_tokens, owns_process=True)
        log.info("Serving %s as the model %s", result.uri, " and ".join(server.completions.model_names))
        print(f"http://{_HOST}:{server.server_port}/v1", flush=True)
        try:
            server.serve_forever()
        finally:
            server.is_stopping = True
            server.model_lock.acquire()  # Python aborts if it exits while a thread is inside torch.
