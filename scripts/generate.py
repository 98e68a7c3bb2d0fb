"""Writes the files that follow from `tunelet_api`: the CRD, the spec reference and two tables in the docs."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from ruamel.yaml import YAML

from tunelet_api.crd import Schema, crd, spec_schema, status_schema
from tunelet_api.reasons import Reason
from tunelet_api.spec.combinations import CONFLICTS

ROOT = Path(__file__).resolve().parent.parent
NOTICE = "Generated from api/tunelet_api by `make generate`."
TABLE_MARK = f"<!-- From here on: {NOTICE} -->\n"


def crd_yaml() -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump(json.loads(json.dumps(crd())), text)  # Through JSON, so that nothing becomes an anchor.
    return f"# {NOTICE}\n{text.getvalue()}"


def _type(schema: Schema) -> str:
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if schema.get("type") == "array":
        return f"list of {_type(schema['items'])}{'' if 'enum' in schema['items'] else 's'}"
    return str(schema.get("type", "string or integer"))


def _rows(schema: Schema, prefix: str = "") -> Iterator[str]:
    for name, field in schema["properties"].items():
        default = f"`{json.dumps(field['default'])}`" if field.get("default", {}) != {} else ""
        given = "required" if name in schema.get("required", ()) else default
        yield f"| `{prefix}{name}` | {_type(field)} | {given} | {field['description']} |"
        if "properties" in field:
            yield from _rows(field, f"{prefix}{name}.")


def reference() -> str:
    head = ["| field | type | default | meaning |", "|---|---|---|---|"]
    lines = [f"<!-- {NOTICE} -->", "# FineTuneJob reference", "", "`kubectl explain ftj.spec` gives the same text."]
    lines += ["", "## spec", "", *head, *_rows(spec_schema()), "", "## status", "", *head, *_rows(status_schema())]
    return "\n".join(lines) + "\n"


def _ending_in_table(page: str, head: list[str], rows: list[list[str]]) -> dict[Path, str]:
    prose = (ROOT / page).read_text(encoding="utf-8").partition(TABLE_MARK)[0]
    first, *others = (f"| {' | '.join(cells)} |\n" for cells in (head, *rows))
    return {ROOT / page: "".join([prose, TABLE_MARK, "\n", first, "|---" * len(head), "|\n", *others])}


def generated() -> dict[Path, str]:
    name = "finetunejobs.tunelet.dev.yaml"
    reasons = [[f"`{reason}`", reason.retry.value, reason.fix] for reason in Reason]
    conflicts = [[f"`{c.first.name}`", f"`{c.second.name}`", c.why, c.instead] for c in CONFLICTS]
    return {
        ROOT / "crds" / name: crd_yaml(),
        ROOT / "charts/tunelet/files" / name: crd_yaml(),  # Helm reads nothing outside the chart.
        ROOT / "docs/reference.md": reference(),
        **_ending_in_table("docs/failure-modes.md", ["reason", "the job", "advice in the message"], reasons),
        **_ending_in_table("docs/layouts.md", ["this", "with this", "why", "instead"], conflicts),
    }


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content, encoding="utf-8")
