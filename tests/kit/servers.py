"""Real S3 servers on this machine, and a proxy to one that can be cut or stalled."""

import json
import os
import socket
import socketserver
import ssl
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import boto3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.kit.parts import until
from tunelet_cli.local.ports import free_port


def free_ports(count):
    """Returns different ports, from a range that neither another xdist worker nor `tunelet run` chooses from."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 10_000 + 1000 * (worker % 10)
    ports = set()
    while len(ports) < count:
        ports.add(free_port(range(first, first + 1000)))
    return list(ports)


def new_bucket(endpoint, verify=None):
    name = uuid.uuid4().hex
    config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
    client = boto3.client("s3", endpoint_url=endpoint, verify=verify, config=config)
    client.create_bucket(Bucket=name)
    client.put_object(Bucket=name, Key="ready", Body=b"x" * 4096)
    client.delete_object(Bucket=name, Key="ready")
    return name


@contextmanager
def serving(command, folder, endpoint, environment, verify=None, probe=new_bucket):
    """Runs a server, and yields its endpoint once `probe` can create a bucket there."""

    def ready():
        assert server.poll() is None, (folder / "log").read_text()
        with suppress(BotoCoreError, ClientError, ConnectionError):
            return probe(endpoint, verify)

    environment |= {"HOME": str(folder), "PATH": os.environ["PATH"]}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            until(ready, "the object store", 120)
            yield endpoint
        finally:
            server.kill()


def tls_context(folder):
    """Returns a server's context with a new self-signed certificate, which is `public.crt` in the folder."""
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    request += ["-keyout", "private.key", "-out", "public.crt"]
    subprocess.run(request, cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "public.crt", folder / "private.key")
    return context


def sign_again(request):
    """Renews the S3 signature of a request whose headers an `HttpProxy` has changed."""
    del request.headers["Authorization"]
    url = f"http://{request.headers['Host']}{request.path}"
    signed = AWSRequest(request.method, url, dict(request.headers), request.body)
    S3SigV4Auth(boto3.Session().get_credentials(), "s3", "us-east-1").add_auth(signed)
    for name, value in signed.headers.items():
        del request.headers[name]
        request.headers[name] = value


def minio(program, folder, tls=False):
    """Returns a context that serves MinIO. With `tls`, its CA's certificate is `public.crt` in the folder."""
    address = f"127.0.0.1:{free_ports(1)[0]}"
    if tls:
        tls_context(folder)
    environment = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [program, "server", folder / "data", "--address", address, "--certs-dir", folder, "--quiet"]
    verify = str(folder / "public.crt") if tls else None
    scheme = "https" if tls else "http"
    return serving(command, folder, f"{scheme}://{address}", environment, verify)


def seaweedfs(program, folder):
    keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{suffix}" for part in ("s3", "master", "volume", "filer") for suffix in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "s3.config": folder / "s3.json"}
    # Each bucket takes volumes of its own.
    options |= {"s3.port.iceberg": 0, "volume.max": 2000, "master.volumeSizeLimitMB": 64, "master.telemetry": "false"}
    options |= {"volume.minFreeSpace": 0}
    command = [program, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    return serving(command, folder, f"http://127.0.0.1:{ports['s3.port']}", {})


class Proxy(socketserver.ThreadingTCPServer):
    """A TCP proxy to an endpoint. Once cut, it drops connections, also in the middle of a request or its answer.

    `received` counts the bytes from the endpoint. `latency` is the seconds by which each answer starts later.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, endpoint, latency=0.0):
        super().__init__(("127.0.0.1", 0), None)
        target = urlsplit(endpoint)
        self._target = ("127.0.0.1", target.port)
        self._latency = latency
        self._counting = threading.Lock()
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}{target.path}"
        self.received = 0
        self.is_cut = False
        self.is_stalled = False
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, _):
        has_asked = threading.Event()

        def on_answer(size):
            with self._counting:
                self.received += size
            if has_asked.is_set():
                has_asked.clear()
                time.sleep(self._latency)

        with socket.create_connection(self._target) as server:
            threading.Thread(target=self._pump, args=(server, request, on_answer), daemon=True).start()
            self._pump(request, server, lambda _: has_asked.set())

    def _pump(self, source, sink, on_chunk):
        buffer = memoryview(bytearray(2**20))
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                size = source.recv_into(buffer)
                if not size or self.is_cut:
                    break
                while self.is_stalled:
                    time.sleep(0.02)
                on_chunk(size)
                sink.sendall(buffer[:size])
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
