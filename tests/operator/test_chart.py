"""The Helm chart, rendered, and the operator's configuration that it yields."""

import json
import subprocess

import pytest
from ruamel.yaml import YAML

from tests.kit.manifests import manifest
from tests.kit.parts import CHECKOUT
from tunelet_api.spec import FineTuneJob
from tunelet_operator.config import Config
from tunelet_operator.resources import children, names

IMAGES = "operator.image=o,trainer.image=t"


@pytest.fixture
def template(program):
    def template(values):
        command = [program("helm"), "template", "ours", CHECKOUT / "charts/tunelet", "--namespace=system"]
        options = ["--kube-version=1.34.0", "--set=crd.install=false", "--set", values]
        return subprocess.run([*command, *options], capture_output=True, text=True)

    return template


@pytest.fixture
def render(template):
    def render(values=""):
        done = template(f"{IMAGES},{values}".rstrip(","))
        assert not done.returncode, done.stderr
        objects = list(YAML(typ="safe").load_all(done.stdout))
        (deployment,) = (obj for obj in objects if obj["kind"] == "Deployment")
        config = deployment["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"]
        return objects, Config.model_validate(json.loads(config))

    return render


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("operator.image=o", "trainer.image is required"),
        (f"{IMAGES},trainer.imge=t", "imge"),
        (f"{IMAGES},jobDefaults.outputPrefix=models/tunelet", "outputPrefix"),
        (f"{IMAGES},jobDefaults.storage.secret=s3", "secret"),
    ],
)
def test_the_chart_refuses_missing_and_unknown_values(template, values, message):
    done = template(values)
    assert done.returncode
    assert message in done.stderr


def test_with_a_list_of_namespaces_the_operator_has_no_permissions_elsewhere(render):
    objects, config = render("namespaces={a,b}")
    bindings = [(o["kind"], o["metadata"]["namespace"]) for o in objects if o["kind"].endswith("Binding")]
    assert sorted(bindings) == [("RoleBinding", name) for name in ("a", "b", "system")]
    assert config.namespaces == ["a", "b"]


def test_values_that_an_earlier_release_lacked_may_be_absent(render):
    absent = ("namespaces", "networkPolicy", "serviceMonitor", "operator.replicas", "operator.logFormat", "jobDefaults")
    config = render(",".join(f"{name}=null" for name in absent))[1]
    assert config.namespaces == []
    assert config.status_readers is None


def test_the_job_defaults_that_are_set_reach_the_operator(render):
    assert render()[1].job_defaults.plain() == {}
    values = ("outputPrefix=s3://a/b", "storage.pathStyle=false", "tolerations[0].key=gpu", "queue=q", "modelCache=/c")
    config = render(",".join(f"jobDefaults.{value}" for value in values))[1]
    assert config.job_defaults.plain() == {
        "outputPrefix": "s3://a/b",
        "storage": {"pathStyle": False},
        "tolerations": [{"key": "gpu"}],
        "queue": "q",
        "modelCache": "/c",
    }


def children_of(config):
    owner = manifest() | {"metadata": {"name": "test", "namespace": "ml", "uid": "uid"}}
    return {child["kind"]: child for child in children.shared_children(owner, config)}


def test_only_the_status_port_is_open_beyond_a_jobs_pods(render):
    objects, config = render()
    policy = children_of(config)["NetworkPolicy"]["spec"]
    job_pods = {"matchLabels": {names.UID_LABEL: "uid"}}
    inside, outside = policy["ingress"]
    assert policy["podSelector"] == job_pods
    assert inside == {"from": [{"podSelector": job_pods}]}
    assert outside["ports"] == [{"port": 8470}]
    (deployment,) = (obj for obj in objects if obj["kind"] == "Deployment")
    assert outside["from"][0]["podSelector"] == deployment["spec"]["selector"]
    assert children_of(render("networkPolicy.enabled=false")[1]).keys() == {"Service"}


def test_egress_rules_also_let_a_jobs_pods_reach_each_other(render):
    assert children_of(render()[1])["NetworkPolicy"]["spec"]["policyTypes"] == ["Ingress"]
    policy = children_of(render("networkPolicy.egress[0].ports[0].port=443")[1])["NetworkPolicy"]["spec"]
    assert policy["policyTypes"] == ["Ingress", "Egress"]
    assert policy["egress"] == [{"to": [{"podSelector": policy["podSelector"]}]}, {"ports": [{"port": 443}]}]


@pytest.mark.parametrize(("value", "group"), [("true", 65532), ("null", 65532), ("false", None)])
def test_a_chart_value_leaves_fs_group_to_openshift(render, value, group):
    owner = manifest(output={"uri": "pvc://out/run"}) | {"metadata": {"name": "test", "namespace": "ml", "uid": "uid"}}
    job = children.batch_job(owner, FineTuneJob.model_validate(owner), 0, render(f"trainer.setFsGroup={value}")[1])
    assert job["spec"]["template"]["spec"]["securityContext"].get("fsGroup") == group


def test_each_service_monitor_finds_a_service_with_its_port(render):
    objects, config = render("serviceMonitor.enabled=true,serviceMonitor.labels.release=prometheus")
    services = [children_of(config)["Service"], *(obj for obj in objects if obj["kind"] == "Service")]
    monitors = [obj for obj in objects if obj["kind"] == "ServiceMonitor"]
    assert [monitor["metadata"]["labels"]["release"] for monitor in monitors] == ["prometheus"] * 2
    for monitor in monitors:
        wanted = monitor["spec"]["selector"]["matchLabels"].items()
        (service,) = (service for service in services if wanted <= service["metadata"]["labels"].items())
        assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
