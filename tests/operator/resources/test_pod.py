"""The pod's containers, mounts and resources."""

import json
import re

import pytest

from tests.kit.manifests import mixed, spec_of
from tests.kit.parts import CHECKOUT
from tests.operator.resources.built_pod import environment, pod_of
from tunelet_api.placement import Placement, variable
from tunelet_api.reasons import JobError
from tunelet_api.spec import FineTuneJob
from tunelet_api.spec.values import exact_amount
from tunelet_cli.manifest import load_job
from tunelet_operator.resources import names

EXAMPLES = sorted((CHECKOUT / "examples").glob("*.yaml"))
HOST_COMPUTES = [{"expertsOnCpu": True}, {"strategy": "deepspeed", "deepspeed": {"offloadOptimizer": True}}]
GPU_RESOURCES = ["nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/mig-3g.40gb", "amd.com/gpu"]


def template_with_limits(container, limits):
    return {"spec": {"containers": [{"name": container, "resources": {"limits": limits}}]}}


def test_every_container_receives_its_whole_placement():
    required = {variable(name) for name, field in Placement.model_fields.items() if field.is_required()}
    assert all(environment(container).keys() >= required for container in pod_of()[1].values())


def test_the_trainer_gets_no_credentials():
    pod, containers = pod_of(storage={"secretName": "keys"}, model={"tokenSecret": {"name": "hub", "key": "token"}})
    secrets = {name: re.findall('"(keys|hub)"', json.dumps(container)) for name, container in containers.items()}
    assert secrets == {"stage": ["hub", "keys"], "sidecar": ["hub", "keys"], "trainer": []}
    assert pod["spec"]["automountServiceAccountToken"] is False


def test_each_container_mounts_only_the_claims_that_it_needs():
    sections = {"model": {"cache": "pvc://cache"}, "data": {"train": ["pvc://data/a.csv", "pvc://out/b.csv"]}}
    pod, containers = pod_of(output={"uri": "pvc://out/run"}, **sections)
    claims = {v["name"]: v["persistentVolumeClaim"] for v in pod["spec"]["volumes"] if "persistentVolumeClaim" in v}
    assert {c["claimName"]: c["readOnly"] for c in claims.values()} == {"cache": False, "data": True, "out": False}
    writable = {
        name: {claims[m["name"]]["claimName"]: not m["readOnly"] for m in c["volumeMounts"] if m["name"] in claims}
        for name, c in containers.items()
    }
    assert writable == {
        "stage": {"cache": True, "data": False, "out": True},
        "sidecar": {"cache": False, "out": True},
        "trainer": {"cache": False},
    }
    assert "fsGroup" in pod["spec"]["securityContext"]
    assert "fsGroup" not in pod_of(data=sections["data"])[0]["spec"]["securityContext"]


def test_the_claims_of_sources_are_mounted_like_those_of_train():
    uris = ["pvc://chats/a.jsonl", "s3://bucket/b.csv", "pvc://tickets/c.csv"]
    pod, containers = pod_of(data=mixed(*({"uri": uri} for uri in uris)))
    expected_pod, expected_containers = pod_of(data={"train": uris})
    claims = [volume["persistentVolumeClaim"] for volume in pod["spec"]["volumes"] if "persistentVolumeClaim" in volume]
    assert [claim["claimName"] for claim in claims] == ["chats", "tickets"]
    assert pod["spec"]["volumes"] == expected_pod["spec"]["volumes"]
    assert containers == expected_containers


@pytest.mark.parametrize("uri", ["pvc://", "pvc://Data/a", "pvc://$(HOME)/a", "pvc://data/../../work"])
def test_a_claims_uri_cannot_lead_elsewhere(uri):
    with pytest.raises(ValueError, match="a claim's name and a path without"):
        spec_of(output={"uri": uri})


def test_a_users_text_appears_nowhere_that_kubernetes_expands():
    pod, _ = pod_of(data={"systemPrompt": "$(AWS_SECRET_ACCESS_KEY)"}, output={"uri": "s3://b/$(HOME)"})
    assert "$(" not in json.dumps(pod["spec"])
    job = FineTuneJob.model_validate_json(pod["metadata"]["annotations"][names.JOB_ANNOTATION])
    assert job.spec.data.system_prompt == "$(AWS_SECRET_ACCESS_KEY)"


@pytest.mark.parametrize(
    ("resources", "requests", "threads"),
    [
        ({}, {"cpu": "500m", "memory": "2Gi"}, "requests.cpu"),
        ({"limits": {"cpu": 0.25, "memory": "1Gi"}}, {}, "limits.cpu"),
        ({"requests": {"cpu": 8}, "limits": {"nvidia.com/gpu": 2}}, {"cpu": 8, "memory": "16Gi"}, "requests.cpu"),
        ({"limits": {"nvidia.com/gpu": 0}}, {"cpu": "500m", "memory": "2Gi"}, "requests.cpu"),
        ({"limits": {"nvidia.com/gpu": 1}}, {"cpu": "2", "memory": "8Gi"}, "requests.cpu"),
        ({"limits": {"nvidia.com/gpu": "8"}}, {"cpu": "16", "memory": "64Gi"}, "requests.cpu"),
        ({"limits": {"nvidia.com/gpu": 8, "cpu": 1}}, {"memory": "64Gi"}, "limits.cpu"),
        ({"limits": {"nvidia.com/gpu": 8, "memory": "4Gi"}}, {"cpu": "16"}, "requests.cpu"),
    ],
)
def test_requests_stay_within_limits_and_threads_follow_the_pod(resources, requests, threads):
    trainer = pod_of(resources=resources)[1]["trainer"]
    assert trainer["resources"]["requests"] == requests
    assert environment(trainer)["TUNELET_CPUS"]["valueFrom"] == {"resourceFieldRef": {"resource": threads}}


