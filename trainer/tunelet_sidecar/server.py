"""Serves the pod's report at /status, for the operator."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tunelet_trainer.workdir import WorkDir


def serve_status(work: WorkDir, address: str, port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if self.path != "/status":
                self.send_error(404)
                return
            body = work.report().model_dump_json(exclude_none=True).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object, **__: object) -> None:
            """Polls would drown the log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET

    threading.Thread(target=Server((address, port), Handler).serve_forever, daemon=True).start()
