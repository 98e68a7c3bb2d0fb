"""Reads a job manifest: a YAML file with one FineTuneJob."""

import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning, YAMLError

from tunelet.errors import UserError
from tunelet_api.spec import KIND
from tunelet_api.spec.values import has_credentials

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 100

_LIMITS = {"values": MAX_VALUES, "characters": MAX_BYTES}
_AFTER_SCHEME = re.compile(r"""(?<=://)[^\s'"]+""")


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


def manifest_error(location: object, problem: object) -> UserError:
    """Returns the error with credentials redacted: a problem may quote a URI, such as one written in place of a key."""

    def redact(rest: re.Match[str]) -> str:
        return "***" if has_credentials(f"s3://{rest[0]}") else rest[0]

    text = _AFTER_SCHEME.sub(redact, str(problem))
    return UserError(f"{location}: {text}")


def job_document(path: Path) -> dict[Any, Any]:
    """Returns the file's one FineTuneJob, not yet validated."""
    try:
        documents = _documents(path)
    except UserError as error:
        raise manifest_error(path, error) from None
    except OSError as error:
        raise manifest_error(path, error.strerror) from None
    except MarkedYAMLError as error:
        # Not the whole error, which quotes lines and values that may be a Secret's.
        problem = str(error.problem).partition(" with value")[0]
        raise manifest_error(f"{path}, line {error.problem_mark.line + 1}", f"not valid YAML: {problem}") from None
    except (YAMLError, AssertionError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise manifest_error(path, f"not valid YAML: {str(error).splitlines()[0]}") from None
    jobs = [document for document in documents if isinstance(document, dict) and document.get("kind") == KIND]
    if len(jobs) != 1:
        raise manifest_error(path, f"found {len(jobs)} documents with `kind: {KIND}`, where one is needed")
    return jobs[0]
