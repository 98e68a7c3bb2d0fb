"""Compares the installed CustomResourceDefinition with the one that this command was built from."""

from collections.abc import Iterator

from tunelet.job import Object
from tunelet_api.crd import crd
from tunelet_api.spec import GROUP, PLURAL, VERSION
from tunelet_cli.doctor.finding import Finding, Level, listed

NAME = f"{PLURAL}.{GROUP}"

_UPGRADE_CHART = "Upgrade the chart and its images (docs/install.md#upgrading); with crd.install=false, apply crds/."
_UPGRADE_COMMAND = "Upgrade this command to the release that the cluster runs."
_SAME_RELEASE = "Install the chart and this command from the same release."
_CHILDREN = ("properties", "items", "additionalProperties")


def _fields(schema: Object, path: str = "") -> dict[str, Object]:
    """Flattens a schema into each field's path and constraints. Descriptions do not count."""
    fields = {path: {key: value for key, value in schema.items() if key not in (*_CHILDREN, "description")}}
    for name, child in schema.get("properties", {}).items():
        fields |= _fields(child, f"{path}.{name}" if path else name)
    for key, suffix in (("items", "[]"), ("additionalProperties", "{}")):
        if isinstance(schema.get(key), dict):
            fields |= _fields(schema[key], path + suffix)
    return fields


def _served_fields(definition: Object) -> dict[str, Object] | None:
    for version in definition["spec"]["versions"]:
        if version["name"] == VERSION and version["served"]:
            return _fields(version["schema"]["openAPIV3Schema"])
    return None


def _outermost(paths: set[str]) -> list[str]:
    """Returns the paths that are not nested in another of `paths`."""
    inner = tuple(path + separator for path in paths for separator in ".[{")
    return sorted(path for path in paths if not path.startswith(inner))


def check(installed: Object | None) -> Iterator[Finding]:
    """Names the fields that either side lacks, and which side to upgrade."""
    if installed is None:
        fix = "Install the chart (docs/install.md); with crd.install=false, apply crds/."
        yield Finding(Level.ERROR, "CRD", f"{NAME} is not installed", fix)
        return
    cluster_fields = _served_fields(installed)
    if cluster_fields is None:
        yield Finding(Level.ERROR, "CRD", f"{NAME} does not serve {VERSION}", _SAME_RELEASE)
        return
    command_fields = _served_fields(crd()) or {}

    only_in_command = _outermost(command_fields.keys() - cluster_fields.keys())
    only_in_cluster = _outermost(cluster_fields.keys() - command_fields.keys())
    if only_in_command:
        fix = _SAME_RELEASE if only_in_cluster else _UPGRADE_CHART
        yield Finding(Level.WARNING, "CRD", f"the cluster's lacks {listed(only_in_command, 8)}", fix)
    if only_in_cluster:
        fix = _SAME_RELEASE if only_in_command else _UPGRADE_COMMAND
        yield Finding(Level.WARNING, "CRD", f"this command lacks {listed(only_in_cluster, 8)}", fix)
    if only_in_command or only_in_cluster:
        return

    changed = [path or "the root" for path in command_fields if command_fields[path] != cluster_fields[path]]
    if changed:
        message = f"the cluster's has other types, defaults or validation rules for {listed(changed, 8)}"
        yield Finding(Level.WARNING, "CRD", message, _SAME_RELEASE)
    else:
        yield Finding(Level.OK, "CRD", f"{NAME} serves {VERSION}, with this command's schema")
