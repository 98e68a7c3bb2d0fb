"""`pvc://claim/path`: where a pod mounts the claim, and which of its containers needs it."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Final, NamedTuple

from tunelet_api.placement import PROGRAMS

if TYPE_CHECKING:
    from tunelet_api.spec import Spec

SCHEME: Final = "pvc://"
MOUNTS: Final = PurePosixPath("/tunelet/pvc")


class Use(NamedTuple):
    """One container's need for one PersistentVolumeClaim."""

    claim: str
    container: str
    writes: bool


def split(uri: str) -> tuple[str, PurePosixPath]:
    """Splits a `pvc://` URI into the claim's name and the path within it. Raises ValueError if either is invalid."""
    claim, _, rest = uri.removeprefix(SCHEME).partition("/")
    path = PurePosixPath(rest.lstrip("/"))
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", claim) or ".." in path.parts:
        raise ValueError(f"{uri} must be {SCHEME}, a claim's name and a path without '..'")
    return claim, path


def _uses_of(uri: str | None, containers: Iterable[str], writes: bool) -> list[Use]:
    if not uri or not uri.startswith(SCHEME):
        return []
    claim, _ = split(uri)
    return [Use(claim, container, writes) for container in containers]


def uses(spec: "Spec") -> Iterator[Use]:
    """Yields every use of a claim in a spec.

    All three containers read the model in place. The trainer gets no other claim, and writes to none.
    """
    for input_uri in spec.input_uris:
        yield from _uses_of(input_uri, ["stage"], writes=False)
    for uri in (spec.model.uri, spec.model.cache):
        yield from _uses_of(uri, PROGRAMS, writes=False)
    yield from _uses_of(spec.model.cache, ["stage"], writes=True)
    yield from _uses_of(spec.output.uri, ["stage", "sidecar"], writes=True)
