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


def test_a_job_gets_its_defaults_and_accepts_edits_only_of_mutable_fields(oldest):
    stored = json.loads(oldest.apply(manifest(), "--output=json"))
    assert stored["spec"] == FineTuneJob.model_validate(manifest()).spec.plain()
    oldest.apply(manifest(parallel={"nodes": 2}))
    with pytest.raises(DevclusterError, match=r"lora\.rank is immutable"):
        oldest.apply(manifest(lora={"rank": 4}))


def test_template_arguments_are_stored_whole_and_are_immutable_at_any_depth(oldest):
    arguments = {"enable_thinking": False, "persona": {"names": ["a", "b"]}}
    job = manifest("arguments", data={"templateArguments": arguments})
    assert json.loads(oldest.apply(job, "--output=json"))["spec"]["data"]["templateArguments"] == arguments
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
    oldest.apply(manifest("mixed", data=mixed(*sources, onBadRow="skip", packing=False)))
    with pytest.raises(DevclusterError, match=r"data\.sources is immutable"):
        oldest.apply(manifest("mixed", data=mixed(source | {"repeat": 2.5}, *sources[1:], onBadRow="skip")))


def test_the_operators_status_and_children_are_stored_with_no_field_pruned(oldest):
    owner = json.loads(oldest.apply(manifest("complete"), "--output=json"))
    report = Report(progress=Progress.at(3, 9, 1.5), checkpoint=StoredCheckpoint(step=3, uri="s3://bucket/out/3"))
    status = FakeCluster().step(pod(0), pod(1, disrupted=1), report=report).plain()
    path = f"{JOBS_PATH}/complete/status"
    oldest.run("kubectl", "replace", f"--raw={path}", "--filename=-", stdin=json.dumps(owner | {"status": status}))
    assert oldest.get("ftj", "complete")["status"] == status

    config = Config(trainer_image="trainer:1", status_readers=[{"podSelector": {}}], egress=[{"ports": [{"port": 53}]}])
    for child in children.shared_children(owner, config):
        oldest.apply(child)
    job = children.batch_job(owner, FineTuneJob.model_validate(owner), 0, config)
    spec = json.loads(oldest.apply(job, "--output=json"))["spec"]
    assert spec["podReplacementPolicy"] == "Failed"
    assert spec["template"]["spec"]["initContainers"][1]["restartPolicy"] == "Always"
