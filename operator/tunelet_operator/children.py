"""The objects that a job owns: one headless Service, and an Indexed Job for each attempt."""

from tunelet_api import identity
from tunelet_api.spec import GROUP, KIND, VERSION, FineTuneJob, Spec
from tunelet_operator import names
from tunelet_operator.config import Config
from tunelet_operator.names import Object
from tunelet_operator.pod import pod_template


def reference(owner: Object) -> Object:
    metadata = owner["metadata"]
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "name": metadata["name"], "uid": metadata["uid"]}


def _metadata(owner: Object, name: str, attempt: int | None = None) -> Object:
    return {
        "name": name,
        "namespace": owner["metadata"]["namespace"],
        "labels": names.labels(owner, attempt),
        "ownerReferences": [reference(owner) | {"controller": True}],
    }


def service(owner: Object) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _metadata(owner, names.service_name(owner)),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {names.UID_LABEL: owner["metadata"]["uid"]},
        },
    }


def spec_digest(spec: Spec, config: Config) -> str:
    """Changes when the pods must be replaced. Defaults stay out, or an upgrade that adds a field would restart all."""
    given = spec.model_dump(mode="json", exclude_defaults=True, exclude={"run"})
    return identity.digest([given, spec.run.grace_period_seconds, config.trainer_image])


def batch_job(owner: Object, job: FineTuneJob, attempt: int, config: Config) -> Object:
    annotations = {names.DIGEST_ANNOTATION: spec_digest(job.spec, config)}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": _metadata(owner, names.job_name(owner, attempt), attempt) | {"annotations": annotations},
        "spec": {
            "completionMode": "Indexed",
            "completions": job.spec.parallel.nodes,
            "parallelism": job.spec.parallel.nodes,
            # A Job would replace single pods, but a gang restarts whole, and that is the operator's to do.
            "backoffLimit": 0,
            "podReplacementPolicy": "Failed",
            "template": pod_template(owner, job, attempt, config),
        },
    }
