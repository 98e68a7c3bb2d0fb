"""A FineTuneJob on the cluster, and the ways in which a test watches and edits it."""

import json
import math
import time
import uuid
from contextlib import closing

from devcluster.installation import BUCKET, NAMESPACE
from tests.kit import local
from tests.kit.manifests import manifest

JOBS_PATH = f"/apis/tunelet.dev/v1alpha1/namespaces/{NAMESPACE}/finetunejobs"
UNSCHEDULABLE = {"resources": {"requests": {"cpu": 4000}}}


def condition_of(status, condition_type):
    return next((found for found in status.get("conditions", ()) if found["type"] == condition_type), {})


def _with_small_requests(spec):
    """Returns the spec with requests that let many pods share a node of two cores. The test's own requests win."""
    small = {"requests": {"cpu": "10m", "memory": "64Mi"}}
    template = spec.get("podTemplate", {})
    pod = template.get("spec", {})
    containers = [{"name": "stage", "resources": small}, {"name": "sidecar", "resources": small}]
    containers += pod.get("containers", [])
    return spec | {
        "resources": small | spec.get("resources", {}),
        "podTemplate": template | {"spec": pod | {"containers": containers}},
    }


class Job:
    """Applies a job with an output of its own. Each section is laid over `inputs`, and None removes one."""

    def __init__(self, client, inputs, name=None, labels=None, default_requests=False, **sections):
        unique = uuid.uuid4().hex[:8]
        self.client = client
        self.name = name or f"job-{unique}"
        self.output = f"s3://{BUCKET}/out/{unique}"
        output = sections.pop("output", {})
        if output is not None:
            output = {"uri": self.output} | output
        applied = manifest(self.name, **(inputs | {"output": output} | sections))
        applied["metadata"]["labels"] = labels or {}
        if not default_requests:
            applied["spec"] = _with_small_requests(applied["spec"])
        self.applied = applied
        self.object = json.loads(client.apply(applied, "--output=json"))
        self.uid = self.object["metadata"]["uid"]
        self.selector = f"--selector=tunelet.dev/uid={self.uid}"

    def status(self):
        return self.client.get("ftj", self.name).get("status", {})

    def condition(self, condition_type):
        return condition_of(self.status(), condition_type)

    def _statuses(self, seconds):
        """Yields the current status and then each new one, for at most that long."""
        path = f"{JOBS_PATH}?fieldSelector=metadata.name={self.name}"
        listed = json.loads(self.client.kubectl("get", f"--raw={path}"))
        yield listed["items"][0].get("status", {})
        # A watch without a version waits for the API server's cache to catch up, which on an old etcd may never happen.
        version = listed["metadata"]["resourceVersion"]
        path += f"&watch=true&resourceVersion={version}&timeoutSeconds={math.ceil(seconds)}"
        with self.client.start("kubectl", "get", f"--raw={path}") as watch:
            try:
                for line in watch.stdout:
                    event = json.loads(line)
                    if event["type"] == "MODIFIED":
                        yield event["object"].get("status", {})
            finally:
                watch.kill()

    def await_status(self, predicate, what, seconds=300):
        """Returns the first status that satisfies the predicate. Unlike polling, a watch misses no brief state."""
        deadline = time.monotonic() + seconds
        status = None
        while seconds > 0:  # The API server may close a watch early.
            with closing(self._statuses(seconds)) as statuses:
                for status in statuses:
                    if predicate(status):
                        return status
            seconds = deadline - time.monotonic()
        raise AssertionError(f"timed out waiting for {what}; the last status was {status}")

    def await_reason(self, condition_type, reason, seconds=300):
        """Returns the condition, once it has that reason."""

        def has_reason(status):
            return condition_of(status, condition_type).get("reason") == reason

        status = self.await_status(has_reason, f"{condition_type} to have the reason {reason}", seconds)
        return condition_of(status, condition_type)

    def await_training(self, attempt=0):
        """Waits until that attempt has trained a step."""

        def has_trained(status):
            training = status.get("phase") == "Training" and status.get("restarts") == attempt
            return training and status.get("progress", {}).get("step", 0) > status.get("resumedFromStep", 0)

        self.await_status(has_trained, f"a step of attempt {attempt}")

    def await_checkpoint(self):
        self.await_status(lambda status: "checkpoint" in status, "a checkpoint")

    def finish(self, phase="Succeeded"):
        """Waits for the job to finish in that phase, and returns its status."""
        self.client.kubectl("wait", "--for=condition=Finished", f"ftj/{self.name}", "--timeout=10m")
        status = self.status()
        assert status["phase"] == phase, status
        return status

    def edit(self, **spec):
        self.client.kubectl("patch", "ftj", self.name, "--type=merge", f"--patch={json.dumps({'spec': spec})}")

    def children(self, resources="pods"):
        children = self.client.get(resources, self.selector)["items"]
        return sorted(children, key=lambda child: child["metadata"]["name"])

    def pod(self, index):
        """Returns the name of the newest attempt's pod with that index."""
        names = [pod["metadata"]["name"] for pod in self.children()]
        return [name for name in names if name.split("-")[-2] == str(index)][-1]

    def events(self):
        return self.client.get("events", f"--field-selector=involvedObject.uid={self.uid}")["items"]

    def tunelet(self, command, *arguments, **options):
        """Runs a `tunelet` command on this job."""
        return local.tunelet(command, self.name, *arguments, "-n", NAMESPACE, env=self.client.environment, **options)

    def delete(self):
        self.client.kubectl("delete", "ftj", self.name, "--ignore-not-found")
