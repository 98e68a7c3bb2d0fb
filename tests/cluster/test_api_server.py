"""The CRD's schema and rules, and the operator's RBAC, as the API server enforces them."""

import json
import re

import pytest

from devcluster import DevclusterError
from tests.cluster.refusals import refusals
from tests.kit.manifests import BROKEN_RULES, manifest, mixed
from tests.kit.parts import CHECKOUT
from tunelet_api.spec import CLUSTER_RULES, FineTuneJob
from tunelet_cli.manifest import load_job

pytestmark = pytest.mark.cluster

CLUSTER_ONLY = [
    ({"output": {"uri": "/out"}}, "on a cluster output.uri must be s3://"),
    ({"data": {"train": ["train.csv"]}}, "on a cluster model.uri and data.train must begin with"),
    ({"data": {"validation": ["test.csv"]}}, "on a cluster data.validation must begin with"),
    ({"data": {"test": ["test.csv"]}}, "on a cluster data.test must begin with"),
    ({"data": mixed({"uri": "train.csv"})}, "on a cluster each uri of data.sources must begin with"),
    ({"graphPrefix": {"embeddings": "table.npy"}}, "on a cluster graphPrefix.embeddings must"),
]
OUT_OF_SCHEMA = [
    ({"training": {"learningRat": 0.1}}, "unknown field"),
    ({"training": {"learningRate": 0}}, "should be greater than 0"),
]
RULES = BROKEN_RULES + CLUSTER_ONLY


@pytest.fixture(scope="module")
def rule_refusals(client):
    return refusals(client, [sections for sections, _ in RULES])


@pytest.mark.parametrize(("index", "message"), list(enumerate(message for _, message in RULES)))
def test_apply_refuses_a_broken_rule_with_the_message_of_validate(rule_refusals, index, message):
    assert message in rule_refusals[index]


@pytest.mark.parametrize(("sections", "message"), OUT_OF_SCHEMA)
def test_apply_refuses_what_the_schema_does_not_allow(client, sections, message):
    with pytest.raises(DevclusterError, match=re.escape(message)):
        client.apply(manifest(**sections), "--dry-run=server")


def test_the_api_server_fills_in_the_same_defaults_as_the_models(client):
    stored = json.loads(client.apply(manifest(), "--dry-run=server", "--output=json"))
    assert stored["spec"] == FineTuneJob.model_validate(manifest()).spec.plain()


@pytest.mark.parametrize("example", sorted((CHECKOUT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_apply_accepts_every_example_that_is_for_a_cluster(client, example):
    job = load_job(example)
    if all(rule.holds(job.spec) for rule in CLUSTER_RULES):
        stored = json.loads(client.apply(job.plain(), "--dry-run=server", "--output=json"))
        assert FineTuneJob.model_validate(stored).spec == job.spec
    else:
        assert example.name == "local.yaml"


def test_only_fields_that_do_not_change_the_result_can_be_edited_once_a_job_has_trained(client, undisturbed):
    def edit(**spec):
        patch = f"--patch={json.dumps({'spec': spec})}"
        client.kubectl("patch", "ftj", undisturbed.job.name, "--type=merge", patch, "--dry-run=server")

    edit(training={"microBatchTokens": 64}, data={"packing": False}, checkpoint={"keep": 1})
    for section, field, value in [("lora", "rank", 2), ("output", "uri", "s3://elsewhere/out")]:
        with pytest.raises(DevclusterError, match=f"{section}.{field} is immutable"):
            edit(**{section: {field: value}})


def test_kubectl_explain_describes_a_field(client):
    assert "Examples per optimizer step" in client.kubectl("explain", "ftj.spec.training.globalBatchSize")


@pytest.mark.parametrize(
    "action", ["get secrets", "create pods", "update finetunejobs", "delete services", "patch jobs"]
)
def test_the_operator_has_no_permission_that_it_does_not_use(client, action):
    account = "--as=system:serviceaccount:tunelet-test:tunelet-test-operator"
    with client.start("kubectl", "auth", "can-i", *action.split(), account) as can_i:
        assert can_i.communicate()[0].strip() == "no"
