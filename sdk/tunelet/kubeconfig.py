"""Finds the cluster, the user and the namespace by kubectl's rules, and logs in through the `kubernetes` package.

That package's `load_kube_config` would reach another cluster, or act as another user, than kubectl does: of several
files it takes the last `current-context`, it ignores `as`, and it goes on anonymously if an exec plugin fails.
"""

import os
from base64 import b64encode
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import certifi
from kubernetes.client import Configuration
from kubernetes.config import ConfigException
from kubernetes.config.exec_provider import ExecProvider
from kubernetes.config.incluster_config import SERVICE_TOKEN_FILENAME, InClusterConfigLoader
from kubernetes.config.kube_config import ConfigNode, KubeConfigLoader
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from tunelet.errors import UnreachableError, UserError
from tunelet_api.report import escape_controls

Settings = dict[str, Any]

_SERVICE_ACCOUNT = Path(SERVICE_TOKEN_FILENAME).parent
_PATH_SETTINGS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class Login(NamedTuple):
    """What a request needs, until `expiry` if that is set."""

    configuration: Configuration
    headers: list[tuple[str, str]]
    expiry: datetime | None


@dataclass(frozen=True)
class Context:
    """A kubeconfig's context. Without a server in `cluster`, it stands for the service account of this pod."""

    name: str | None
    namespace: str
    cluster: Settings
    user: Settings = field(repr=False)
    user_name: str | None
    user_file: Path | None


class _Entry(NamedTuple):
    settings: Settings
    file: Path | None


def _files(kubeconfig: str | None) -> list[Path]:
    if kubeconfig:
        return [Path(kubeconfig).expanduser()]
    names = os.environ.get("KUBECONFIG") or "~/.kube/config"
    files = [Path(name).expanduser() for name in names.split(os.pathsep) if name]
    return [file for file in files if file.exists()]


def _with_absolute_paths(settings: Settings, folder: Path) -> Settings:
    settings = {name: value for name, value in settings.items() if value not in (None, "")}
    for name in settings.keys() & _PATH_SETTINGS:
        settings[name] = str(folder / settings[name])
    if os.sep in settings.get("exec", {}).get("command", ""):
        settings["exec"] = settings["exec"] | {"command": str(folder / settings["exec"]["command"])}
    return settings


def _merge(files: list[Path]) -> tuple[str | None, dict[tuple[str, str | None], _Entry]]:
    """Returns the current context's name, and the entries by section and name. The first file to set one wins."""
    current = None
    entries: dict[tuple[str, str | None], _Entry] = {}
    for file in files:
        try:
            config = YAML(typ="safe", pure=True).load(file.read_bytes()) or {}
            current = current or config.get("current-context")
            for section in ("context", "cluster", "user"):
                for item in config.get(f"{section}s") or ():
                    settings = _with_absolute_paths(item.get(section) or {}, file.absolute().parent)
                    entries.setdefault((section, item["name"]), _Entry(settings, file.absolute()))
        except OSError as error:
            raise UserError(f"{file}: {error.strerror}") from None
        except (YAMLError, AttributeError, KeyError, TypeError):  # Their text may quote a token.
            raise UserError(f"{file} is not a valid kubeconfig") from None
    return current or None, entries


def _namespace_of_pod() -> str | None:
    """Returns the namespace of the pod that this runs in, if it has a service account."""
    if not os.environ.get("KUBERNETES_SERVICE_HOST") or not (_SERVICE_ACCOUNT / "token").is_file():
        return None
    if os.environ.get("POD_NAMESPACE"):
        return os.environ["POD_NAMESPACE"]
    file = _SERVICE_ACCOUNT / "namespace"
    return file.read_text().strip() if file.is_file() else "default"


def find_context(name: str | None, kubeconfig: str | None) -> Context:
    """Returns the named or the current context. Raises if it has no server, where kubectl would try localhost:8080."""
    current, entries = _merge(_files(kubeconfig))
    if name and ("context", name) not in entries:
        raise UserError(f'context "{name}" does not exist')
    name = name or current
    absent = _Entry({}, None)
    context = entries.get(("context", name), absent).settings
    cluster = entries.get(("cluster", context.get("cluster")), absent).settings
    user = entries.get(("user", context.get("user")), absent)

    namespace = context.get("namespace")
    if "server" not in cluster and os.environ.get("KUBERNETES_MASTER"):
        cluster = cluster | {"server": os.environ["KUBERNETES_MASTER"]}
    if "server" not in cluster:
        pod_namespace = _namespace_of_pod()
        if pod_namespace is None:
            cause = f"has no server for the context {name}" if name else "has no current context"
            raise UserError(f"no cluster is configured: the kubeconfig {cause}")
        namespace = namespace or pod_namespace
    return Context(name, namespace or "default", cluster, user.settings, context.get("user"), user.file)


