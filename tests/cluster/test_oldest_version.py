"""The chart, the CRD's rules and the operator's objects, on an API server of the oldest version that is supported."""

import json
import shutil
import sys

import pytest

from devcluster import DevclusterError
from devcluster.oldest import oldest_api_server
from tests.cluster.job import JOBS_PATH
from tests.cluster.refusals import refusals
from tests.kit.fake_cluster import FakeCluster, pod
from tests.kit.manifests import BROKEN_RULES, manifest, mixed
from tests.kit.parts import CHECKOUT, need
from tunelet_api.report import Progress, Report, StoredCheckpoint
from tunelet_api.spec import FineTuneJob
from tunelet_cli.doctor.installation import OLDEST_KUBERNETES
from tunelet_operator.config import Config
from tunelet_operator.resources import children

pytestmark = pytest.mark.cluster

SUCCEEDED = {"phase": "Succeeded"}


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    need(sys.platform == "linux" and shutil.which("micromamba"), "Linux, and micromamba to install the API server")
    with oldest_api_server(tmp_path_factory.mktemp("oldest")) as oldest:
        images = "--set=operator.image=operator:1,trainer.image=trainer:1"
        oldest.run("helm", "install", "tunelet", str(CHECKOUT / "charts/tunelet"), images)
        oldest.kubectl("wait", "--for=condition=Established", "crd/finetunejobs.tunelet.dev")
        yield oldest


def test_the_server_is_of_the_version_that_the_chart_the_docs_and_doctor_name(oldest):
    served = json.loads(oldest.kubectl("get", "--raw=/version"))
    version = f"{served['major']}.{served['minor']}"
    assert version == ".".join(map(str, OLDEST_KUBERNETES))
    assert f'kubeVersion: ">={version}.0-0"' in (CHECKOUT / "charts/tunelet/Chart.yaml").read_text()
    assert f"Kubernetes {version}+" in (CHECKOUT / "docs/install.md").read_text()


def test_every_rule_refuses_what_breaks_it(oldest):
    messages = refusals(oldest, [sections for sections, _ in BROKEN_RULES])
    for (_, expected), message in zip(BROKEN_RULES, messages, strict=True):
        assert expected in message


def write_status(client, name, status):
    owner = client.get("ftj", name)
    path = f"{JOBS_PATH}/{name}/status"
    client.run("kubectl", "replace", f"--raw={path}", "--filename=-", stdin=json.dumps(owner | {"status": status}))


def refusal_of_edit(client, name, **spec):
    """Returns the error for an edit, which is only tried. It is empty if the edit is allowed."""
    try:
        client.kubectl("patch", "ftj", name, "--type=merge", "--dry-run=server", "-p", json.dumps({"spec": spec}))
    except DevclusterError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("sections", [{}, {"output": None}])
def test_a_job_gets_the_defaults_of_the_models(oldest, sections):
    stored = json.loads(oldest.apply(manifest(**sections), "--dry-run=server", "--output=json"))
    assert stored["spec"] == FineTuneJob.model_validate(manifest(**sections)).spec.plain()


def test_any_field_can_be_edited_until_training_has_begun(oldest):
    oldest.apply(manifest("typo"))
    edit = {"data": {"train": ["s3://bucket/other.csv"]}, "output": {"uri": None}, "training": {"epochs": 0.5}}
    assert refusal_of_edit(oldest, "typo", **edit) == ""
    stepped = {"progress": Progress.at(3, 9, 1.5).plain()}
    stored = {"checkpoint": {"step": 3, "uri": "s3://bucket/out/3"}}
    for status, has_begun in [
        ({"phase": "Staging"}, False),
        ({"phase": "Restarting", "progress": Progress.at(0, 9, None).plain()}, False),
        ({"phase": "Failed", **stepped}, False),
        ({"phase": "Training"}, True),
        ({"phase": "Suspended", **stepped}, True),
        ({"phase": "Failed", **stored}, True),
        (SUCCEEDED, True),
    ]:
        write_status(oldest, "typo", status)
        assert ("data.train is immutable" in refusal_of_edit(oldest, "typo", **edit)) == has_begun, status


def test_a_trained_job_accepts_edits_only_of_mutable_fields(oldest):
    oldest.apply(manifest("trained", training={"warmupSteps": 2}))
    write_status(oldest, "trained", SUCCEEDED)
    assert refusal_of_edit(oldest, "trained", parallel={"nodes": 2}, training={"microBatchTokens": 64}) == ""
    for section, field, value in [
        ("lora", "rank", 4),
        ("lora", "rankPattern", {"q_proj": 4}),
        ("model", "quantization", {"bits": 4}),
        ("training", "warmupSteps", None),
        ("data", "columns", {"prompt": 0}),
        ("output", "uri", "s3://elsewhere/out"),
    ]:
        assert f"{section}.{field} is immutable" in refusal_of_edit(oldest, "trained", **{section: {field: value}})


