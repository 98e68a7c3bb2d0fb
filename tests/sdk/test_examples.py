"""What can be checked of the examples without a cluster. tests/cluster/test_python.py runs them."""

from hera.workflows.models import Workflow
from ruamel.yaml import YAML

from tests.kit import argo
from tunelet import FineTuneJob
from tunelet_cli.manifest import cluster_violations


def test_the_workflow_has_only_fields_of_argos_schema():
    workflow = argo.workflow()
    assert Workflow.model_validate(workflow).model_dump(mode="json", by_alias=True, exclude_unset=True) == workflow


def test_the_workflows_job_is_valid_on_a_cluster():
    (step,) = argo.workflow()["spec"]["templates"][0]["steps"][0]
    text = step["arguments"]["artifacts"][0]["raw"]["data"].replace("{{workflow.name}}", "intents-x7k2p")
    assert cluster_violations(FineTuneJob.from_dict(YAML(typ="safe").load(text)).spec) == []