def _run_exec_plugin(context: Context) -> Settings:
    """Returns the `status` of the ExecCredential that the user's plugin prints."""
    settings = context.user["exec"]
    try:
        plugin = ExecProvider(ConfigNode("exec", settings), None, ConfigNode("cluster", context.cluster))
        return dict(plugin.run())
    except OSError as error:
        cause = f"{error.strerror}. {settings.get('installHint', '')}".strip()
        raise UserError(escape_controls(f"the exec plugin {settings['command']} cannot be run: {cause}")) from None
    except ConfigException as error:
        raise UnreachableError(escape_controls(f"getting credentials: {error}")) from None
    except AttributeError:  # How ExecProvider fails after a plugin has written its error to a terminal.
        raise UnreachableError(f"getting credentials: {settings['command']} has failed") from None


def _save_tokens(context: Context, tokens: Settings) -> None:
    """Writes refreshed OIDC tokens back, as kubectl does, since a refresh token may be valid only once."""
    assert context.user_file
    yaml = YAML()
    config = yaml.load(context.user_file)
    (user,) = (item["user"] for item in config["users"] if item["name"] == context.user_name)
    for name in tokens.keys() & {"id-token", "refresh-token"}:
        user["auth-provider"]["config"][name] = tokens[name]
    yaml.dump(config, context.user_file)


def _impersonation_headers(user: Settings) -> list[tuple[str, str]]:
    headers = [("Impersonate-Group", group) for group in user.get("as-groups", ())]
    for name, header in (("as", "Impersonate-User"), ("as-uid", "Impersonate-Uid")):
        if name in user:
            headers.append((header, user[name]))
    for name, values in user.get("as-user-extra", {}).items():
        headers += [(f"Impersonate-Extra-{quote(name, safe='')}", value) for value in values]
    return headers


def _load(context: Context, configuration: Configuration) -> datetime | None:
    """Sets the server and the credentials, and returns when those of an exec plugin expire."""
    user = dict(context.user)
    if not context.cluster["server"].startswith("https://"):  # As kubectl, it sends no credentials in plain text.
        user.clear()
    expiry = None
    if "exec" in user and not user.keys() & {"token", "tokenFile"}:
        credential = _run_exec_plugin(context)
        del user["exec"]
        if credential.get("token"):
            user["token"] = credential["token"]
        for name, key in (("client-certificate-data", "clientCertificateData"), ("client-key-data", "clientKeyData")):
            if credential.get(key):
                user[name] = b64encode(credential[key].encode()).decode()
        if credential.get("expirationTimestamp"):
            expiry = datetime.fromisoformat(credential["expirationTimestamp"])
    provider = user.get("auth-provider", {}).get("config", {})
    provider.setdefault("idp-certificate-authority", certifi.where())  # Or the package verifies no certificate.
    config = {
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": context.cluster}],
        "users": [{"name": "only", "user": user}],
    }
    loader = KubeConfigLoader(config, "only", config_persister=partial(_save_tokens, context, provider))
    loader.load_and_set(configuration)
    return expiry


def log_in(context: Context) -> Login:
    """Reads the context's credentials, or runs the plugin that makes them."""
    configuration = Configuration(retries=False)
    configuration.keep_alive = True  # A followed log may be silent for longer than a load balancer waits.
    expiry = None
    try:
        if "server" in context.cluster:
            expiry = _load(context, configuration)
        else:
            loader = InClusterConfigLoader(str(_SERVICE_ACCOUNT / "token"), str(_SERVICE_ACCOUNT / "ca.crt"))
            loader.load_and_set(configuration)
    except (ConfigException, OSError, ValueError) as error:
        raise UserError(escape_controls(f"the cluster's credentials cannot be loaded: {error}")) from None
    headers = _impersonation_headers(context.user)
    token = configuration.get_api_key_with_prefix("BearerToken")
    if token:
        headers.append(("Authorization", token.strip()))
    return Login(configuration, headers, expiry)