def test_the_length_of_a_trained_job_can_only_grow_unless_it_has_failed(oldest):
    for name, training in {"epochs": {"epochs": 2}, "steps": {"maxSteps": 9}}.items():
        oldest.apply(manifest(name, training=training))
        write_status(oldest, name, SUCCEEDED)
    for name, allowed, *refused in [
        ("epochs", {"epochs": 2.5}, {"epochs": 1}, {"maxSteps": 99}),
        ("steps", {"maxSteps": 10}, {"maxSteps": 8}, {"maxSteps": None}, {"epochs": 3}),
    ]:
        assert refusal_of_edit(oldest, name, training=allowed) == ""
        assert "not with output.overwrite" in refusal_of_edit(
            oldest, name, training=allowed, output={"overwrite": True}
        )
        for training in refused:
            assert "can only be raised" in refusal_of_edit(oldest, name, training=training)
    write_status(oldest, "epochs", {"phase": "Failed", "checkpoint": {"step": 3, "uri": "s3://bucket/out/3"}})
    assert refusal_of_edit(oldest, "epochs", training={"epochs": 1}) == ""


def test_template_arguments_are_stored_whole_and_are_immutable_at_any_depth(oldest):
    arguments = {"enable_thinking": False, "persona": {"names": ["a", "b"]}}
    job = manifest("arguments", data={"templateArguments": arguments})
    assert json.loads(oldest.apply(job, "--output=json"))["spec"]["data"]["templateArguments"] == arguments
    write_status(oldest, "arguments", SUCCEEDED)
    oldest.apply(manifest("arguments", data={"templateArguments": arguments, "packing": False}))
    for edit in ({"enable_thinking": True}, {"persona": {"names": ["a", "c"]}}, {"another": 1}):
        with pytest.raises(DevclusterError, match=r"data\.templateArguments is immutable"):
            oldest.apply(manifest("arguments", data={"templateArguments": arguments | edit}))
    with pytest.raises(DevclusterError, match=r"data\.templateArguments is immutable"):
        oldest.apply(manifest("arguments"))


def test_the_most_sources_with_the_longest_uris_fit_the_budget_of_the_rules_and_are_immutable(oldest):
    source = {"uri": "s3://bucket/".ljust(1024, "a"), "repeat": 2, "format": "alpaca", "columns": {"prompt": 0}}
    sources = [source] * 63 + [{"uri": "/chats.jsonl", "columns": {}, "systemPrompt": ""}]
    job = manifest("mixed", data=mixed(*sources, onBadRow="skip"))
    stored = json.loads(oldest.apply(job, "--output=json"))
    assert FineTuneJob.model_validate(stored).spec == FineTuneJob.model_validate(job).spec
    write_status(oldest, "mixed", SUCCEEDED)
    oldest.apply(manifest("mixed", data=mixed(*sources, onBadRow="skip", packing=False)))
    with pytest.raises(DevclusterError, match=r"data\.sources is immutable"):
        oldest.apply(manifest("mixed", data=mixed(source | {"repeat": 2.5}, *sources[1:], onBadRow="skip")))


def test_the_operators_status_and_children_are_stored_with_no_field_pruned(oldest):
    owner = json.loads(oldest.apply(manifest("complete"), "--output=json"))
    report = Report(progress=Progress.at(3, 9, 1.5), checkpoint=StoredCheckpoint(step=3, uri="s3://bucket/out/3"))
    defaults = {"outputPrefix": "s3://a", "storage": {"pathStyle": True}, "tolerations": [{"key": "gpu"}]}
    status = FakeCluster(defaults=defaults).step(pod(0), pod(1, disrupted=1), report=report).plain()
    write_status(oldest, "complete", status)
    assert oldest.get("ftj", "complete")["status"] == status

    config = Config(trainer_image="trainer:1", status_readers=[{"podSelector": {}}], egress=[{"ports": [{"port": 53}]}])
    for child in children.shared_children(owner, config):
        oldest.apply(child)
    job = children.batch_job(owner, FineTuneJob.model_validate(owner), 0, config)
    spec = json.loads(oldest.apply(job, "--output=json"))["spec"]
    assert spec["podReplacementPolicy"] == "Failed"
    assert spec["template"]["spec"]["initContainers"][1]["restartPolicy"] == "Always"
