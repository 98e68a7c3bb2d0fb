"""`tunelet validate` and `tunelet preview`, and what all commands share."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.kit import tiny
from tests.kit.local import tunelet, write_job
from tests.kit.manifests import manifest
from tests.kit.parts import CHECKOUT
from tunelet_cli.main import app


def validate(path):
    """Runs `tunelet validate` in this process, and returns its output."""
    result = CliRunner().invoke(app, ["validate", str(path)], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize("example", sorted((CHECKOUT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(example):
    is_local_only = "`tunelet run` only" in validate(example)
    assert is_local_only == (example.name == "local.yaml")


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"limits": {"memory": "4GB"}}, "resources.limits.memory: '4GB' is not a quantity"),
        ({"limits": {"gpu": 1}}, "a GPU is nvidia.com/gpu"),
        ({"requests": {"memory": "512m"}}, "write Mi"),
        ({"requests": {"cpu": "400m"}, "limits": {"cpu": "300m"}}, "resources.requests.cpu is above its limit"),
    ],
)
def test_validate_names_resources_that_a_cluster_would_refuse(resources, message, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(manifest(resources=resources)))
    assert message in validate(tmp_path / "job.yaml")


def test_a_job_without_an_output_is_for_a_cluster_with_a_default(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(json.dumps(manifest(output=None)))
    assert "valid for a cluster whose chart sets jobDefaults.outputPrefix" in validate(path)
    assert "output.uri is required, as only a cluster has a default" in tunelet("run", path, code=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("command", "expected"), [("preview", "23 rows: 23 examples"), ("plan", "23 examples;")])
def test_a_clusters_job_is_read_through_another_endpoint(
    command, expected, tiny_model, tiny_data, tmp_path, minio, s3, bucket
):
    s3.upload_file(str(tiny_data), bucket, "data/train.jsonl")
    sections = {"model": {"uri": str(tiny_model)}, "data": {"train": [f"s3://{bucket}/data"]}, "output": None}
    path = tmp_path / "job.yaml"
    path.write_text(json.dumps(manifest(**sections)))
    assert expected in tunelet(command, path, "--endpoint", minio).stdout


def test_the_installed_command_validates_an_example():
    assert tunelet("validate", CHECKOUT / "examples/gpu.yaml").stdout.endswith("gpu.yaml is valid\n")


def test_validate_and_the_operator_need_no_torch():
    code = "import sys, tunelet_cli.main, tunelet_operator.__main__; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_each_error_has_a_line_with_the_name_that_was_meant(tmp_path):
    sections = {"lora": {"r": 4, "target_modules": ["q_proj"]}, "training": {"learning_rate": 1, "leraningRate": 1}}
    (tmp_path / "job.yaml").write_text(json.dumps(manifest(**sections)))
    assert tunelet("validate", "job.yaml", code=1, cwd=tmp_path).stderr.splitlines() == [
        "error: job.yaml: 4 errors",
        "  spec.lora.r: no such field; did you mean lora.rank?",
        "  spec.lora.target_modules: no such field; did you mean lora.targets?",
        "  spec.training.learning_rate: no such field; did you mean training.learningRate?",
        "  spec.training.leraningRate: no such field; did you mean training.learningRate?",
    ]


def test_the_users_errors_exit_with_1(tmp_path):
    assert "No such file" in tunelet("validate", tmp_path / "absent.yaml", code=1).stderr
    assert "--nope" in tunelet("validate", "--nope", code=1).stderr


@pytest.mark.slow
def test_preview_shows_the_tokens_that_transformers_marks(tiny_model, tiny_data, tmp_path):
    job = write_job(tmp_path, tiny_model, tiny_data)
    lines = tunelet("preview", job, "--json").stdout.splitlines()
    for line, chat in zip(lines, tiny.conversations(), strict=True):
        marked = tiny.tokenizer().apply_chat_template(chat, return_assistant_tokens_mask=True)
        labels = [token if on else -100 for token, on in zip(marked.input_ids, marked.assistant_masks, strict=True)]
        assert json.loads(line) == {"inputIds": marked.input_ids, "labels": labels}

    shown = tunelet("preview", job, "--limit", "1").stdout
    assert f"⟦{tiny.conversations()[0][1]['content']}<|end|>⟧" in shown
    assert "example 2" not in shown
    assert "23 rows: 23 examples, 0 truncated, 0 dropped" in shown
    labels = [json.loads(line)["labels"] for line in lines]
    lengths = sorted(map(len, labels))
    trained = sum(label != -100 for example in labels for label in example)
    assert f"{sum(lengths)} tokens, {trained / sum(lengths):.0%} of them trained" in shown
    assert f"shortest {lengths[0]}, median {lengths[11]}, p90 {lengths[20]}, p99 {lengths[22]}, longest" in shown
