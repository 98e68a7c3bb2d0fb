"""`pvc://claim/path`: where a pod mounts the claim, and which of its containers needs it."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Final, NamedTuple

from tunelet_api.placement import PROGRAMS

if TYPE_CHECKING:
    from tunelet_api.spec import Spec

SCHEME: Final = "pvc://"
MOUNTS: Final = PurePosixPath("/tunelet/pvc")


class Use(NamedTuple):
    claim: str
    container: str
    writes: bool


def split(uri: str) -> tuple[str, PurePosixPath]:
    """The claim's name, and the path within it."""
    claim, _, rest = uri.removeprefix(SCHEME).partition("/")
    path = PurePosixPath(rest.lstrip("/"))
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", claim) or ".." in path.parts:
        raise ValueError(f"{uri} must be {SCHEME}, a claim's name and a path without '..'")
    return claim, path


def uses(spec: "Spec") -> Iterator[Use]:
    """The model is read in place by all three containers. The trainer gets no other claim, and writes to none."""
    prefix = spec.graph_prefix
    graph = (prefix.embeddings, prefix.validation_embeddings, prefix.init_from) if prefix else ()
    inputs = (*spec.data.train, *spec.data.validation, *graph, spec.lora.init_from, spec.checkpoint.resume_from)
    needs = (
        *((uri, "stage", False) for uri in inputs),
        *((uri, container, False) for uri in (spec.model.uri, spec.model.cache) for container in PROGRAMS),
        (spec.model.cache, "stage", True),
        *((spec.output.uri, container, True) for container in ("stage", "sidecar")),
    )
    for uri, container, writes in needs:
        if uri and uri.startswith(SCHEME):
            yield Use(split(uri)[0], container, writes)
