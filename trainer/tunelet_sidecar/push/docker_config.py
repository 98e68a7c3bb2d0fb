"""Finds a registry's login in a Docker config: a Secret's `.dockerconfigjson`, or the user's own config.json."""

import base64
import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunelet_api.reasons import JobError, Reason

DOCKER_HUB = "registry-1.docker.io"
_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
_HELPER_SECONDS = 60


@dataclass(frozen=True)
class Login:
    """The credentials for one registry."""

    username: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)
    """An OAuth refresh token, which takes the place of the password."""

    @property
    def basic(self) -> str:
        """The credentials as HTTP's basic authentication encodes them."""
        return base64.b64encode(f"{self.username}:{self.password}".encode()).decode()


def canonical_host(name: str) -> str:
    """Returns the host that serves a registry, given its name in an image or its key in a config."""
    host = name.split("://")[-1].partition("/")[0].lower()
    return DOCKER_HUB if host in ("docker.io", "index.docker.io") else host


def own_config() -> Path:
    """Returns the file that `docker login` writes."""
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")


def _from_helper(helper: str, host: str) -> Login | None:
    program = f"docker-credential-{helper}"
    server = _DOCKER_HUB_KEY if host == DOCKER_HUB else host
    try:
        done = subprocess.run([program, "get"], input=server, capture_output=True, text=True, timeout=_HELPER_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        raise JobError(Reason.PUBLISH_DENIED, f"The Docker config names {program}, which does not run here") from None
    if done.returncode:  # It has no login for that host.
        return None
    found = json.loads(done.stdout)
    if found["Username"] == "<token>":
        return Login(identity_token=found["Secret"])
    return Login(found["Username"], found["Secret"])


def _from_entry(entry: dict[str, Any]) -> Login | None:
    username = entry.get("username", "")
    password = entry.get("password", "")
    if entry.get("auth"):
        username, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
    identity_token = entry.get("identitytoken", "")
    return Login(username, password, identity_token) if password or identity_token else None


def find_login(config_file: Path, host: str) -> Login | None:
    """Returns the login for a host, or None if the config has none or does not exist."""
    if not config_file.is_file():
        return None
    try:
        config = json.loads(config_file.read_bytes())
        helpers = {canonical_host(key): helper for key, helper in config.get("credHelpers", {}).items()}
        entries = {canonical_host(key): entry for key, entry in config.get("auths", {}).items()}
        helper = helpers.get(host) or config.get("credsStore")
        login = _from_helper(helper, host) if helper else None
        return login or _from_entry(entries.get(host, {}))
    except (AttributeError, KeyError, OSError, TypeError, ValueError):  # Their messages may quote the file.
        raise JobError(Reason.PUBLISH_DENIED, f"{config_file} cannot be read as a Docker config") from None
