"""A stand-in for an API server, over TLS on 127.0.0.1, that answers from a dict and records its requests."""

import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

from devcluster import credentials


class Refusal(NamedTuple):
    code: int
    message: str


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        self.certificate = self.connection.getpeercert()
        path = urlsplit(self.path).path
        keys = [key for key in self.server.answers if path.endswith(key) or f"{key}/" in path]
        answer = self.server.answers[max(keys, key=len)] if keys else Refusal(404, "not found")
        if callable(answer):
            answer = answer(self)
        code = 200
        if isinstance(answer, Refusal):
            code = answer.code
            answer = {"message": answer.message}
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = answer  # noqa: N815

    def log_message(self, *arguments):
        pass


class ApiServer(ThreadingHTTPServer):
    """The longest key of `answers` that is in the path gives the answer: JSON, bytes, a Refusal or a function."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        subprocess.run(["sh", "-ec", credentials.KEYS], cwd=folder, check=True, capture_output=True)
        self.folder = folder
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=folder / "pki/ca.crt")
        tls.load_cert_chain(folder / "pki/apiserver.crt", folder / "pki/apiserver.key")
        tls.verify_mode = ssl.CERT_OPTIONAL
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"https://127.0.0.1:{self.server_port}"
        self.answers = {}
        self.requests = []
        self.config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "ml"}}],
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority": "pki/ca.crt"}}],
            "users": [{"name": "test", "user": {"token": "static"}}],
        }

    def kubeconfig(self, user=None):
        """Writes `config`, with these credentials if they are given, and returns the file."""
        if user is not None:
            self.config["users"][0]["user"] = user
        (self.folder / "kubeconfig").write_text(json.dumps(self.config))
        return self.folder / "kubeconfig"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
