"""The spec's defaults, rules and identity, and the files that are generated from it."""

import re
from datetime import date

import pytest
from pydantic import ValidationError

from scripts.generate import generated
from tests.kit.manifests import BROKEN_RULES, manifest, mixed, spec_of
from tunelet_api import identity
from tunelet_api.crd import crd, spec_schema
from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Failure, Outcome
from tunelet_api.spec import CLUSTER_RULES, FineTuneJob


def fields(schema, prefix=""):
    for name, child in schema.get("items", schema).get("properties", {}).items():
        yield prefix + name, child
        yield from fields(child, f"{prefix}{name}.")


def test_generated_files_are_current():
    assert [path.name for path, text in generated().items() if path.read_text() != text] == [], "run `make generate`"


def test_every_field_of_the_crd_has_a_description():
    schema = crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert [name for name, field in fields(schema) if not field.get("description")] == []


@pytest.mark.parametrize(("sections", "message"), BROKEN_RULES)
def test_a_broken_rule_is_refused(sections, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        spec_of(**sections)


def test_every_rule_is_among_those_that_the_tests_break():
    schemas = [spec_schema(), *(field for _, field in fields(spec_schema()))]
    schemas += [schema["items"] for schema in schemas if "items" in schema]
    rules = [rule for schema in schemas for rule in schema.get("x-kubernetes-validations", ())]
    messages = {rule["message"] for rule in rules if "oldSelf" not in rule["rule"]}
    messages = {message.removesuffix(", and hold no credentials") for message in messages}  # See test_credentials.py.
    assert messages - {rule.message for rule in CLUSTER_RULES} == {text for _, text in BROKEN_RULES}


def test_a_default_is_not_applied_when_its_alternative_is_set():
    spec = spec_of(training={"warmupSteps": 0}, checkpoint={"perEpoch": 2})
    assert spec.training.warmup_ratio is None
    assert spec.checkpoint.every_seconds is None
    assert spec_of().training.warmup_ratio == 0.03
    assert spec_of().checkpoint.every_seconds == 300


@pytest.mark.parametrize(
    ("limits", "gpus"),
    [
        ({"cpu": 8, "rdma/hca": 1, "nvidia.com/gpumem": 3000, "nvidia.com/mlnxnics": 8}, 0),
        ({"nvidia.com/gpu": "4"}, 4),
        ({"nvidia.com/gpu.shared": 1}, 1),
        ({"nvidia.com/mig-1g.10gb": 1, "nvidia.com/mig-3g.40gb.shared": 2}, 3),
        ({"amd.com/gpu": 8}, 8),
    ],
)
def test_gpus_are_counted_under_each_device_plugins_name(limits, gpus):
    assert spec_of(resources={"limits": limits}).resources.gpus == gpus


@pytest.mark.parametrize("name", ["nvidia.com/gpu", "nvidia.com/mig-1g.10gb"])
def test_a_gpu_limit_must_be_a_number(name):
    with pytest.raises(ValidationError, match="is not a quantity"):
        spec_of(resources={"limits": {name: "all"}})


def test_each_field_is_either_identity_or_known_to_leave_the_result_alone():
    neutral = (
        "checkpoint",
        "data.packing",
        "data.test",
        "evaluation.everySteps",
        "evaluation.exactMatch",
        "evaluation.gate",
        "evaluation.graders",
        "evaluation.maxNewTokens",
        "evaluation.perEpoch",
        "exportPod",
        "model.attention",
        "model.cache",
        "model.tokenSecret",
        "output",
        "parallel",
        "podTemplate",
        "resources",
        "run",
        "storage",
        "training.gradientCheckpointing",
        "training.kernels",
        "training.microBatchTokens",
        "training.reportTo",
    )
    leaves = [name for name, field in fields(spec_schema()) if "properties" not in field]
    assert [name for name in leaves if not name.startswith((*identity.FIELDS, *neutral))] == []


def test_identity_contains_only_what_differs_from_the_defaults():
    """Stored outputs carry these settings, so this literal may never change."""
    spec = spec_of(lora={"rank": 4, "alpha": 32}, training={"learningRate": 2e-4, "epochs": 2}, parallel={"nodes": 3})
    assert identity.settings(spec) == {
        "model.uri": "s3://bucket/model",
        "data.train": ["s3://bucket/train.jsonl"],
        "lora.rank": 4,
        "training.epochs": 2,
    }


def test_spelling_out_a_default_of_the_data_changes_no_identity():
    assert identity.settings(spec_of(data={"onBadRow": "fail"})) == identity.settings(spec_of())
    brief = spec_of(data=mixed({"uri": "/a.csv"}))
    assert identity.settings(spec_of(data=mixed({"uri": "/a.csv", "repeat": 1}))) == identity.settings(brief)


def test_a_mix_reaches_the_pods_and_is_rebuilt_from_its_settings():
    source = {"uri": "/a.csv", "repeat": 0.5, "format": "auto", "columns": {}, "systemPrompt": ""}
    job = FineTuneJob.model_validate(manifest(data=mixed(source, format="alpaca", onBadRow="skip")))
    assert job.for_pods()["spec"]["data"]["sources"] == [source]
    assert identity.spec_from(identity.settings(job.spec)).data == job.spec.data


def test_moved_sources_are_the_same_mix_and_another_repeat_is_not():
    def settings(**source):
        return identity.without_source_names(identity.settings(spec_of(data=mixed(source))))

    assert settings(uri="/a.csv") == settings(uri="s3://bucket/a.csv", name="a")
    assert settings(uri="/a.csv") != settings(uri="/a.csv", repeat=2)


def test_a_mix_is_plain_text_only_if_every_source_is():
    text = {"uri": "/a.csv", "columns": {"text": "body"}}
    assert spec_of(data=mixed(text, {"uri": "/b.csv"}, format="text")).data.is_plain_text
    assert not spec_of(data=mixed(text, {"uri": "/b.csv"})).data.is_plain_text


def test_a_cluster_refuses_a_source_at_a_relative_path():
    spec = spec_of(data=mixed({"uri": "/a.csv"}, {"uri": "b.csv"}))
    (message,) = [rule.message for rule in CLUSTER_RULES if not rule.holds(spec)]
    assert "each uri of data.sources" in message


def test_template_arguments_are_json_of_bounded_size():
    assert spec_of(data={"templateArguments": {"day": date(2026, 1, 2)}}).data.template_arguments == {
        "day": "2026-01-02"
    }
    with pytest.raises(ValidationError, match="may have 32,768 characters"):
        spec_of(data={"templateArguments": {"identity": "x" * 40_000}})
    with pytest.raises(ValidationError, match="not JSON compliant"):
        spec_of(data={"templateArguments": {"budget": float("inf")}})


def test_the_pod_template_reaches_neither_pods_nor_exports():
    job = FineTuneJob.model_validate(manifest(podTemplate={"metadata": {"annotations": {"token": "hunter2"}}}))
    assert "hunter2" not in str([job.for_pods(), job.for_record()])


def test_a_key_that_was_pasted_with_its_certificate_reaches_no_export():
    job = FineTuneJob.model_validate(manifest(storage={"caBundle": "-----BEGIN PRIVATE KEY-----\nhunter2"}))
    assert "hunter2" not in str(job.for_record())


def test_pods_receive_no_field_that_the_user_left_alone():
    """A job keeps its image over an upgrade, and an older image refuses a field that it does not know."""
    resumed = FineTuneJob.model_validate(manifest(run={"suspend": False, "stallTimeoutSeconds": 9}))
    assert not resumed.for_pods()["spec"].get("run")
    job = FineTuneJob.model_validate(manifest(lora={"rank": 4, "dora": False}, parallel={"strategy": "deepspeed"}))
    assert job.for_pods()["spec"]["lora"] == {"rank": 4}
    assert FineTuneJob.model_validate(job.for_pods()).spec == job.spec.resolved()


def test_full_fine_tuning_has_a_lower_default_learning_rate():
    assert [spec_of(method=method).training.learning_rate for method in ("lora", "full")] == [2e-4, 2e-5]


@pytest.mark.parametrize("text", ["x" * 9000, "語" * 9000, '"' * 9000, "\x01" * 9000, "\udc80" * 9000])
def test_any_failure_leaves_space_for_the_report_in_a_termination_message(text):
    outcome = Outcome(failure=Failure.of(JobError(Reason.OUT_OF_MEMORY, text)))
    assert len(outcome.model_dump_json(exclude_none=True).encode()) < 2048


def test_one_endpoint_cannot_serve_two_clouds():
    sections = {"model": {"uri": "s3://a/model"}, "output": {"uri": "gs://b/out"}}
    assert spec_of(**sections).bucket_schemes == ["s3://", "gs://"]
    with pytest.raises(ValidationError, match="cannot serve s3:// and gs:// at once"):
        spec_of(**sections, storage={"endpoint": "https://store.example"})
