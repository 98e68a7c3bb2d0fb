"""The README and the manual: their links, job manifests, commands and field names agree with the code."""

import re
import shlex
import subprocess
import sys

import pytest
import typer
from ruamel.yaml import YAML

from tests.kit.manifests import manifest
from tests.kit.parts import CHECKOUT
from tunelet_api.crd import spec_schema, status_schema
from tunelet_api.spec import FineTuneJob
from tunelet_cli.main import app

README = CHECKOUT / "README.md"
PAGES = [README, *sorted((CHECKOUT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
SPEC_FIELDS = spec_schema()["properties"]
CHART_VALUES = YAML(typ="safe").load(CHECKOUT / "charts/tunelet/values.yaml")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def code_blocks(page, *languages):
    return [code for language, code in CODE_BLOCK.findall(page.read_text()) if language in languages]


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, source):
    """Returns whether the link's file exists, relative to the file `source`, and has the link's anchor."""
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


def has_field(schema, path):
    for name in path.split("."):
        if name not in schema.get("properties", {}):
            return False
        schema = schema["properties"][name]
    return True


def yaml_examples():
    examples = []
    for page in PAGES:
        for number, code in enumerate(code_blocks(page, "yaml"), 1):
            examples.append(pytest.param(YAML(typ="safe").load(code), id=f"{page.name}-{number}"))
    return examples


@each_page
def test_every_link_resolves(page):
    links = re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_every_link_from_the_code_to_the_manual_resolves():
    broken = []
    packages = ("api", "cli", "operator", "sdk", "trainer")
    for folder in (*packages, "benchmarks", "charts", "devcluster", "examples", "scripts"):
        for path in (CHECKOUT / folder).rglob("*"):
            if path.suffix in (".py", ".yaml", ".txt", ".lua"):
                links = re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())
                broken += [f"{path.name}: {link}" for link in links if not resolves(link, README)]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()] == []


@pytest.mark.parametrize("example", yaml_examples())
def test_every_yaml_example_is_valid(example):
    """A fragment of a job is validated as part of the smallest valid job."""
    if "kind" in example:
        FineTuneJob.model_validate(example)
    elif example.keys() <= {"metadata", "spec"}:
        job = manifest(**example.get("spec", {}))
        job["metadata"] |= example.get("metadata", {})
        FineTuneJob.model_validate(job)
    elif example.keys() <= SPEC_FIELDS.keys():
        FineTuneJob.model_validate(manifest(**example))
    elif example.keys() <= CHART_VALUES.keys():
        for section, values in example.items():
            assert values.keys() <= CHART_VALUES[section].keys()
    else:
        assert list(example) == ["resource.customizations.health.tunelet.dev_FineTuneJob"]  # Argo CD's ConfigMap.


@each_page
def test_every_tunelet_command_parses(page):
    commands = typer.main.get_command(app).commands
    shell = "".join(code_blocks(page, "sh", "console"))
    for line in re.findall(r"^(?:\$ )?(?:kubectl )?tunelet (.+)$", shell, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)  # Parses the arguments, and runs nothing.


@each_page
def test_every_field_that_is_named_exists(page):
    schema = {"properties": SPEC_FIELDS | {"status": status_schema()}}
    sections = "|".join(schema["properties"])
    text = prose(page)
    if page.name == "reference.md":  # The first column of its table of the status leaves out `status.`.
        spec_part, status_part = text.split("\n## status\n")
        text = spec_part + status_part.replace("\n| `", "\n| `status.")
    names = re.findall(rf"`((?:{sections})(?:\.\w+)+)[`:]", text)
    # The CRD does not describe what is inside podTemplate, and run.py and storage.json are files.
    fields = [name for name in names if not name.startswith("podTemplate.") and not name.endswith((".py", ".json"))]
    assert [field for field in fields if not has_field(schema, field)] == []


@pytest.mark.slow
def test_the_sizing_table_is_current():
    """Regenerates one row, in a subprocess because `tunelet plan` changes what its process may import."""
    code = "from scripts.sizing import table_row; print(table_row('Qwen3-30B-A3B', 'QLoRA'), end='')"
    row = subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, check=True)
    assert row.stdout in (CHECKOUT / "docs/sizing.md").read_text().splitlines(keepends=True), "run scripts/sizing.py"
