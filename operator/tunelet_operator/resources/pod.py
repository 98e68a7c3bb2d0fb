"""Builds the pod of one node: the init container stage, the native sidecar and the trainer.

A user's text reaches the pod only as a file, because Kubernetes would expand `$(VARIABLE)` in arguments and variables.
"""

import json

from tunelet_api import volumes
from tunelet_api.defaults import QUEUE_LABEL
from tunelet_api.placement import PROGRAMS, variable
from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import STATUS_PORT
from tunelet_api.spec import FineTuneJob, Spec
from tunelet_api.spec.site import count_gpus, gpu_limits
from tunelet_api.spec.values import amount
from tunelet_operator.config import Config
from tunelet_operator.resources import names, propagation
from tunelet_operator.resources.names import Object
from tunelet_operator.resources.pod_template import merge_template

_WORK_DIR = "/tunelet/work"
_JOB_DIR = "/tunelet/job"
_PUBLISH_SECRETS_DIR = "/tunelet/publish"
_RENDEZVOUS_PORT = 29500
_IMAGE_USER = 65532
_REQUESTS = {
    "stage": {"cpu": "500m", "memory": "1Gi"},
    "sidecar": {"cpu": "100m", "memory": "1Gi"},
    "trainer": {"cpu": "500m", "memory": "2Gi"},
}
# The trainer's CPUs and GiB for each GPU. With the sidecar, both fit a one-GPU node of 4 vCPUs and 16 GiB, of which
# the kubelet and the DaemonSets keep a part.
_PER_GPU = (2, 8)
_PER_GPU_WITH_HOST_COMPUTE = (3, 10)