@pytest.mark.parametrize("parallel", HOST_COMPUTES)
def test_a_job_that_computes_on_the_host_requests_more_for_each_gpu(parallel):
    with_gpus = pod_of(parallel=parallel, resources={"limits": {"nvidia.com/gpu": 4}})[1]["trainer"]
    without = pod_of(parallel=parallel)[1]["trainer"]
    assert with_gpus["resources"]["requests"] == {"cpu": "12", "memory": "40Gi"}
    assert without["resources"]["requests"] == {"cpu": "500m", "memory": "2Gi"}


@pytest.mark.parametrize("parallel", [{}, *HOST_COMPUTES])
def test_a_one_gpu_pod_leaves_a_fifth_of_the_smallest_gpu_node_to_the_system(parallel):
    containers = pod_of(parallel=parallel, resources={"limits": {"nvidia.com/gpu": 1}})[1]
    for resource, capacity in {"cpu": 4, "memory": 16 * 2**30}.items():
        requests = {name: exact_amount(c["resources"]["requests"][resource]) for name, c in containers.items()}
        assert max(requests["stage"], requests["sidecar"] + requests["trainer"]) <= 0.8 * capacity


@pytest.mark.parametrize(
    ("pod_spec", "policy"),
    [
        ({}, None),
        ({"hostNetwork": True}, "ClusterFirstWithHostNet"),
        ({"hostNetwork": True, "dnsPolicy": "None"}, "None"),
    ],
)
def test_a_pod_on_the_hosts_network_still_resolves_its_peers(pod_spec, policy):
    assert pod_of(podTemplate={"spec": pod_spec})[0]["spec"].get("dnsPolicy") == policy


def test_stage_receives_the_trainers_memory_and_shares_its_gpus():
    stage = pod_of(resources={"limits": {"nvidia.com/gpu": 4, "memory": "9Gi"}})[1]["stage"]
    assert stage["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert environment(stage)["TUNELET_MEMORY"]["valueFrom"]["resourceFieldRef"]["containerName"] == "trainer"


@pytest.mark.parametrize("resource", GPU_RESOURCES)
@pytest.mark.parametrize("section", ["resources", "podTemplate"])
def test_gpus_of_any_type_are_shared_with_stage_and_counted_for_both(resource, section):
    limits = {resource: 2, "rdma/hca": 1}
    sections = {"resources": {"limits": limits}, "podTemplate": template_with_limits("trainer", limits)}
    containers = pod_of(**{section: sections[section]})[1]
    assert containers["stage"]["resources"] == {"limits": {resource: 2}, "requests": {"cpu": "500m", "memory": "1Gi"}}
    assert containers["trainer"]["resources"]["requests"] == {"cpu": "4", "memory": "16Gi"}
    assert environment(containers["stage"])["TUNELET_GPUS"]["value"] == "2"
    assert environment(containers["trainer"])["TUNELET_GPUS"]["value"] == "2"
    assert "TUNELET_GPUS" not in environment(containers["sidecar"])


@pytest.mark.parametrize(("container", "expected"), [("trainer", ["0", "0"]), ("stage", ["0", "2"])])
def test_a_container_whose_gpus_the_pod_template_takes_away_expects_none(container, expected):
    template = template_with_limits(container, {"nvidia.com/gpu": 0})
    containers = pod_of(resources={"limits": {"nvidia.com/gpu": 2}}, podTemplate=template)[1]
    assert [environment(containers[name])["TUNELET_GPUS"]["value"] for name in ("stage", "trainer")] == expected


def test_a_gpu_limit_that_is_not_a_number_is_the_users_error():
    with pytest.raises(JobError, match="podTemplate"):
        pod_of(podTemplate=template_with_limits("trainer", {"nvidia.com/gpu": "all"}))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_each_example_requests_at_least_four_cpus_for_each_gpu(example):
    resources = load_job(example).spec.resources
    trainer = pod_of(resources=resources.plain())[1]["trainer"]
    assert exact_amount(trainer["resources"]["requests"]["cpu"]) >= 4 * resources.gpus


def work_volume(**source):
    return {"spec": {"volumes": [{"name": "work", **source}]}}


def test_stage_is_told_the_bounds_on_the_work_directory():
    _, containers = pod_of(podTemplate=work_volume(emptyDir={"sizeLimit": "3Gi"}))
    variables = environment(containers["stage"])
    limit = variables[variable("disk_limit")]["valueFrom"]["resourceFieldRef"]
    assert limit == {"containerName": "trainer", "resource": "limits.ephemeral-storage"}
    assert variables[variable("work_size_limit")]["value"] == str(3 * 2**30)


@pytest.mark.parametrize("source", [{"emptyDir": {"medium": "Memory"}}, {"ephemeral": {"volumeClaimTemplate": {}}}])
def test_limits_on_ephemeral_storage_do_not_apply_to_another_kind_of_volume(source):
    _, containers = pod_of(podTemplate=work_volume(**source))
    assert variable("disk_request") not in environment(containers["stage"])
