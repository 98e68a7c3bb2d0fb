"""Writes what follows from the code: the CRD, the spec reference, the client's types and three tables in the docs."""

import io
import json
import keyword
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ruamel.yaml import YAML

from tunelet_api.crd import Schema, crd, spec_schema, status_schema
from tunelet_api.reasons import Reason
from tunelet_api.spec.combinations import CONFLICTS

ROOT = Path(__file__).resolve().parent.parent
NOTICE = "Generated from api/tunelet_api by `make generate`."
TABLE_MARK = "<!-- From here on: Generated from {source} by `make generate`. -->\n"
PYTHON_TYPES = {
    "boolean": "bool",
    "integer": "int",
    "number": "float",
    "object": "dict[str, Any]",
    "string": "str",
    None: "int | str",
}
FAMILIES = "tests/training/families.toml"
REFERENCE_INTRODUCTION = """\
# FineTuneJob reference

Look up a field here, or read the same text from a cluster:

```sh
kubectl explain ftj.spec.training.learningRate
```

A job needs only `model.uri`, `data.train` or `data.sources`, and `output.uri` unless the cluster has
[a default](install.md#defaults-for-jobs). [Editing a job](operating.md#editing-a-job) says what can change when."""


def crd_yaml() -> str:
    """Returns the CRD as YAML."""
    yaml = YAML()
    text = io.StringIO()
    yaml.width = 4096
    yaml.dump(json.loads(json.dumps(crd())), text)  # Through JSON, so that nothing becomes an anchor.
    return f"# {NOTICE}\n{text.getvalue()}"


def _type(schema: Schema) -> str:
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if schema.get("type") == "array":
        items = schema["items"]
        plural = "" if "enum" in items else "s"
        return f"list of {_type(items)}{plural}"
    return str(schema.get("type", "string or integer"))


def _default(name: str, parent: Schema) -> str:
    if name in parent.get("required", ()):
        return "required"
    default = parent["properties"][name].get("default", {})
    return "" if default == {} else f"`{json.dumps(default)}`"


def _table_lines(schema: Schema, prefix: str = "") -> Iterator[str]:
    for name, field in schema["properties"].items():
        yield f"| `{prefix}{name}` | {_type(field)} | {_default(name, schema)} | {field['description']} |"
        if "properties" in field:
            yield from _table_lines(field, f"{prefix}{name}.")
        if "properties" in field.get("items", {}):
            yield from _table_lines(field["items"], f"{prefix}{name}[].")


def reference() -> str:
    """Returns the text of docs/reference.md."""
    head = ["| field | type | default | meaning |", "|---|---|---|---|"]
    lines = [f"<!-- {NOTICE} -->", REFERENCE_INTRODUCTION]
    lines += ["", "## spec", "", *head, *_table_lines(spec_schema())]
    lines += ["", "## status", "", *head, *_table_lines(status_schema())]
    return "\n".join(lines) + "\n"


def _annotation(name: str, schema: Schema, classes: list[str]) -> str:
    """Returns a field's type in Python, and adds a TypedDict of that name to `classes` if it is a section."""
    if "enum" in schema:
        return f"Literal[{', '.join(map(json.dumps, schema['enum']))}]"
    if "items" in schema:
        return f"list[{_annotation(name, schema['items'], classes)}]"
    if isinstance(schema.get("additionalProperties"), dict):
        return f"dict[str, {_annotation(name, schema['additionalProperties'], classes)}]"
    if "properties" not in schema:
        return PYTHON_TYPES[schema.get("type")]
    prefix = name.removeprefix("Spec")
    fields = {
        key: f"{_annotation(prefix + key[0].upper() + key[1:], field, classes)} | None"
        for key, field in schema["properties"].items()
    }
    if any(map(keyword.iskeyword, fields)):
        lines = [f'    "{key}": {annotation},' for key, annotation in fields.items()]
        classes.append("\n".join([f'{name} = TypedDict("{name}", {{', *lines, "}, total=False)"]))
    else:
        lines = [f"    {key}: {annotation}" for key, annotation in fields.items()]
        classes.append("\n".join([f"class {name}(TypedDict, total=False):", *lines]))
    return name


def typed_dicts() -> str:
    """Returns the text of sdk/tunelet/spec.py."""
    classes: list[str] = []
    _annotation("Spec", spec_schema(), classes)
    head = f'"""The fields of a job, for editors and type checkers. {NOTICE}"""'
    return "\n\n\n".join([f"{head}\n\nfrom typing import Any, Literal, TypedDict", *classes]) + "\n"


def _families() -> Iterator[list[str]]:
    for family in tomllib.loads((ROOT / FAMILIES).read_text(encoding="utf-8")).values():
        jobs = [f"**{job}**" if job in family.get("quick", ()) else job for job in family["jobs"]]
        yield [family["title"], f"`{family['class']}`", family["has"], "; ".join(jobs)]


def _page_with_table(
    page: str, head: list[str], rows: Iterable[list[str]], source: str = "api/tunelet_api"
) -> dict[Path, str]:
    """Returns a page with everything after its `TABLE_MARK` replaced by this table."""
    mark = TABLE_MARK.format(source=source)
    prose = (ROOT / page).read_text(encoding="utf-8").partition(mark)[0]
    header, *body = (f"| {' | '.join(cells)} |" for cells in (head, *rows))
    separator = "|---" * len(head) + "|"
    table = "\n".join([header, separator, *body])
    return {ROOT / page: f"{prose}{mark}\n{table}\n"}


def generated() -> dict[Path, str]:
    """Returns the content that each generated file should have."""
    name = "finetunejobs.tunelet.dev.yaml"
    reasons = [[f"`{reason}`", reason.retry.value, reason.fix] for reason in Reason]
    conflicts = [[f"`{c.first.name}`", f"`{c.second.name}`", c.why, c.instead] for c in CONFLICTS]
    return {
        ROOT / "crds" / name: crd_yaml(),
        ROOT / "charts/tunelet/files" / name: crd_yaml(),  # Helm reads nothing outside the chart.
        ROOT / "docs/reference.md": reference(),
        ROOT / "sdk/tunelet/spec.py": typed_dicts(),
        **_page_with_table("docs/failure-modes.md", ["reason", "the job", "advice in the message"], reasons),
        **_page_with_table("docs/layouts.md", ["this", "with this", "why", "instead"], conflicts),
        **_page_with_table("docs/models.md", ["family", "class", "has", "whole jobs"], _families(), FAMILIES),
    }


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content, encoding="utf-8")
