"""The field that is suggested for an unknown name."""

import re

import pytest
from pydantic import ValidationError

from tests.kit.manifests import manifest, mixed
from tests.kit.parts import CHECKOUT
from tunelet_api.schema import explain
from tunelet_api.spec import FineTuneJob, Spec


def errors(document):
    with pytest.raises(ValidationError) as refusal:
        FineTuneJob.model_validate(document)
    return explain(refusal.value)


def translations():
    """Yields each option of TRL or axolotl in the manual's tables, and the text of its counterpart's cell."""
    page = (CHECKOUT / "docs/from-trl.md").read_text()
    tables = page[page.index("\n## Model\n") : page.index("\n## What has no counterpart\n")]
    for trl, axolotl, ours in re.findall(r"^\|([^|]*)\|([^|]*)\|([^|]*)\|", tables, re.MULTILINE):
        for name in re.findall(r"`([a-z][a-z0-9_]*)`", trl + axolotl):
            yield name, ours


def test_every_name_in_the_manuals_tables_leads_to_its_counterpart():
    names = list(translations())
    assert len(names) > 100
    wrong = []
    for name, ours in names:
        suggestion = re.search(r"did you mean (\w+)([\w.]*)", errors(manifest(**{name: 1})))
        expected = "lora" if name == "peft_config" else ours  # Its row is about leaving it out.
        if name == "deepspeed":
            expected = "parallel.deepspeed"
        if not suggestion or "".join(suggestion.groups()) not in expected:
            wrong.append(name)
    assert wrong == []


@pytest.mark.parametrize(
    ("document", "ending"),
    [
        (manifest(trainng={}), "did you mean training?"),
        (manifest(data={"epochs": 2}), "did you mean training.epochs?"),
        (manifest(model={"ropeScaling": {"type": "yarn", "factor": 4}}), "did you mean model.ropeScaling.rope_type?"),
        (manifest(lora={"lernRate": 2}), "no such field"),
        (manifest(checkpoint={"every_steps": 2}), "did you mean checkpoint.everySteps?"),
        (manifest(run={"everySteps": 2}), "did you mean evaluation.everySteps or checkpoint.everySteps?"),
        (manifest(data=mixed({"uri": "/a", "repaet": 2})), "did you mean data.sources.repeat?"),
        (manifest(**{"lora.r": 2}), "did you mean lora.rank?"),
        (manifest() | {"lora": {}}, "lora: no such field; did you mean spec.lora?"),
        (manifest(lora={"a\nb": 2}), r"spec.lora.a\nb: no such field"),
        (manifest(lora={f"x{number}": 2 for number in range(60)}), "\nand 10 more"),
    ],
)
def test_a_misspelt_or_misplaced_name_gets_a_suggestion_only_if_one_is_close(document, ending):
    assert errors(document).endswith(ending)


def test_a_spec_that_is_built_by_itself_gets_suggestions_too():
    with pytest.raises(ValidationError) as refusal:
        Spec.model_validate(manifest(num_epochs=2)["spec"])
    assert explain(refusal.value) == "num_epochs: no such field; did you mean training.epochs?"
