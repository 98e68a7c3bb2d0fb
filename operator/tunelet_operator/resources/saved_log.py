"""The ConfigMap that keeps the log of a pod which a suspension deletes. `tunelet logs` reads it."""

import io

from tunelet_operator.resources import children, names
from tunelet_operator.resources.names import Object

MAX_LINES = 3000
MAX_BYTES = 300_000
"""The limits for each container. Three of them fit the 1 MiB of a ConfigMap."""


def _tail(log: str) -> str:
    """Returns the last whole lines within the limits, after a line that says so if there were more."""
    lines = io.BytesIO(log.encode()).readlines()
    kept = b"".join(lines[-MAX_LINES:])
    if len(lines) <= MAX_LINES and len(kept) <= MAX_BYTES:
        return kept.decode()
    if len(kept) > MAX_BYTES:
        kept = kept[-MAX_BYTES:].partition(b"\n")[2]
    timestamp = (kept or lines[-1])[:64].decode(errors="replace").partition(" ")[0]
    return f"{timestamp} [The container's earlier lines were not saved.]\n{kept.decode()}"


def config_map(owner: Object, pod: Object, logs: dict[str, str]) -> Object:
    """Builds the ConfigMap, which has the pod's name, from each container's log with timestamps."""
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": children.child_metadata(owner, pod["metadata"]["name"], names.attempt_of(pod)),
        "immutable": True,
        "data": {container: _tail(log) for container, log in logs.items()},
    }
