"""Building a job in Python."""

import json
import re
import subprocess
import sys

import pytest

from tests.kit.manifests import manifest
from tests.kit.parts import CHECKOUT
from tunelet import FineTuneJob, UserError


def test_keywords_a_dict_and_a_file_give_the_same_job_without_defaults(tmp_path):
    written = manifest("intents", training={"learningRate": 1e-3})
    written["metadata"] |= {"namespace": "ml", "labels": {"team": "nlp"}}
    (tmp_path / "job.yaml").write_text(json.dumps(written))
    built = FineTuneJob("intents", namespace="ml", labels={"team": "nlp"}, **written["spec"])
    for job in (built, FineTuneJob.from_dict(written), FineTuneJob.from_file(tmp_path / "job.yaml")):
        assert job.manifest == written
        assert job.namespace == "ml"
        assert job.spec.training.learning_rate == 1e-3
        assert job.scores == {}


def test_an_invalid_job_is_refused_at_once():
    with pytest.raises(UserError, match=r"training\.leraningRate"):
        FineTuneJob("intents", **manifest(training={"leraningRate": 1e-3})["spec"])


def test_the_client_imports_no_heavy_library_even_to_connect():
    code = "import sys, tunelet; print(*sys.modules); import tunelet.api; print(*sys.modules)"
    at_import, connected = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert "kubernetes" not in at_import.split()
    assert {"torch", "transformers", "numpy", "boto3"} & set(connected.split()) == set()


@pytest.mark.slow
def test_a_type_checker_passes_the_manual_and_finds_a_misspelt_field_and_a_wrong_value(tmp_path):
    lines = [
        "from tunelet import FineTuneJob",
        'FineTuneJob("right", lora={"rank": 8}, method="lora")',
        'FineTuneJob("misspelt", lora={"r": 8})',
        'FineTuneJob("wrong", method="qlora")',
        *re.findall(r"^```python\n(.*?)^```", (CHECKOUT / "docs/python.md").read_text(), re.MULTILINE | re.DOTALL),
    ]
    (tmp_path / "script.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "script.py"]
    printed = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in printed.splitlines() if ": error:" in line] == ["3", "4"]
