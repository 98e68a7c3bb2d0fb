"""Checks whether a cluster would accept a job, and has its Secrets. Only the names of a Secret's keys are read."""

from collections.abc import Iterator
from typing import NamedTuple

from pydantic import ValidationError

from tunelet.job import Object
from tunelet_api.defaults import JobDefaults, with_defaults
from tunelet_api.reasons import JobError
from tunelet_api.schema import explain
from tunelet_api.spec import FineTuneJob, Spec
from tunelet_cli.doctor.finding import Finding, Level
from tunelet_cli.manifest import cluster_violations
from tunelet_cli.secret_keys import keys_for


class SecretUse(NamedTuple):
    """A Secret that a job names."""

    field: str
    name: str
    keys: tuple[str, ...]
    keys_are_required: bool
    """Whether a pod cannot start without them. An object store also has other ways to log in."""


def check_manifest(spec: Spec) -> Iterator[Finding]:
    """Finds what `tunelet run` accepts and a cluster refuses."""
    for violation in cluster_violations(spec):
        yield Finding(Level.ERROR, "manifest", violation, "Correct the manifest.")


def fill_in(job: FineTuneJob, namespace: str, defaults: JobDefaults | None) -> tuple[Spec, list[Finding]]:
    """Returns the spec as the operator would run it, and the findings about its output.

    `defaults` is None if they are not known. A job that gets no output keeps its spec.
    """
    if defaults is None and not job.spec.output.uri:
        message = "not checked: the job has no output.uri, and the operator's defaults cannot be read"
        return job.spec, [Finding(Level.WARNING, "output", message, "Have an administrator run this command.")]
    document = job.plain()
    document["metadata"] |= {"namespace": namespace, "uid": "ID"}
    try:
        spec = Spec.model_validate(with_defaults(document, defaults)["spec"])
    except JobError as error:
        return job.spec, [Finding(Level.ERROR, "output", str(error), "Set output.uri.")]
    except ValidationError as error:
        message = f"with the chart's jobDefaults, {explain(error, '; ')}"
        return job.spec, [Finding(Level.ERROR, "manifest", message, "Set output.uri and storage.")]
    if job.spec.output.uri:
        return spec, []
    return spec, [Finding(Level.OK, "output", f"{spec.output.uri}, by default; each new job gets another ID")]


def secret_uses(spec: Spec) -> Iterator[SecretUse]:
    """Lists the Secrets that the spec's fields name; those in `podTemplate` are left to Kubernetes."""
    if spec.storage.secret_name:
        keys = tuple(key for scheme in spec.bucket_schemes or ["s3://"] for key in keys_for(scheme).usual)
        yield SecretUse("storage.secretName", spec.storage.secret_name, keys, keys_are_required=False)
    token = spec.model.token_secret
    if token:
        yield SecretUse("model.tokenSecret", token.name, (token.key,), keys_are_required=True)
    for publish in spec.output.publish or ():
        if publish.secret_name:
            yield SecretUse("output.publish", publish.secret_name, (publish.secret_key,), keys_are_required=True)


def check_secret(use: SecretUse, secret: Object | None, namespace: str) -> Finding:
    """Checks that the Secret exists, and has its keys."""
    subject = f"Secret {use.name}"
    if secret is None:
        literals = " ".join(f"--from-literal={key}=..." for key in use.keys)
        fix = f"kubectl create secret generic {use.name} -n {namespace} {literals}"
        return Finding(Level.ERROR, subject, f"{use.field} names it, and the namespace {namespace} has none", fix)
    missing = " and ".join(key for key in use.keys if not secret.get("data", {}).get(key))
    if missing:
        level = Level.ERROR if use.keys_are_required else Level.WARNING
        return Finding(level, subject, f"lacks {missing}", f"Add {missing} to it, or correct {use.field}.")
    return Finding(Level.OK, subject, f"has {' and '.join(use.keys)}")
