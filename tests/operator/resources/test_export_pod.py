"""What the export pod takes from the training pods, and what it leaves."""

import json

import pytest

from tests.kit.manifests import manifest
from tunelet_api.reasons import JobError
from tunelet_api.spec import FineTuneJob
from tunelet_api.stored import ExportSize
from tunelet_operator.config import Config
from tunelet_operator.resources import children, names

SIZE = ExportSize(converted_bytes=2**32, memory_bytes=3 * 2**30, disk_bytes=5 * 2**30 + 1)
CONFIG = Config(trainer_image="trainer:1", own_namespace="ml", own_name="operator")
GPUS = {"limits": {"nvidia.com/gpu": 8, "rdma/ib": 1}}


def export_job(annotations=None, size=SIZE, **sections):
    owner = manifest(parallel={"nodes": 4}, resources=GPUS, **sections)
    owner["metadata"] |= {"namespace": "ml", "uid": "uid", "annotations": annotations or {}}
    return children.export_job(owner, FineTuneJob.model_validate(owner), 0, size, CONFIG)


def export_pod(pod_spec=None, **sections):
    return export_job(podTemplate={"spec": pod_spec or {}}, **sections)["spec"]["template"]["spec"]


def resources(pod_spec=None, **sections):
    return export_pod(pod_spec, **sections)["containers"][0]["resources"]


def test_a_small_result_needs_no_larger_node_than_its_training():
    job = export_job(size=SIZE.model_copy(update={"converted_bytes": 2**20}))
    assert job["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "0.5"


def test_it_is_one_pod_with_requests_that_fit_and_no_gpu():
    job = export_job()
    [container] = job["spec"]["template"]["spec"]["containers"]
    assert job["spec"]["completions"] == 1
    assert container["command"] == ["python", "-m", "tunelet_sidecar", "export"]
    assert container["resources"]["requests"] == {"cpu": "2", "memory": "3072Mi", "ephemeral-storage": "5121Mi"}
    assert container["resources"]["limits"] == {}
    assert '"containerName"' not in json.dumps(container)


def test_it_reaches_the_output_and_the_model_as_stage_and_the_sidecar_do():
    secrets = {"name": "secrets", "mountPath": "/secrets"}
    pod = export_pod(
        {
            "serviceAccountName": "writer",
            "volumes": [{"name": "secrets", "emptyDir": {}}, {"name": "driver", "hostPath": {"path": "/driver"}}],
            "initContainers": [
                {"name": "vault", "volumeMounts": [secrets]},
                {"name": "nccl-plugin", "volumeMounts": [{"name": "driver", "mountPath": "/driver"}]},
            ],
            "containers": [
                {"name": "sidecar", "env": [{"name": "HTTPS_PROXY", "value": "proxy"}], "volumeMounts": [secrets]},
                {"name": "gpu-metrics"},
            ],
        },
        model={"uri": "hf://a/b", "cache": "pvc://cache/hf", "tokenSecret": {"name": "hub", "key": "token"}},
        storage={"secretName": "keys"},
    )
    [container] = pod["containers"]
    mounts = {mount["mountPath"]: mount for mount in container["volumeMounts"]}
    assert pod["serviceAccountName"] == "writer"
    assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert {"HF_TOKEN", "HTTPS_PROXY"} <= {entry["name"] for entry in container["env"]}
    assert "/secrets" in mounts
    assert not mounts["/tunelet/pvc/cache"]["readOnly"]
    assert [init["name"] for init in pod["initContainers"]] == ["vault"]
    assert {volume["name"] for volume in pod["volumes"]} == {"work", "tmp", "job", "secrets", "claim-0"}


def test_it_is_not_tied_to_gpu_nodes():
    tolerations = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
    pod = export_pod(
        {
            "nodeSelector": {"cloud.google.com/gke-accelerator": "nvidia-h100-80gb", "kubernetes.io/arch": "amd64"},
            "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": []}},
            "runtimeClassName": "nvidia",
            "resourceClaims": [{"name": "gpus"}],
            "tolerations": tolerations,
        }
    )
    assert pod["nodeSelector"] == {"kubernetes.io/arch": "amd64"}
    assert "required" not in json.dumps(pod["affinity"])
    assert "runtimeClassName" not in pod
    assert "resourceClaims" not in pod
    assert pod["tolerations"] == tolerations


