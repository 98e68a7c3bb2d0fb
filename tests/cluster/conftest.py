import json
import os
import uuid
from types import SimpleNamespace

import pytest

import devcluster
from devcluster.installation import BUCKET, NAMESPACE, STORAGE
from devcluster.target import KUBECONFIG, tunelet_on_a_cluster
from tests.kit import local
from tests.kit.manifests import LONG, manifest
from tests.kit.parts import need, until


@pytest.fixture(scope="session")
def site():
    lacks = [] if os.environ.get(KUBECONFIG) else devcluster.missing()
    need(not lacks, f"{'; '.join(lacks)}. Or run these tests on kind, with {KUBECONFIG}: see docs/test-cluster.md")
    with tunelet_on_a_cluster() as site:
        yield site


@pytest.fixture(scope="session")
def inputs(site, tiny_model, tiny_data):
    return {
        "model": {"uri": site.put(tiny_model, "tiny/model")},
        "data": {"train": [site.put(tiny_data, "tiny/train.jsonl")]},
        "storage": STORAGE,
    }


class Job:
    def __init__(self, site, inputs, name=None, labels=None, **sections):
        unique = uuid.uuid4().hex[:8]
        self.client, self.name = site.client, name or f"job-{unique}"
        self.output = f"s3://{BUCKET}/out/{unique}"
        applied = manifest(self.name, **(inputs | {"output": {"uri": self.output}} | sections))
        applied["metadata"]["labels"] = labels or {}
        self.object = json.loads(self.client.apply(applied, "--output=json"))
        self.selector = f"--selector=tunelet.dev/uid={self.object['metadata']['uid']}"

    def status(self):
        return self.client.get("ftj", self.name).get("status", {})

    def condition(self, kind):
        return next((found for found in self.status().get("conditions", ()) if found["type"] == kind), {})

    def await_reason(self, kind, reason, seconds=300):
        def probe():
            return (found := self.condition(kind)).get("reason") == reason and found

        return until(probe, f"{kind} to have the reason {reason}", seconds, pause=0.7)

    def await_training(self, attempt=0):
        """Until that attempt has trained a step."""

        def probe():
            status = self.status()
            training = (status.get("phase"), status.get("restarts")) == ("Training", attempt)
            return training and status.get("progress", {}).get("step", 0) > status.get("resumedFromStep", 0)

        until(probe, f"a step of attempt {attempt}", pause=0.7)

    def finish(self, phase="Succeeded"):
        self.client.kubectl("wait", "--for=condition=Finished", f"ftj/{self.name}", "--timeout=10m")
        status = self.status()
        assert status["phase"] == phase, status
        return status

    def edit(self, **spec):
        self.client.kubectl("patch", "ftj", self.name, "--type=merge", f"--patch={json.dumps({'spec': spec})}")

    def children(self, kinds="pods"):
        return sorted(self.client.get(kinds, self.selector)["items"], key=lambda child: child["metadata"]["name"])

    def pod(self, node):
        """Of the newest attempt."""
        return [name for pod in self.children() if (name := pod["metadata"]["name"]).split("-")[-2] == str(node)][-1]

    def events(self):
        uid = self.selector.rpartition("=")[2]
        return self.client.get("events", f"--field-selector=involvedObject.uid={uid}")["items"]

    def tunelet(self, command, *arguments, how=local.tunelet, **options):
        return how(command, self.name, *arguments, "-n", NAMESPACE, env=self.client.environment, **options)

    def delete(self):
        self.client.kubectl("delete", "ftj", self.name, "--ignore-not-found")


@pytest.fixture
def start(site, inputs):
    """Applies a job on the tiny model. All are deleted when the test ends."""
    jobs = []

    def start(**sections):
        jobs.append(Job(site, inputs, **sections))
        return jobs[-1]

    yield start
    for job in jobs:
        job.delete()


@pytest.fixture(scope="session")
def undisturbed(site, inputs, tmp_path_factory):
    """A long job, with what could be seen of it while it ran."""
    # An awkward name, and a user id that the image does not know.
    stranger = {"spec": {"securityContext": {"runAsUser": 12345}}}
    job = Job(site, inputs, name="2-nodes.v1." + "long-" * 14 + "name", podTemplate=stranger, **LONG)
    with site.client.start("kubectl", "get", "ftj", job.name, "--watch") as watch:
        try:
            job.await_training()
            scraped = site.client.kubectl(
                "get", f"--raw=/api/v1/namespaces/{NAMESPACE}/pods/{job.pod(0)}:8470/proxy/metrics"
            )
            watched = job.tunelet("status", "--watch").stdout
        finally:
            watch.terminate()
        table = watch.communicate()[0]
    final = site.pull(f"{job.output}/final", tmp_path_factory.mktemp("undisturbed") / "final")
    yield SimpleNamespace(job=job, table=table, final=final, scraped=scraped, watched=watched)
    job.delete()
