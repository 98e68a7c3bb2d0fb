"""Debian's docker-registry on this machine, and oras and umoci to get an image back from it."""

import base64
import ctypes
import json
import os
import secrets
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tests.kit import installs, servers
from tests.kit.http_proxy import Server

WRITER = "writer"
READER = "reader"
"""With tokens, this user may only pull."""


def docker_config(host, user, password):
    """Returns the text of a config.json, as `docker login` writes it."""
    return json.dumps({"auths": {host: {"auth": base64.b64encode(f"{user}:{password}".encode()).decode()}}})


def htpasswd(password):
    """Returns the line for `WRITER`. The registry takes only bcrypt."""
    crypt = ctypes.CDLL("libcrypt.so.1").crypt
    crypt.restype = ctypes.c_char_p
    return f"{WRITER}:{crypt(password.encode(), b'$2b$04$' + b'a' * 21 + b'e').decode()}\n"


def settings(folder, address):
    """Returns the configuration of a registry that reads its users from `htpasswd` in the folder."""
    return {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": f"{folder}/data"}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "test", "path": f"{folder}/htpasswd"}},
    }


def run_tool(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@dataclass
class Registry:
    host: str
    password: str
    folder: Path
    """With TLS, it has the certificate `public.crt`."""
    tokens: Server | None = None

    def oras(self, *arguments):
        """Runs oras as `WRITER`."""
        (self.folder / "config.json").write_text(docker_config(self.host, WRITER, self.password))
        environment = {"DOCKER_CONFIG": str(self.folder), "SSL_CERT_FILE": str(self.folder / "public.crt")}
        return run_tool(installs.oras(), *arguments, env=environment | {"HOME": str(self.folder)})

    def unpack(self, image, target, architecture="amd64"):
        """Pulls an image with oras, unpacks it with umoci, and returns its root. Both verify its digests."""
        flags = ["--to-oci-layout", f"--platform=linux/{architecture}"]
        if not self.tokens:
            flags.append("--from-plain-http")
        target.mkdir()
        self.oras("copy", *flags, image.removeprefix("oci://"), f"{target}/layout:pulled")
        umoci = installs.registry_tools() / "umoci"
        run_tool(umoci, "unpack", "--rootless", f"--image={target}/layout:pulled", target / "bundle")
        return target / "bundle/rootfs"

    def writes(self):
        """Returns the lines of its access log for the requests that have stored something."""
        return [line for line in (self.folder / "log").read_text().splitlines() if '"PUT /v2/' in line]


def _base64url(content):
    return base64.urlsafe_b64encode(content).decode().rstrip("=")


def _signed_token(folder, claims):
    """Returns a JSON Web Token that is signed with the registry's own key."""
    certificate = base64.b64encode(ssl.PEM_cert_to_DER_cert((folder / "public.crt").read_text())).decode()
    header = {"typ": "JWT", "alg": "RS256", "x5c": [certificate]}
    text = ".".join(_base64url(json.dumps(part).encode()) for part in (header, claims))
    sign = ["openssl", "dgst", "-sha256", "-sign", folder / "private.key"]
    signature = subprocess.run(sign, input=text.encode(), capture_output=True, check=True).stdout
    return f"{text}.{_base64url(signature)}"


def _token_service(folder, password):
    """Returns a token service. The password is also `WRITER`'s refresh token."""

    def answer(request):
        fields = parse_qs(request.body.decode() or urlsplit(request.path).query)
        login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        user, _, given = login.partition(":")
        if "refresh_token" in fields:
            user, given = WRITER, fields["refresh_token"][0]
        if given != password:
            return 401, {}, json.dumps({"errors": [{"message": f"{given} is not the password"}]}).encode()
        actions = ["pull", "push"] if user == WRITER else ["pull"]
        access = [{"type": "repository", "name": scope.split(":")[1], "actions": actions} for scope in fields["scope"]]
        claims = {"iss": "test", "aud": "test", "sub": user, "exp": int(time.time()) + 300, "access": access}
        return 200, {}, json.dumps({"access_token": _signed_token(folder, claims)}).encode()

    return Server(answer, servers.tls_context(folder))


def _listens(endpoint, _verify):
    with socket.create_connection(("127.0.0.1", urlsplit(endpoint).port)):
        return True


@contextmanager
def serve(folder, with_tokens=False):
    """Yields a `Registry` with basic authentication over HTTP or, `with_tokens`, with bearer tokens over TLS."""
    registry = Registry(f"127.0.0.1:{servers.free_ports(1)[0]}", secrets.token_hex(8), folder)
    config = settings(folder, registry.host)
    with ExitStack() as stack:
        if with_tokens:
            registry.tokens = stack.enter_context(_token_service(folder, registry.password))
            certificate = str(folder / "public.crt")
            config["http"]["tls"] = {"certificate": certificate, "key": str(folder / "private.key")}
            names = {"realm": f"{registry.tokens.endpoint}/token", "service": "test", "issuer": "test"}
            config["auth"] = {"token": names | {"rootcertbundle": certificate}}
        (folder / "htpasswd").write_text(htpasswd(registry.password))
        (folder / "registry.yml").write_text(json.dumps(config))
        command = [installs.registry_tools() / "docker-registry", "serve", folder / "registry.yml"]
        stack.enter_context(servers.serving(command, folder, f"http://{registry.host}", {}, probe=_listens))
        yield registry


def files_in(folder):
    """Returns the content of each file below a folder, by its relative path."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