def test_it_stays_on_the_selected_nodes_if_it_reads_from_their_disk():
    pod = export_pod(
        {
            "nodeSelector": {"pool": "gpu"},
            "volumes": [{"name": "models", "hostPath": {"path": "/models"}}],
            "containers": [{"name": "stage", "volumeMounts": [{"name": "models", "mountPath": "/models"}]}],
        }
    )
    assert pod["nodeSelector"] == {"pool": "gpu"}


def test_it_waits_for_no_gang():
    job = export_job({"scheduling.volcano.sh/group-min-member": "4", "team": "search"})
    for metadata in (job["metadata"], job["spec"]["template"]["metadata"]):
        assert "scheduling.volcano.sh/group-min-member" not in metadata["annotations"]
        assert metadata["annotations"]["team"] == "search"


@pytest.mark.parametrize(
    ("work", "memory"),
    [({"ephemeral": {"volumeClaimTemplate": {}}}, "3072Mi"), ({"emptyDir": {"medium": "Memory"}}, "8193Mi")],
)
def test_it_requests_no_disk_of_the_node_for_a_work_directory_that_is_elsewhere(work, memory):
    assert resources({"volumes": [{"name": "work", **work}]})["requests"] == {"cpu": "2", "memory": memory}


def test_it_has_limits_where_the_sidecar_has_as_a_quota_may_demand():
    limited = {"containers": [{"name": "sidecar", "resources": {"limits": {"memory": "1Gi"}}}]}
    assert resources(limited)["limits"] == {"memory": "6144Mi"}


def test_its_own_template_has_the_last_word_but_not_over_the_operators_labels():
    container = {"name": "export", "resources": {"requests": {"cpu": "8"}, "limits": {"memory": "1Gi"}}}
    template = {
        "metadata": {"labels": {names.EXPORT_LABEL: None}},
        "spec": {"nodeSelector": {"pool": "cpu"}, "containers": [container]},
    }
    pod = export_job(exportPod={"template": template})["spec"]["template"]
    assert names.is_export(pod)
    assert pod["spec"]["nodeSelector"] == {"pool": "cpu"}
    assert pod["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "8", "ephemeral-storage": "5121Mi"}
    assert "exportPod" not in pod["metadata"]["annotations"][names.JOB_ANNOTATION]


@pytest.mark.parametrize("pod_spec", [{"serviceAccountName": "operator"}, {"containers": [{}]}, {"volumes": 3}])
def test_a_bad_template_is_refused_before_training(pod_spec):
    owner = manifest(exportPod={"template": {"spec": pod_spec}})
    owner["metadata"] |= {"namespace": "ml", "uid": "uid"}
    with pytest.raises(JobError, match=r"exportPod\.template|service account"):
        children.batch_job(owner, FineTuneJob.model_validate(owner), 0, CONFIG)


def test_it_does_not_inherit_the_size_limit_of_a_training_pods_work_directory():
    pod = export_pod({"volumes": [{"name": "work", "emptyDir": {"sizeLimit": "1Gi"}}]})
    assert {"name": "work", "emptyDir": {}} in pod["volumes"]


@pytest.mark.parametrize(
    "template", [{"nodeSelector": {"pool": "cpu"}}, {"spec": {"containers": [{"name": "sidecar", "env": []}]}}]
)
def test_a_template_that_kubernetes_would_ignore_or_reject_later_is_refused(template):
    with pytest.raises(JobError, match=r"exportPod\.template (may have only|adds a container)"):
        export_job(exportPod={"template": template})
