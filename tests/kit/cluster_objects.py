"""Kubernetes objects as `tunelet doctor` reads them."""

import base64
import json
from importlib.metadata import version

from tunelet_cli.doctor.finding import Level

GPU = "nvidia.com/gpu"


def node(name="gpu-1", gpus=8, resource=GPU, driver="580.65.06", labels=None, ready="True", **spec):
    """Returns a Node, by default with GPU Feature Discovery's labels."""
    discovered = {"nvidia.com/gpu.product": "NVIDIA-H100", "nvidia.com/cuda.driver-version.full": driver}
    resources = {"cpu": "64", resource: str(gpus)}
    return {
        "metadata": {"name": name, "labels": discovered if labels is None else labels},
        "spec": spec,
        "status": {
            "capacity": dict(resources),
            "allocatable": dict(resources),
            "conditions": [{"type": "Ready", "status": ready}],
        },
    }


def deployment(name="tunelet-operator", namespaces=(), release=None, replicas=2, ready=2, **settings):
    """Returns the operator's Deployment."""
    config = {"trainerImage": "example.test/trainer:1", "namespaces": namespaces, "ownName": name, **settings}
    container = {"image": "example.test/operator:1", "env": [{"name": "TUNELET_CONFIG", "value": json.dumps(config)}]}
    labels = {"app.kubernetes.io/version": release or version("tunelet")}
    return {
        "metadata": {"namespace": "tunelet", "name": name, "labels": labels},
        "spec": {"replicas": replicas, "template": {"spec": {"containers": [container]}}},
        "status": {"readyReplicas": ready} if ready else {},
    }


def lease(renewed, holder="operator-a"):
    """Returns the Lease of the operator's leader election."""
    return {"spec": {"holderIdentity": holder, "renewTime": renewed.strftime("%Y-%m-%dT%H:%M:%S.%fZ")}}


def secret(**values):
    """Returns a Secret with these keys."""
    return {"data": {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}}


def problems(findings):
    """Returns the warnings and errors among the findings."""
    return [finding for finding in findings if finding.level is not Level.OK]
