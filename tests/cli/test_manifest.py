"""Reading a job manifest, and the errors that name what is wrong with one."""

import pytest

from tunelet_cli.manifest import UserError, load_job

JOB = """\
apiVersion: tunelet.dev/v1alpha1
kind: FineTuneJob
metadata: {name: intents, namespace: ml}
spec:
  model: {uri: hf://owner/name}
  data: {train: [s3://data/train.csv], systemPrompt: Grüß dich}
  lora:
  training: {learningRate: 1e-3}
  output: {uri: s3://models/out}
"""
ALIASES = "  podTemplate:\n    a0: &a0 [x, x, x]\n"
ALIASES += "".join(f"    a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 25))
MERGE_KEYS = "  podTemplate:\n    a0: &a0 {x: 1}\n"
MERGE_KEYS += "".join(f"    a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 25))


def load(tmp_path, content):
    (tmp_path / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_job(tmp_path / "job.yaml")


@pytest.mark.parametrize(
    "saved",
    [
        JOB.replace("\n", "\r\n"),
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        f"---\nkind: Secret\n---\n{JOB}---\n",
        JOB.replace("{learningRate: 1e-3}", "{<<: &rate {learningRate: 1e-3}}") + "status: [*rate, *rate]\n",
        JOB + "status: {phase: Failed}\n",
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, saved):
    job = load(tmp_path, saved)
    assert job.spec.training.learning_rate == 1e-3
    assert job.spec.data.system_prompt == "Grüß dich"
    assert job.spec.lora.rank == 8


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JOB.replace("learningRate", "learning_rate"), "spec.training.learning_rate: no such field"),
        (JOB.replace("  model: {uri: hf://owner/name}\n", ""), "spec.model: required"),
        (JOB.replace("1e-3", ".nan"), "spec.training.learningRate: Input should be a finite number"),
        (JOB.replace("1e-3", "1e-3, maxSteps: true"), "spec.training.maxSteps"),
        (JOB.replace("intents", "My_Job"), "metadata.name"),
        (JOB + "  lora: {rank: 4}\n", 'line 10: not valid YAML: found duplicate key "lora"'),
        (JOB.replace("  lora", "\tlora"), "line 7: not valid YAML"),
        (JOB.encode("latin-1"), "not valid YAML"),
        (f"{JOB}---\n{JOB}", "found 2 documents"),
        ("", "found 0 documents"),
        pytest.param("[" * 5000, "may have 100 levels", id="deep"),
        pytest.param(JOB + "#" * 2**20, "may have 1,048,576 bytes", id="huge"),
        pytest.param(JOB + ALIASES, "may have 100,000 values", id="aliases"),
        pytest.param(JOB + MERGE_KEYS, "may have 100,000 values", id="merge keys"),
        pytest.param(JOB + "  podTemplate: &a {spec: *a}\n", "may have 100,000 values", id="an alias in itself"),
        pytest.param(f"{JOB}---\n[&a {'x' * 2000}{', *a' * 2000}]", "1,048,576 characters", id="aliases of a text"),
        pytest.param(JOB + "  run: {suspend: !!bool maybe}\n", "not valid YAML", id="a wrong tag"),
        pytest.param(f"%YAML 1.5\n---\n{JOB}", "not valid YAML", id="an unknown version"),
        pytest.param(JOB + "  ? [a, {b: c}]\n  : 1\n", "not valid YAML", id="a list as a key"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, content)
