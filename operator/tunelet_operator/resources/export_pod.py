"""Builds the export pod, which is derived from a training pod.

It gets what lets `stage` and the sidecar reach the model and the output: their variables, volumes and identity. It does
not get what puts a pod on a GPU node, or into a gang.
"""

from tunelet_api.defaults import QUEUE_LABEL
from tunelet_api.placement import EXPORT_PROGRAM, variable
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import FineTuneJob
from tunelet_api.spec.resources import gpu_limits
from tunelet_api.stored import ExportSize
from tunelet_operator.config import Config
from tunelet_operator.resources import names
from tunelet_operator.resources.names import Object
from tunelet_operator.resources.pod import names_disk, pod_template, reject_operator_account
from tunelet_operator.resources.pod_template import merge_template

_CPUS = 2
# A small result asks for no more than a training pod does, so that it is judged or pushed wherever it could train.
_SMALL_RESULT_CPUS = 0.5
_SMALL_RESULT_BYTES = 2**30
# Labels and annotations that make a pod wait for its gang, or that attach a GPU node's network devices.
_TRAINING_PREFIXES = (
    *("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-min", "scheduling.x-k8s.io/pod-group"),
    *("kueue.x-k8s.io/podset-", "yunikorn.apache.org/task-group"),
    *("k8s.v1.cni.cncf.io/networks", "networking.gke.io/", "devices.gke.io/"),
)
# Selectors that say what the image, the volumes or the identity need, and nothing about GPUs.
_KEPT_SELECTORS = ("kubernetes.io/arch", "kubernetes.io/os", "topology.kubernetes.io/", "iam.gke.io/")
_GPU_NODE_LABELS = (
    "nvidia.com/gpu.present",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-count",
)
# Of stage's and the sidecar's variables, those that describe a training pod.
_TRAINING_VARIABLES = (variable("cpus"), variable("gpus"), variable("work_size_limit"), "OMP_NUM_THREADS")


def _without_training_keys(metadata: Object) -> Object:
    filtered = {}
    for field in ("labels", "annotations"):
        entries = metadata.get(field, {})
        filtered[field] = {key: value for key, value in entries.items() if not key.startswith(_TRAINING_PREFIXES)}
    return metadata | filtered


def as_owner(owner: Object) -> Object:
    """Returns the FineTuneJob with the labels and annotations that the export pod's Job takes from it."""
    metadata = _without_training_keys(owner["metadata"])
    queue = owner["spec"].get("exportPod", {}).get("queue")
    if queue:
        metadata["labels"][QUEUE_LABEL] = queue
    return owner | {"metadata": metadata}


def _union(first: Object, second: Object, field: str, key: str) -> list[Object]:
    """Returns the items of two containers' lists. Of two with the same key, the second container's wins."""
    return list({item[key]: item for item in (*first.get(field, ()), *second.get(field, ()))}.values())


def _container(stage: Object, sidecar: Object) -> Object:
    """Builds the container from the two whose work it does. The sidecar's settings win, since it writes the output."""
    container: Object = {**stage, **sidecar, "name": "export", "command": ["python", *EXPORT_PROGRAM], "resources": {}}
    del container["restartPolicy"]
    variables = _union(stage, sidecar, "env", "name")
    container["env"] = [
        entry
        for entry in variables
        if entry["name"] not in _TRAINING_VARIABLES and "resourceFieldRef" not in entry.get("valueFrom", {})
    ]
    # With NVIDIA's runtime as a node's default, an image may otherwise ask for all GPUs.
    container["env"].append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
    sources = sidecar.get("envFrom", [])
    container["envFrom"] = [*(source for source in stage.get("envFrom", ()) if source not in sources), *sources]
    mounts = _union(stage, sidecar, "volumeMounts", "mountPath")
    writable = {mount["mountPath"] for mount in stage["volumeMounts"] if not mount.get("readOnly")}
    container["volumeMounts"] = [
        mount | {"readOnly": False} if mount["mountPath"] in writable else mount  # Such as `model.cache`.
        for mount in mounts
    ]
    return container


def _mounted(*containers: Object) -> set[str]:
    return {mount["name"] for container in containers for mount in container.get("volumeMounts", ())}


def _supporting_containers(init_containers: list[Object], export: Object) -> list[Object]:
    """Returns the user's init containers that share a volume with the export, as one that fetches credentials does."""
    supporting = []
    for container in init_containers:
        has_gpus = bool(gpu_limits(container.get("resources", {}).get("limits", {})))
        if container["name"] not in ("stage", "sidecar") and not has_gpus and _mounted(container) & _mounted(export):
            supporting.append(container)
    return supporting


