import os
import uuid

import pytest

import devcluster
from devcluster.installation import BUCKET, STORAGE
from devcluster.target import KUBECONFIG, tunelet_on_a_cluster
from tests.kit.manifests import manifest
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
    def __init__(self, site, inputs, name=None, **sections):
        unique = uuid.uuid4().hex[:8]
        self.client, self.name = site.client, name or f"job-{unique}"
        self.output = f"s3://{BUCKET}/out/{unique}"
        self.client.apply(manifest(self.name, **(inputs | {"output": {"uri": self.output}} | sections)))
        self.selector = f"--selector=tunelet.dev/uid={self.client.get('ftj', self.name)['metadata']['uid']}"

    def status(self):
        return self.client.get("ftj", self.name).get("status", {})

    def condition(self, kind):
        return next((found for found in self.status().get("conditions", ()) if found["type"] == kind), {})

    def await_reason(self, kind, reason):
        def probe():
            return (found := self.condition(kind)).get("reason") == reason and found

        return until(probe, f"{kind} to have the reason {reason}", pause=1)

    def await_training(self):
        until(lambda: self.status().get("progress", {}).get("step"), "the first step", pause=1)

    def finish(self, phase="Succeeded"):
        self.client.kubectl("wait", "--for=condition=Finished", f"ftj/{self.name}", "--timeout=10m")
        status = self.status()
        assert status["phase"] == phase, status
        return status

    def children(self, kinds="pods"):
        return sorted(self.client.get(kinds, self.selector)["items"], key=lambda child: child["metadata"]["name"])

    def events(self):
        uid = self.selector.rpartition("=")[2]
        return self.client.get("events", f"--field-selector=involvedObject.uid={uid}")["items"]

    def delete(self):
        self.client.kubectl("delete", "ftj", self.name, "--ignore-not-found")


@pytest.fixture(scope="module")
def start(site, inputs):
    """Applies a job on the tiny model. All are deleted when the module ends."""
    jobs = []

    def start(**sections):
        jobs.append(Job(site, inputs, **sections))
        return jobs[-1]

    yield start
    for job in jobs:
        job.delete()
