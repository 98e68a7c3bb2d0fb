"""Reads and validates a job manifest: a YAML file with one FineTuneJob."""

import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning, YAMLError

from tunelet_api.schema import explain
from tunelet_api.spec import CLUSTER_RULES, KIND, FineTuneJob, Spec
from tunelet_api.spec.values import has_credentials

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 100

_LIMITS = {"values": MAX_VALUES, "characters": MAX_BYTES}
_AFTER_SCHEME = re.compile(r"""(?<=://)[^\s'"]+""")


class UserError(Exception):
    """An error that the user can fix. It is printed without a traceback, and the exit code is 1."""


class LoadedManifest(NamedTuple):
    """A job manifest's FineTuneJob, and its `metadata.namespace`, which `FineTuneJob` does not keep."""

    job: FineTuneJob
    namespace: str | None


def _check_size(content: bytes) -> None:
    """Checks the size with every alias expanded, before anything is built: a few lines can hold billions of values."""
    total = Counter[str]()
    anchors: dict[str | None, Counter[str]] = {}
    unclosed: list[tuple[str | None, Counter[str]]] = []
    for event in YAML(typ="safe", pure=True).parse(content):
        if isinstance(event, events.AliasEvent):
            total.update(anchors.get(event.anchor))
        elif isinstance(event, events.ScalarEvent):
            anchors[event.anchor] = Counter(values=1, characters=len(event.value))
            total.update(anchors[event.anchor])
        elif isinstance(event, events.CollectionStartEvent):
            unclosed.append((event.anchor, total.copy()))
            anchors[event.anchor] = Counter(values=MAX_VALUES)  # An alias inside it would never end.
            total.update(values=1)
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = unclosed.pop()
            anchors[anchor] = total - before
        if len(unclosed) > MAX_DEPTH:
            raise UserError(f"a job manifest may have {MAX_DEPTH} levels of nesting")
        for unit, limit in _LIMITS.items():
            if total[unit] > limit:
                raise UserError(f"a job manifest may have {limit:,} {unit}, with each alias written out")


def _documents(path: Path) -> list[object]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"a job manifest may have {MAX_BYTES:,} bytes")
    _check_size(content)
    with warnings.catch_warnings(action="ignore", category=ReusedAnchorWarning):  # It quotes the lines.
        return list(YAML(typ="safe", pure=True).load_all(content))


def _manifest_error(location: object, problem: object) -> UserError:
    """Returns the error with credentials redacted: a problem may quote a URI, such as one written in place of a key."""

    def redact(rest: re.Match[str]) -> str:
        return "***" if has_credentials(f"s3://{rest[0]}") else rest[0]

    text = _AFTER_SCHEME.sub(redact, str(problem))
    return UserError(f"{location}: {text}")


def _job_document(path: Path) -> dict[Any, Any]:
    try:
        documents = _documents(path)
    except UserError as error:
        raise _manifest_error(path, error) from None
    except OSError as error:
        raise _manifest_error(path, error.strerror) from None
    except MarkedYAMLError as error:
        # Not the whole error, which quotes lines and values that may be a Secret's.
        problem = str(error.problem).partition(" with value")[0]
        raise _manifest_error(f"{path}, line {error.problem_mark.line + 1}", f"not valid YAML: {problem}") from None
    except (YAMLError, AssertionError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise _manifest_error(path, f"not valid YAML: {str(error).splitlines()[0]}") from None
    jobs = [document for document in documents if isinstance(document, dict) and document.get("kind") == KIND]
    if len(jobs) != 1:
        raise _manifest_error(path, f"found {len(jobs)} documents with `kind: {KIND}`, where one is needed")
    return jobs[0]


def load_manifest(path: Path) -> LoadedManifest:
    """Reads the file's one FineTuneJob. Other documents beside it, such as its Secret, are skipped."""
    document = _job_document(path)
    try:
        job = FineTuneJob.model_validate(document)
    except ValidationError as error:
        raise _manifest_error(path, explain(error)) from None
    namespace = document["metadata"].get("namespace")
    return LoadedManifest(job, str(namespace) if namespace else None)


def load_job(path: Path) -> FineTuneJob:
    """Returns the validated FineTuneJob of a job manifest."""
    return load_manifest(path).job


def require_output(path: Path, spec: Spec) -> None:
    """Raises if a job that is to run on this machine has no `output.uri`."""
    if not spec.output.uri:
        raise UserError(f"{path}: output.uri is required, as only a cluster has a default. Add `output: {{uri: out}}`")


def cluster_violations(spec: Spec) -> list[str]:
    """Returns a message for each setting that `tunelet run` accepts and a cluster refuses."""
    broken_rules = [rule.message for rule in CLUSTER_RULES if not rule.holds(spec)]
    return [*broken_rules, *spec.resources.faults()]