def _field_variable(name: str, path: str) -> Object:
    return {"name": variable(name), "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _placement_variables(owner: Object, spec: Spec, attempt: int) -> list[Object]:
    """Returns the environment variables from which the pod's programs read their `Placement`."""
    values = {
        "job_file": f"{_JOB_DIR}/job.json",
        "work_dir": _WORK_DIR,
        "owner": owner["metadata"]["uid"],
        "attempt": attempt,
        "master_address": f"{names.job_name(owner, attempt)}-0.{names.service_name(owner)}",
        "master_port": _RENDEZVOUS_PORT,
        "stall_seconds": spec.run.stall_seconds,
        "export_pod": spec.export_pod_choice,
        "outcome_file": "/dev/termination-log",
    }
    return [
        *({"name": variable(name), "value": str(value)} for name, value in values.items()),
        _field_variable("gang", "metadata.labels['batch.kubernetes.io/controller-uid']"),
        _field_variable("node", f"metadata.annotations['{names.INDEX_ANNOTATION}']"),
        _field_variable("pod_ip", "status.podIP"),
    ]


def _container(name: str, config: Config, environment: list[Object]) -> Object:
    return {
        "name": name,
        "image": config.trainer_image,
        "imagePullPolicy": config.trainer_pull_policy,
        "command": ["python", *PROGRAMS[name]],
        "env": [
            *environment,
            # The user id may be any, with no entry in /etc/passwd.
            {"name": "HOME", "value": "/tmp"},
            {"name": "USER", "value": "tunelet"},
        ],
        "volumeMounts": [
            {"name": "work", "mountPath": _WORK_DIR},
            {"name": "job", "mountPath": _JOB_DIR, "readOnly": True},
            {"name": "tmp", "mountPath": "/tmp", "subPath": name},
        ],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }


def _containers(spec: Spec, config: Config, placement: list[Object]) -> Object:
    stage = _container("stage", config, placement)
    stage["env"].append({"name": "HF_HUB_CACHE", "value": f"{_WORK_DIR}/huggingface"})
    stage["env"].append({"name": "HF_HUB_DISABLE_PROGRESS_BARS", "value": "1"})

    sidecar = _container("sidecar", config, placement)
    sidecar["env"].append({"name": "OMP_NUM_THREADS", "value": "1"})
    sidecar |= {"restartPolicy": "Always", "ports": [{"name": "status", "containerPort": STATUS_PORT}]}
    token = spec.model.token_secret
    if token:
        for container in (stage, sidecar):
            container["env"].append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token.plain()}})
    if spec.storage.secret_name:
        for container in (stage, sidecar):
            container["envFrom"] = [{"secretRef": {"name": spec.storage.secret_name}}]

    trainer = _container("trainer", config, placement)
    trainer["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    trainer["resources"] = spec.resources.plain()
    return {"initContainers": [stage, sidecar], "containers": [trainer]}


def _mount_claims(pod: Object, spec: Spec, config: Config) -> None:
    """Adds a volume for each PVC, and mounts it in the containers that need it, read-only where possible."""
    uses = set(volumes.uses(spec))
    for number, claim in enumerate(sorted({use.claim for use in uses})):
        name = f"claim-{number}"
        claim_uses = [use for use in uses if use.claim == claim]
        source = {"claimName": claim, "readOnly": not any(use.writes for use in claim_uses)}
        pod["volumes"].append({"name": name, "persistentVolumeClaim": source})
        for container in (*pod["initContainers"], *pod["containers"]):
            writes = [use.writes for use in claim_uses if use.container == container["name"]]
            if writes:
                mount = {"name": name, "mountPath": str(volumes.MOUNTS / claim), "readOnly": not any(writes)}
                container["volumeMounts"].append(mount)
    if config.set_fs_group and any(use.writes for use in uses):  # A new volume belongs to root.
        pod["securityContext"] |= {"fsGroup": _IMAGE_USER, "fsGroupChangePolicy": "OnRootMismatch"}


def _mount_publish_secrets(pod: Object, spec: Spec) -> None:
    """Mounts the Secrets of `output.publish` in stage, which checks them. The export pod takes them from there."""
    secrets = sorted({publish.secret_name for publish in spec.output.publish or () if publish.secret_name})
    stage = pod["initContainers"][0]
    if secrets:
        stage["env"].append({"name": variable("publish_secrets"), "value": _PUBLISH_SECRETS_DIR})
    for number, secret in enumerate(secrets):
        name = f"publish-{number}"
        pod["volumes"].append({"name": name, "secret": {"secretName": secret}})
        stage["volumeMounts"].append({"name": name, "mountPath": f"{_PUBLISH_SECRETS_DIR}/{secret}", "readOnly": True})


def _default_requests(container: str, gpus: int, spec: Spec) -> dict[str, str]:
    """Returns what a container requests unless the user says otherwise. The trainer's grow with its GPUs."""
    if container != "trainer" or not gpus:
        return _REQUESTS[container]
    deepspeed = spec.parallel.deepspeed
    host_computes = spec.parallel.experts_on_cpu or (deepspeed is not None and deepspeed.offload_optimizer)
    cpus, gibibytes = _PER_GPU_WITH_HOST_COMPUTE if host_computes else _PER_GPU
    return {"cpu": str(cpus * gpus), "memory": f"{gibibytes * gpus}Gi"}


def _add_default_requests(container: Object, spec: Spec) -> None:
    """Adds the default requests. It runs after the merge, so that none exceeds the user's limit."""
    resources = container.setdefault("resources", {})
    limits = resources.get("limits", {})
    defaults = _default_requests(container["name"], count_gpus(limits), spec)
    unlimited = {name: amount for name, amount in defaults.items() if name not in limits}
    resources["requests"] = unlimited | resources.get("requests", {})
    # Without a limit, `limits.cpu` would resolve to the node's cores.
    cpus = "limits.cpu" if "cpu" in limits else "requests.cpu"
    container["env"].append({"name": variable("cpus"), "valueFrom": {"resourceFieldRef": {"resource": cpus}}})


def _share_trainer_limits(stage: Object, trainer: Object) -> None:
    """Passes the trainer's GPUs and memory limit to stage, which checks them before the download.

    An init container shares the pod's GPUs, so these cost no quota.
    """
    memory = {"resourceFieldRef": {"containerName": "trainer", "resource": "limits.memory"}}
    stage["env"].append({"name": variable("memory"), "valueFrom": memory})
    gpus = gpu_limits(trainer["resources"].get("limits", {}))
    if gpus:
        stage["resources"]["limits"] = gpus | stage["resources"].get("limits", {})


def names_disk(container: Object) -> bool:
    """Returns whether a container has a request or a limit for ephemeral storage."""
    return any("ephemeral-storage" in container.get("resources", {}).get(side, {}) for side in ("requests", "limits"))


def _request_planned_disk(trainer: Object, owner: Object) -> None:
    """Requests the planned disk for a job that has run out of it, unless the job names an amount itself.

    Not with Kueue, which admits no pod that requests a resource which its queue lacks.
    """
    size = (owner.get("status") or {}).get("requestedDiskBytes")
    resources = trainer["resources"]
    if size and not names_disk(trainer) and QUEUE_LABEL not in owner["metadata"].get("labels", {}):
        resources["requests"] = resources.get("requests", {}) | {"ephemeral-storage": str(size)}


def _share_disk_limits(stage: Object, volume: Object) -> None:
    """Passes the pod's ephemeral storage to stage. The downward API also shows the cluster's defaults."""
    sources = {
        "disk_request": ("trainer", "requests"),
        "disk_limit": ("trainer", "limits"),
        "sidecar_disk": ("sidecar", "requests"),
        "stage_disk": ("stage", "requests"),
    }
    for field, (container, side) in sources.items():
        source = {"resourceFieldRef": {"containerName": container, "resource": f"{side}.ephemeral-storage"}}
        stage["env"].append({"name": variable(field), "valueFrom": source})
    if volume.get("sizeLimit"):
        stage["env"].append({"name": variable("work_size_limit"), "value": str(amount(volume["sizeLimit"]))})


def _add_gpu_count(container: Object) -> None:
    """Passes a container its number of GPUs, which the downward API does not offer."""
    gpus = count_gpus(container["resources"].get("limits", {}))
    container["env"].append({"name": variable("gpus"), "value": str(gpus)})


def reject_operator_account(pod: Object, namespace: str, config: Config) -> None:
    """Raises JobError if a pod would run with the operator's permissions."""
    accounts = (pod.get("serviceAccountName"), pod.get("serviceAccount"))
    if namespace == config.own_namespace and config.own_name in accounts:
        raise JobError(Reason.INVALID_SPEC, "podTemplate may not name the operator's own service account")


def _base_template(owner: Object, job: FineTuneJob, attempt: int, config: Config) -> Object:
    """Builds the pod template as it is before the user's `podTemplate` is merged in."""
    job_file = {"path": "job.json", "fieldRef": {"fieldPath": f"metadata.annotations['{names.JOB_ANNOTATION}']"}}
    base: Object = {
        "metadata": {
            "labels": propagation.pod_labels(owner),
            "annotations": {
                **propagation.annotations(owner),
                "kubectl.kubernetes.io/default-container": "trainer",
                "eks.amazonaws.com/skip-containers": "trainer",
                "azure.workload.identity/skip-containers": "trainer",
            },
        },
        "spec": {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "imagePullSecrets": config.trainer_pull_secrets,
            "terminationGracePeriodSeconds": job.spec.run.grace_period_seconds,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "volumes": [
                {"name": "work", "emptyDir": {}},
                {"name": "tmp", "emptyDir": {}},
                {"name": "shm", "emptyDir": {"medium": "Memory"}},
                {"name": "job", "downwardAPI": {"items": [job_file]}},
            ],
            **_containers(job.spec, config, _placement_variables(owner, job.spec, attempt)),
        },
    }
    _mount_claims(base["spec"], job.spec, config)
    _mount_publish_secrets(base["spec"], job.spec)
    return base


def pod_template(owner: Object, job: FineTuneJob, attempt: int, config: Config) -> Object:
    """Builds an attempt's pod template. Raises JobError if the user's `podTemplate` is malformed."""
    base = _base_template(owner, job, attempt, config)
    try:
        pod = merge_template(base, job.spec.pod_template)
        containers = {c["name"]: c for c in (*pod["spec"]["initContainers"], *pod["spec"]["containers"])}
        for name in _REQUESTS:
            _add_default_requests(containers[name], job.spec)
        _share_trainer_limits(containers["stage"], containers["trainer"])
        work = next(volume for volume in pod["spec"]["volumes"] if volume["name"] == "work").get("emptyDir")
        if work is not None and not work.get("medium"):
            _request_planned_disk(containers["trainer"], owner)
            _share_disk_limits(containers["stage"], work)
        _add_gpu_count(containers["stage"])
        _add_gpu_count(containers["trainer"])
        reject_operator_account(pod["spec"], owner["metadata"]["namespace"], config)
        if pod["spec"].get("hostNetwork"):  # It would get the node's resolver, which does not know pod 0's name.
            pod["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
        # The operator relies on these, so podTemplate cannot override them.
        pod["metadata"]["labels"] = pod["metadata"].get("labels", {}) | names.labels(owner, attempt)
        pod["metadata"]["annotations"][names.JOB_ANNOTATION] = json.dumps(job.for_pods(), ensure_ascii=False)
        pod["spec"] |= {"restartPolicy": "Never", "subdomain": names.service_name(owner)}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"an item lacks {error}" if isinstance(error, KeyError) else "a field has the wrong type"
        raise JobError(Reason.INVALID_SPEC, f"podTemplate is not a pod template: {problem}") from error
    return pod
