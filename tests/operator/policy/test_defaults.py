"""The chart's defaults: what a job gets of them, and that it keeps them."""

import copy
import json

import pytest

from tests.kit.fake_cluster import FakeCluster, pod, running
from tunelet_api.defaults import QUEUE_LABEL, JobDefaults, as_run, output_uri
from tunelet_api.report import Progress, Report, StoredCheckpoint
from tunelet_operator.resources import names

STORAGE = {"endpoint": "https://ours.example", "secretName": "ours", "region": "here"}
DEFAULTS = {"outputPrefix": "s3://models/all/", "storage": STORAGE}
EVERYTHING = DEFAULTS | {"modelCache": "pvc://models/cache", "tolerations": [{"key": "gpu"}], "queue": "training"}


def template_of(cluster):
    return cluster.jobs[-1]["spec"]["template"]


def spec_in_pod(cluster):
    return json.loads(template_of(cluster)["metadata"]["annotations"][names.JOB_ANNOTATION])["spec"]


def in_sidecar(**fields):
    return {"spec": {"containers": [{"name": "sidecar", **fields}]}}


@pytest.mark.parametrize("output", [None, {"uri": None, "merged": True}])
def test_a_job_of_a_model_and_data_gets_every_default(output):
    cluster = FakeCluster(defaults=EVERYTHING, output=output)
    spec = spec_in_pod(cluster)
    assert spec["output"]["uri"] == "s3://models/all/ml/test-uid"
    assert spec["output"].get("merged", False) == bool(output)
    assert spec["storage"] == STORAGE
    assert spec["model"]["cache"] == "pvc://models/cache"
    assert template_of(cluster)["spec"]["tolerations"] == [{"key": "gpu"}]
    assert template_of(cluster)["spec"]["initContainers"][0]["envFrom"] == [{"secretRef": {"name": "ours"}}]
    assert cluster.jobs[0]["metadata"]["labels"][QUEUE_LABEL] == "training"
    assert running(cluster.step()).reason == "Queued"
    assert cluster.owner["status"]["outputUri"] == spec["output"]["uri"]
    assert as_run(cluster.owner)["spec"]["storage"] == STORAGE
    assert "storage" not in cluster.owner["spec"]


def test_a_jobs_own_values_win():
    cluster = FakeCluster(
        defaults=EVERYTHING,
        labels={QUEUE_LABEL: "mine"},
        storage={"secretName": "mine"},
        model={"cache": "pvc://mine/cache"},
        podTemplate={"spec": {"tolerations": []}},
    )
    spec = spec_in_pod(cluster)
    assert spec["output"]["uri"] == "s3://bucket/out"
    assert spec["storage"] == STORAGE | {"secretName": "mine"}
    assert spec["model"]["cache"] == "pvc://mine/cache"
    assert template_of(cluster)["spec"]["tolerations"] == []
    assert cluster.jobs[0]["metadata"]["labels"][QUEUE_LABEL] == "mine"


def test_a_model_that_is_read_in_place_gets_no_cache():
    assert "cache" not in spec_in_pod(FakeCluster(defaults=EVERYTHING, model={"uri": "pvc://a/b"}))["model"]


ELSEWHERE = [
    {"storage": {"endpoint": "https://theirs.example"}},
    {"storage": {"azureAccount": "theirs"}},
    {"podTemplate": in_sidecar(env=[{"name": "AWS_ENDPOINT_URL", "value": "https://theirs.example"}])},
    {"exportPod": {"template": {"spec": {"containers": [{"name": "export", "env": [{"name": "GOOGLE_BASE_URL"}]}]}}}},
]


@pytest.mark.parametrize("storage", [STORAGE, {"secretName": "ours"}])
@pytest.mark.parametrize("sections", ELSEWHERE)
def test_the_default_secret_goes_to_no_other_endpoint(storage, sections):
    defaults = DEFAULTS | {"storage": storage}
    assert "ours" not in json.dumps(FakeCluster(defaults=defaults, **sections).jobs[0])

    without_output = FakeCluster(defaults=defaults, output=None, **sections)
    assert without_output.jobs == []
    assert "names another object store" in running(without_output.step()).message


