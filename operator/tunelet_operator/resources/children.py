"""The objects that a job owns: a headless Service, a NetworkPolicy, and the Indexed Jobs of each attempt."""

from tunelet_api import identity
from tunelet_api.report import STATUS_PORT
from tunelet_api.spec import GROUP, KIND, VERSION, FineTuneJob, Spec
from tunelet_api.stored import ExportSize
from tunelet_operator.config import Config
from tunelet_operator.resources import export_pod, kueue, names, propagation
from tunelet_operator.resources.names import Object
from tunelet_operator.resources.pod import pod_template

_RESULT_FIELDS = (
    *(("output", name) for name in ("merged", "gguf")),
    *(("evaluation", name) for name in ("gate", "graders", "maxNewTokens")),
    ("data", "test"),
)


def reference(owner: Object) -> Object:
    """Returns an object reference to a FineTuneJob."""
    metadata = owner["metadata"]
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "name": metadata["name"], "uid": metadata["uid"]}


def child_metadata(owner: Object, name: str, attempt: int | None = None) -> Object:
    """Returns the metadata of an object that the job owns."""
    return {
        "name": name,
        "namespace": owner["metadata"]["namespace"],
        "labels": names.labels(owner, attempt),
        "ownerReferences": [reference(owner) | {"controller": True}],
    }


def service(owner: Object) -> Object:
    """Builds the headless Service through which the pods resolve pod 0's name."""
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": child_metadata(owner, names.service_name(owner)),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {names.UID_LABEL: owner["metadata"]["uid"]},
            "ports": [{"name": "status", "port": STATUS_PORT}],
        },
    }


def network_policy(owner: Object, config: Config) -> Object:
    """Builds the NetworkPolicy that opens only the status port to the outside.

    Among themselves the pods may use any port, since gloo and NCCL choose theirs at random.
    """
    job_pods = {"matchLabels": {names.UID_LABEL: owner["metadata"]["uid"]}}
    spec: Object = {
        "podSelector": job_pods,
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [{"podSelector": job_pods}]},
            {"from": config.status_readers, "ports": [{"port": STATUS_PORT}]},
        ],
    }
    if config.egress:
        spec["policyTypes"].append("Egress")
        spec["egress"] = [{"to": [{"podSelector": job_pods}]}, *config.egress]
    metadata = child_metadata(owner, names.service_name(owner))
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}


def shared_children(owner: Object, config: Config) -> list[Object]:
    """Builds the children that all attempts share. An attempt's Job is created only once they exist."""
    shared = [service(owner)]
    if config.status_readers:
        shared.append(network_policy(owner, config))
    return shared


def spec_digest(spec: Spec, config: Config) -> str:
    """Returns a digest that changes when the pods must be replaced.

    Defaults are left out, or an upgrade that adds a field would restart every job.
    """
    explicit = spec.model_dump(mode="json", exclude_defaults=True, exclude={"run", "export_pod"})
    parts = [explicit, spec.run.grace_period_seconds, config.trainer_image]
    if spec.run.stall_timeout_seconds:  # Only if set, so that the digests of the first release stay valid.
        parts.append(spec.run.stall_timeout_seconds)
    if spec.export_pod_choice != "auto":
        parts.append(spec.export_pod_choice)
    return identity.digest(parts)


def export_digest(spec: Spec, config: Config) -> str:
    """Returns a digest that changes when the export pod must be replaced."""
    section = spec.export_pod.plain() if spec.export_pod else {}
    return identity.digest([spec_digest(spec, config), section])


def result_digest(owner: Object) -> str:
    """Returns a digest of what a finished job can be asked to do anew: its formats, destinations and scoring.

    It reads the raw object, because a finished job's spec need not parse.
    """
    spec = owner["spec"]
    settings = {f"{section}.{name}": spec.get(section, {}).get(name) for section, name in _RESULT_FIELDS}
    if any(value for field, value in settings.items() if not field.startswith("output.")):
        settings["output.overwrite"] = spec.get("output", {}).get("overwrite")  # It lets other graders score final/.
    destinations = spec.get("output", {}).get("publish", ())
    settings["output.publish"] = [destination | {"secretName": None} for destination in destinations]
    return identity.digest({field: value for field, value in settings.items() if value not in (None, False, [])})


def _indexed_job(owner: Object, name: str, attempt: int, digest: str, pods: int, template: Object) -> Object:
    metadata = child_metadata(owner, name, attempt)
    metadata["labels"] = propagation.labels(owner) | metadata["labels"]
    metadata["annotations"] = propagation.annotations(owner) | {names.DIGEST_ANNOTATION: digest}
    metadata["annotations"][names.RESULT_ANNOTATION] = result_digest(owner)
    child = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {
            "completionMode": "Indexed",
            "completions": pods,
            "parallelism": pods,
            # A Job would replace single pods, but a gang restarts as a whole, which the operator does.
            "backoffLimit": 0,
            "podReplacementPolicy": "Failed",
            "template": template,
        },
    }
    kueue.enqueue(child, owner)
    return child


def batch_job(owner: Object, job: FineTuneJob, attempt: int, config: Config) -> Object:
    """Builds the Indexed Job that trains in one attempt, with one pod per node."""
    name = names.job_name(owner, attempt)
    template = pod_template(owner, job, attempt, config)
    if job.spec.export_pod:  # Built only to refuse a malformed template now, and not after training.
        export_pod.template(owner, job, attempt, ExportSize(converted_bytes=0, memory_bytes=0, disk_bytes=0), config)
    return _indexed_job(owner, name, attempt, spec_digest(job.spec, config), job.spec.parallel.nodes, template)


def export_job(owner: Object, job: FineTuneJob, attempt: int, size: ExportSize, config: Config) -> Object:
    """Builds the Job of one attempt's export pod. It is a gang of one, so the same policies apply to it."""
    name = names.export_job_name(owner, attempt)
    template = export_pod.template(owner, job, attempt, size, config)
    digest = export_digest(job.spec, config)
    child = _indexed_job(export_pod.as_owner(owner), name, attempt, digest, 1, template)
    child["metadata"]["labels"][names.EXPORT_LABEL] = "true"
    return child
