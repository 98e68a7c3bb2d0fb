"""Runs the step of examples/argo as a plain pod, doing what Argo's controller and executor would do for it."""

import json
import uuid

from ruamel.yaml import YAML

from tests.kit.parts import CHECKOUT, until

EXAMPLE = CHECKOUT / "examples/argo"


class StepFailedError(Exception):
    """The step's pod has failed. The text is its log."""


def workflow():
    return YAML(typ="safe").load(EXAMPLE / "workflow.yaml")


def _pod(name, spec, step, image):
    (artifact,) = step["inputs"]["artifacts"]
    script = step["script"]
    paths = " ".join(output["valueFrom"]["path"] for output in step["outputs"]["parameters"])
    container = {
        "name": "main",
        "image": image,
        "command": ["sh", "-ec", f'"$@"; for path in {paths}; do cat $path; echo; done >/dev/termination-log', "-"],
        "args": [*script["command"], "/argo/script"],
        "securityContext": script["securityContext"],
        "volumeMounts": [
            {"name": "inputs", "mountPath": "/argo/script", "subPath": "script"},
            {"name": "inputs", "mountPath": artifact["path"], "subPath": "job"},
        ],
    }
    pod = {
        "containers": [container],
        "restartPolicy": "Never",
        "serviceAccountName": spec["serviceAccountName"],
        "securityContext": spec["securityContext"],
        "volumes": [{"name": "inputs", "configMap": {"name": name}}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": pod}


def run_step(client, job):
    """Runs the step on that job, in the operator's image and with the example's RBAC. Returns its outputs."""
    name = f"step-{uuid.uuid4().hex[:8]}"
    spec = workflow()["spec"]
    (step,) = (template for template in spec["templates"] if template["name"] == "fine-tune")
    image = client.get("deployment", "tunelet-test-operator")["spec"]["template"]["spec"]["containers"][0]["image"]
    files = {"script": step["script"]["source"], "job": json.dumps(job.manifest)}
    client.kubectl("apply", "--server-side", f"--filename={EXAMPLE / 'rbac.yaml'}")
    client.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": files})
    client.apply(_pod(name, spec, step, image))

    def termination():
        containers = client.get("pod", name)["status"].get("containerStatuses")
        return containers and containers[0]["state"].get("terminated")

    try:
        terminated = until(termination, "the step to end", pause=1)
        if terminated["exitCode"]:
            raise StepFailedError(client.kubectl("logs", name))
    finally:
        client.kubectl("delete", "pod,configmap", name, "--wait=false")
    names = [output["name"] for output in step["outputs"]["parameters"]]
    return dict(zip(names, terminated["message"].splitlines(), strict=True))