def test_an_edit_of_the_endpoint_takes_the_default_secret_away():
    cluster = FakeCluster(defaults=DEFAULTS, storage={"endpoint": "https://ours.example/"})
    assert spec_in_pod(cluster)["storage"]["secretName"] == "ours"
    cluster.edit(storage={"endpoint": "https://theirs.example"})
    cluster.step()
    cluster.step()
    assert cluster.attempts == [1]
    assert "ours" not in json.dumps(cluster.jobs[0])


def test_variables_that_cannot_be_seen_withhold_the_secret_unless_an_endpoint_overrides_them():
    template = in_sidecar(envFrom=[{"configMapRef": {"name": "mine"}}])
    assert spec_in_pod(FakeCluster(defaults=DEFAULTS, podTemplate=template))["storage"] == STORAGE
    without_endpoint = {"storage": {"secretName": "ours"}}
    assert "ours" not in json.dumps(FakeCluster(defaults=without_endpoint, podTemplate=template).jobs[0])


def test_the_default_endpoint_gets_no_request_for_another_cloud():
    assert "storage" not in spec_in_pod(FakeCluster(defaults=DEFAULTS, output={"uri": "gs://bucket/out"}))


def test_jobs_of_one_name_have_different_outputs():
    def output(namespace, uid):
        job = {"metadata": {"name": "a" * 253, "namespace": namespace, "uid": uid}, "spec": {}}
        return output_uri(job, JobDefaults(output_prefix="pvc://models"))

    assert len({output("a", "11111111-0"), output("b", "11111111-0"), output("a", "22222222-0")}) == 3
    assert len(output("a", "11111111-0").rpartition("/")[2]) < 256


def test_a_change_of_the_chart_moves_no_job_not_even_when_it_is_retried():
    cluster = FakeCluster(defaults=DEFAULTS, output=None, run={"activeDeadlineSeconds": 100})
    before = spec_in_pod(cluster)
    cluster.defaults = {"outputPrefix": "s3://elsewhere", "queue": "other"}
    report = Report(progress=Progress.at(3, 9, 1.5), checkpoint=StoredCheckpoint(step=3, uri="s3://models/3"))
    assert cluster.step(pod(0), pod(1), report=report).restarts == 0
    assert cluster.step(after=100).phase == "Failed"
    cluster.edit(run={"activeDeadlineSeconds": 200})
    cluster.step()
    cluster.step()
    assert cluster.attempts == [1]
    assert spec_in_pod(cluster) == before


def test_a_job_from_before_the_upgrade_gets_no_defaults():
    cluster = FakeCluster()
    del cluster.owner["status"]["defaults"]
    before = copy.deepcopy(cluster.jobs)
    cluster.defaults = EVERYTHING
    status = cluster.step(pod(0), pod(1))
    assert status.defaults is None
    assert status.restarts == 0
    assert status.output_uri == "s3://bucket/out"
    assert cluster.jobs == before


def test_without_any_output_a_job_fails_at_once_and_an_edit_takes_a_new_default():
    cluster = FakeCluster(output=None)
    assert cluster.jobs == []
    cluster.defaults = DEFAULTS
    status = cluster.step()
    assert status.phase == "Failed"
    assert "output.uri is required, as the chart's jobDefaults.outputPrefix is not set" in running(status).message
    cluster.edit(run={"backoffLimit": 2})
    cluster.step()
    cluster.step()
    assert spec_in_pod(cluster)["output"]["uri"] == "s3://models/all/ml/test-uid"


def test_a_job_that_the_earlier_operator_failed_during_the_upgrade_starts_by_itself():
    cluster = FakeCluster(output=None)
    del cluster.owner["status"]["defaults"]
    cluster.defaults = DEFAULTS
    cluster.step()
    cluster.step()
    assert spec_in_pod(cluster)["output"]["uri"] == "s3://models/all/ml/test-uid"