def _leave_gpu_nodes(pod: Object) -> None:
    """Removes the choice of nodes, and prefers those without GPUs. Tolerations stay, for a cluster with no others."""
    for field in ("nodeName", "topologySpreadConstraints"):
        pod.pop(field, None)
    selector = pod.get("nodeSelector", {})
    pod["nodeSelector"] = {label: value for label, value in selector.items() if label.startswith(_KEPT_SELECTORS)}
    without_gpus = [{"key": label, "operator": "DoesNotExist"} for label in _GPU_NODE_LABELS]
    preference = {"weight": 100, "preference": {"matchExpressions": without_gpus}}
    pod["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}}


def _without_size_limit(volume: Object) -> Object:
    """Lifts the limit of the work directory, which was chosen for a share of a checkpoint and not for a whole model."""
    if volume["name"] != "work" or "emptyDir" not in volume:
        return volume
    return volume | {"emptyDir": {key: value for key, value in volume["emptyDir"].items() if key != "sizeLimit"}}


def _derive(training: Object) -> Object:
    """Returns the export pod's template as it is before `exportPod.template` is merged in."""
    pod = dict(training["spec"])
    by_name = {container["name"]: container for container in pod["initContainers"]}
    export = _container(by_name["stage"], by_name["sidecar"])
    pod["containers"] = [export]
    pod["initContainers"] = _supporting_containers(pod["initContainers"], export)
    mounted = _mounted(export, *pod["initContainers"])
    pod["volumes"] = [_without_size_limit(volume) for volume in pod["volumes"] if volume["name"] in mounted]
    pod.pop("resourceClaims", None)
    pod.pop("resources", None)
    if "nvidia" in pod.get("runtimeClassName", ""):
        del pod["runtimeClassName"]
    if not any("hostPath" in volume for volume in pod["volumes"]):  # Other nodes may lack that path.
        _leave_gpu_nodes(pod)
    metadata = _without_training_keys(training["metadata"])
    metadata["annotations"]["kubectl.kubernetes.io/default-container"] = "export"
    return {"metadata": metadata, "spec": pod}


def _may_request_disk(owner: Object, training: Object) -> bool:
    """Returns False in a Kueue queue, which never admits a resource that it lacks, unless training requests disk."""
    if QUEUE_LABEL not in as_owner(owner)["metadata"]["labels"]:
        return True
    return any(map(names_disk, training["spec"]["containers"]))


def _add_resources(pod: Object, size: ExportSize, limited: set[str], requests_disk: bool) -> None:
    """Requests what the export needs, where the user has set neither a request nor a limit.

    `limited` names the resources that the sidecar has limits on, as a ResourceQuota may demand of every container.
    """
    is_small = size.converted_bytes < _SMALL_RESULT_BYTES
    needs = {"cpu": _SMALL_RESULT_CPUS if is_small else _CPUS, "memory": size.memory_bytes}
    work = next(volume for volume in pod["volumes"] if volume["name"] == "work")
    if work.get("emptyDir", {}).get("medium") == "Memory":
        needs["memory"] += size.disk_bytes
    elif "emptyDir" in work and requests_disk:
        needs["ephemeral-storage"] = size.disk_bytes

    container = next(container for container in pod["containers"] if container["name"] == "export")
    requests = dict(container["resources"].get("requests", {}))
    limits = dict(container["resources"].get("limits", {}))
    for resource, amount in needs.items():
        if resource not in requests and resource not in limits:
            requests[resource] = _quantity(resource, amount)
            if resource in limited:
                limits[resource] = _quantity(resource, 2 * amount)
    container["resources"] = container["resources"] | {"requests": requests, "limits": limits}
    cpus = "limits.cpu" if "cpu" in limits else "requests.cpu"
    container["env"].append({"name": variable("cpus"), "valueFrom": {"resourceFieldRef": {"resource": cpus}}})
    container["env"].append({"name": variable("export_memory"), "value": str(size.memory_bytes)})
    container["env"].append({"name": variable("export_disk"), "value": str(size.disk_bytes)})


def _quantity(resource: str, amount: float) -> str:
    return f"{amount:g}" if resource == "cpu" else f"{-(-int(amount) // 2**20)}Mi"


def _check_merged(pod: Object, users_template: Object) -> None:
    """Refuses mistakes that Kubernetes would ignore, or reject only once training has ended."""
    if users_template.keys() - {"metadata", "spec"}:
        raise JobError(Reason.INVALID_SPEC, "exportPod.template may have only metadata and spec")
    if not all(container.get("image") for container in pod["spec"]["containers"]):
        raise JobError(Reason.INVALID_SPEC, "exportPod.template adds a container without an image; its own is export")


def template(owner: Object, job: FineTuneJob, attempt: int, size: ExportSize, config: Config) -> Object:
    """Builds the export pod's template. Raises JobError if the user's `exportPod.template` is malformed."""
    training = pod_template(owner, job, attempt, config)
    section = job.spec.export_pod
    try:
        base = _derive(training)
        users_template = (section.template if section else None) or {}
        pod = merge_template(base, users_template)
        _check_merged(pod, users_template)
        sidecar = next(container for container in training["spec"]["initContainers"] if container["name"] == "sidecar")
        limited = set(sidecar["resources"].get("limits", {}))
        _add_resources(pod["spec"], size, limited, _may_request_disk(owner, training))
        reject_operator_account(pod["spec"], owner["metadata"]["namespace"], config)
        # The operator relies on these, so the template cannot override them.
        pod["metadata"]["labels"] |= names.labels(owner, attempt) | {names.EXPORT_LABEL: "true"}
        pod["metadata"]["annotations"][names.JOB_ANNOTATION] = training["metadata"]["annotations"][names.JOB_ANNOTATION]
        pod["spec"]["restartPolicy"] = "Never"
    except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
        problem = f"an item lacks {error}" if isinstance(error, KeyError) else "a field has the wrong type"
        raise JobError(Reason.INVALID_SPEC, f"exportPod.template is not a pod template: {problem}") from error
    return pod
