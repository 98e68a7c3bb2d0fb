"""`tunelet doctor` as a user runs it. The API server here is a stand-in."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from tests.kit.api_server import ApiServer, Refusal
from tests.kit.cluster_objects import deployment, lease, node, secret
from tests.kit.local import tunelet
from tests.kit.manifests import manifest
from tests.kit.servers import Proxy
from tunelet_api import crd as definition
from tunelet_cli.doctor import command
from tunelet_cli.doctor.finding import Finding, Level


def test_a_warning_or_an_error_cannot_lack_its_fix():
    with pytest.raises(ValueError, match="has no fix"):
        Finding(Level.WARNING, "driver", "old")


def test_a_finding_is_one_line_that_cannot_control_the_terminal(capsys):
    assert command.show([Finding(Level.WARNING, "node", "a\nok \x1b[2J", "Do this.")]) == 0
    assert capsys.readouterr().out == "warning  node: a ok \\x1b[2J\n         fix: Do this.\n"


def test_findings_print_as_they_come_and_one_error_means_exit_code_1(capsys):
    def findings():
        yield Finding(Level.ERROR, "first", "bad", "Do this.")
        assert "first: bad" in capsys.readouterr().out
        yield Finding(Level.OK, "second", "good")

    assert command.show(findings()) == 1


FORBIDDEN = Refusal(403, 'it is forbidden: User "ada" cannot get it')


class Site(ApiServer):
    """A cluster on which all is well, and the commands that run against it."""

    def __init__(self, folder):
        super().__init__(folder)
        self.environment = dict(os.environ)
        self.answers = {
            "/version": {"gitVersion": "v1.34.3"},
            "customresourcedefinitions": definition.crd(),
            "deployments": {"items": [deployment()]},
            "leases": lease(datetime.now(UTC) + timedelta(hours=1)),
            "nodes": {"items": [node()]},
        }

    def prepare(self):
        return self.environment | {"KUBECONFIG": str(self.kubeconfig())}

    def doctor(self, *arguments, code=0):
        return tunelet("doctor", *arguments, code=code, env=self.prepare())

    def write_job(self, namespace=None, **sections):
        content = manifest(**sections)
        content["metadata"]["namespace"] = namespace
        (self.folder / "job.yaml").write_text(json.dumps(content))
        return self.folder / "job.yaml"


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as server:
        yield server


def test_as_a_kubectl_plugin_it_checks_the_cluster_without_torch_or_boto3(site):
    code = "import sys; sys.modules.update(torch=None, boto3=None); from tunelet_cli.main import main; main()"
    plugin = site.folder / "kubectl-tunelet"
    plugin.write_text(code)
    arguments = [sys.executable, plugin, "doctor", site.write_job()]
    done = subprocess.run(arguments, env=site.prepare(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "ok       operator: tunelet/tunelet-operator serves the namespace ml\n" in done.stdout
    assert "ok       trainer image: example.test/trainer:1\n" in done.stdout
    assert "warning  bucket: not checked, as boto3 is missing\n" in done.stdout


def test_without_a_cluster_no_request_is_sent(site):
    site.config = {"current-context": "", "contexts": None, "clusters": None}
    assert "error    Kubernetes: no cluster is configured" in site.doctor("--cluster", code=1).stdout
    assert "no cluster is configured" in tunelet("status", "job", code=1, env=site.prepare()).stderr
    assert site.requests == []


def test_a_context_whose_cluster_is_missing_is_no_cluster(site):
    site.config["clusters"] = None
    assert "no server for the context test" in site.doctor("--cluster", code=1).stdout


def test_a_cluster_that_does_not_answer_ends_the_checks(site):
    site.answers["/version"] = Refusal(504, "i/o timeout")
    finding, fix = site.doctor("--context", "test", code=1).stdout.splitlines()
    assert finding == "error    Kubernetes: i/o timeout"
    assert "fix: Check the kubeconfig" in fix


def test_what_rbac_forbids_is_a_warning_that_names_the_permission(site, minio):
    site.answers |= dict.fromkeys(("customresourcedefinitions", "deployments", "nodes", "secrets"), FORBIDDEN)
    printed = site.doctor("-n", "ml", site.write_job(storage={"secretName": "s3", "endpoint": minio})).stdout
    for permission in ("get customresourcedefinitions", "list deployments", "list nodes", "get secrets"):
        assert f"fix: Ask for the permission to {permission}" in printed
    assert f"fix: To agree, give --endpoint {minio}" in printed


def test_an_operator_is_found_without_the_permission_to_list_all_namespaces(site):
    site.answers |= {"v1/deployments": FORBIDDEN, "ml/deployments": FORBIDDEN}
    site.answers["tunelet/deployments"] = site.answers.pop("deployments")
    site.answers["tunelet-operator"] = FORBIDDEN
    printed = site.doctor("--cluster").stdout
    assert "ok       operator replicas: 2 of 2 ready" in printed
    assert "permission to get leases in the namespace tunelet" in printed


@pytest.mark.parametrize("keys_are_valid", [True, False])
def test_the_bucket_is_tried_with_the_jobs_keys_which_are_never_printed(keys_are_valid, site, minio, bucket):
    keys = {name: site.environment.pop(name) for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    if not keys_are_valid:
        keys["AWS_SECRET_ACCESS_KEY"] = "a-wrong-key"
    site.answers["secrets"] = secret(**keys)
    storage = {"secretName": "s3", "endpoint": minio}
    path = site.write_job("team", storage=storage, output={"uri": f"s3://{bucket}/out"})
    done = site.doctor("--cluster", path, code=0 if keys_are_valid else 1)
    expected = (
        "writable, with the keys of the Secret s3" if keys_are_valid else "the object store refused the credentials"
    )
    assert expected in done.stdout
    assert "/api/v1/namespaces/team/secrets/s3?" in [request.path for request in site.requests]
    for value in (*keys.values(), *site.answers["secrets"]["data"].values()):
        assert value not in done.stdout + done.stderr


def test_a_job_without_an_output_is_checked_with_the_operators_defaults(site, minio, bucket):
    path = site.write_job(output=None)
    assert "error    output: output.uri is required" in site.doctor("--cluster", path, code=1).stdout

    keys = {name: site.environment.pop(name) for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    defaults = {"outputPrefix": f"s3://{bucket}/all", "storage": {"secretName": "s3", "endpoint": minio}}
    site.answers |= {"secrets": secret(**keys), "deployments": {"items": [deployment(jobDefaults=defaults)]}}
    printed = site.doctor("--cluster", path).stdout
    assert f"s3://{bucket}/all/ml/test-ID is reachable and writable, with the keys of the Secret s3" in printed

    site.answers["deployments"] = FORBIDDEN
    assert "warning  output: not checked" in site.doctor("--cluster", path).stdout


def test_an_object_store_that_only_the_cluster_may_reach_is_a_warning(site, minio):
    site.answers["secrets"] = secret(AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b")
    with Proxy(minio) as line:
        line.is_cut = True
        path = site.write_job(storage={"secretName": "s3", "endpoint": line.endpoint})
        printed = site.doctor("--cluster", path).stdout
    assert "warning  bucket: Cannot list" in printed
    assert "forward its port" in printed


def test_the_namespace_is_read_from_a_job_manifest_on_a_pipe(site):
    piped = site.write_job("team", output={"uri": "pvc://models/out"}).read_text()
    printed = tunelet("doctor", "--cluster", "/dev/stdin", input=piped, env=site.prepare()).stdout
    assert "serves the namespace team" in printed


def test_an_endpoint_without_a_job_is_refused(site, minio):
    assert "give the JOB.yaml too" in site.doctor("--endpoint", minio, code=1).stderr


WITHOUT_MACHINE_CHECKS = """\
import sys, types
from tunelet_cli.doctor.finding import Finding, Level
from tunelet_cli.main import main
findings = [Finding(Level.ERROR, "driver", "old", "Upgrade it.")]
sys.modules["tunelet_cli.doctor.machine"] = types.SimpleNamespace(findings=lambda asked: findings)
main()
"""


def test_on_a_machine_it_checks_the_output_beside_the_manifest_and_asks_no_cluster(site):
    path = site.write_job(output={"uri": "out"})
    arguments = [sys.executable, "-c", WITHOUT_MACHINE_CHECKS, "doctor", path]
    done = subprocess.run(arguments, env=site.prepare(), capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout.startswith("error    driver: old\n")
    assert done.stdout.endswith(f"ok       output: {path.parent / 'out'} is writable\n")
    assert site.requests == []
