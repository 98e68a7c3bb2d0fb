"""The chart's `jobDefaults`, and how they fill in what a job leaves out.

A job's copy of them is in its status. Its spec stays as the user applied it, so a GitOps tool sees no drift.
"""

import json
import re
from typing import Any, Final

from tunelet_api.reasons import JobError, Reason
from tunelet_api.schema import Record
from tunelet_api.spec import Spec
from tunelet_api.spec.values import BUCKETS, FreeForm

Object = dict[str, Any]

QUEUE_LABEL: Final = "kueue.x-k8s.io/queue-name"

_MAX_NAME_LENGTH = 200  # With the uid, it must fit a file name on a volume.
# The variables by which a pod template can send requests to another object store.
_ENDPOINT_VARIABLE = re.compile(
    r'"(AWS_ENDPOINT_URL(_S3)?|AWS_CONFIG_FILE|(GOOGLE|AZURE)_\w*(ENDPOINT|BASE_URL|ACCOUNT_NAME|EMULATOR)\w*)"'
)


class StorageDefaults(Record):
    """The defaults of `storage`. They apply only to a job that names no other object store."""

    endpoint: str | None = None
    """Default of `storage.endpoint`."""
    region: str | None = None
    """Default of `storage.region`."""
    secret_name: str | None = None
    """Default of `storage.secretName`."""
    azure_account: str | None = None
    """Default of `storage.azureAccount`."""
    path_style: bool | None = None
    """Default of `storage.pathStyle`."""
    ca_bundle: str | None = None
    """Default of `storage.caBundle`."""


class JobDefaults(Record):
    """What a job gets where its manifest says nothing."""

    output_prefix: str | None = None
    """Without `output.uri`, the output is `NAMESPACE/NAME-ID` under this. ID is the start of the job's uid."""
    storage: StorageDefaults | None = None
    """The defaults of `storage`, for a job that names no other object store."""
    model_cache: str | None = None
    """Default of `model.cache`, for a model on the Hub or in a bucket."""
    tolerations: list[FreeForm] | None = None
    """The pods' tolerations, unless `podTemplate` has a list of its own."""
    queue: str | None = None
    """The Kueue LocalQueue, unless the job has the queue-name label."""


def output_uri(job: Object, defaults: JobDefaults | None) -> str | None:
    """Returns a FineTuneJob's own `output.uri`, or else the default one, if there is one."""
    own: str | None = job["spec"].get("output", {}).get("uri")
    if own or defaults is None or not defaults.output_prefix:
        return own
    metadata = job["metadata"]
    folder = f"{metadata['name'][:_MAX_NAME_LENGTH]}-{metadata['uid'][:8]}"
    return f"{defaults.output_prefix.rstrip('/')}/{metadata['namespace']}/{folder}"


def _templates_text(spec: Spec) -> str:
    return json.dumps([spec.pod_template, spec.export_pod.template if spec.export_pod else None], default=str)


def _other_store(spec: Spec, storage: StorageDefaults) -> str | None:
    """Returns the setting by which a job names another object store than the default one, if it does."""
    own = spec.storage
    if own.endpoint and own.endpoint.rstrip("/") != (storage.endpoint or "").rstrip("/"):
        return "storage.endpoint"
    if own.azure_account and own.azure_account != storage.azure_account:
        return "storage.azureAccount"
    variable = _ENDPOINT_VARIABLE.search(_templates_text(spec))
    return f"the variable {variable[1]}" if variable else None


def _storage_defaults(spec: Spec, defaults: JobDefaults) -> Object:
    """Returns the defaults of `storage` that apply to a job, whose output is filled in."""
    storage = defaults.storage
    if storage is None or not spec.bucket_schemes or _other_store(spec, storage):
        return {}
    prefix = defaults.output_prefix or ""
    scheme = next((scheme for scheme in BUCKETS if prefix.startswith(scheme)), "s3://")
    if storage.endpoint and scheme not in spec.bucket_schemes:  # It would get another cloud's token.
        return {}
    values = storage.plain()
    # The variables of an envFrom cannot be seen from here, and only `endpoint` overrides them.
    if not storage.endpoint and '"envFrom"' in _templates_text(spec):
        values.pop("secretName", None)
    return values


def _with_tolerations(template: Object, tolerations: list[Object] | None) -> Object:
    pod = template.get("spec", {})
    if not tolerations or not isinstance(pod, dict):
        return template
    return template | {"spec": {"tolerations": tolerations} | pod}


def with_defaults(job: Object, defaults: JobDefaults | None) -> Object:
    """Returns a copy of a FineTuneJob with the defaults filled in.

    Raises JobError if it is left without an output, and ValidationError if its spec is not valid.
    """
    uri = output_uri(job, defaults)
    if not uri:
        cause = "output.uri is required, as the chart's jobDefaults.outputPrefix is not set"
        raise JobError(Reason.INVALID_SPEC, cause)
    if defaults is None or defaults == JobDefaults():
        return job

    own = job["spec"]
    filled = own | {"output": own.get("output", {}) | {"uri": uri}}
    spec = Spec.model_validate(filled, extra="ignore")  # The cluster may be newer than this code.
    other_store = _other_store(spec, defaults.storage or StorageDefaults())
    if other_store and uri.startswith(BUCKETS) and not own.get("output", {}).get("uri"):
        cause = f"output.uri is required, as {other_store} names another object store than the default output's"
        raise JobError(Reason.INVALID_SPEC, cause)

    filled["storage"] = _storage_defaults(spec, defaults) | own.get("storage", {})
    filled["podTemplate"] = _with_tolerations(spec.pod_template, defaults.tolerations)
    if defaults.model_cache and not spec.model.cache and spec.model.uri.startswith(("hf://", *BUCKETS)):
        filled["model"] = own["model"] | {"cache": defaults.model_cache}
    metadata = job["metadata"]
    if defaults.queue:
        metadata = metadata | {"labels": {QUEUE_LABEL: defaults.queue} | metadata.get("labels", {})}
    return job | {"metadata": metadata, "spec": filled}


def as_run(job: Object) -> Object:
    """Returns a FineTuneJob from the cluster as its pods get it: with the defaults that its status records."""
    recorded = job.get("status", {}).get("defaults")
    return with_defaults(job, None if recorded is None else JobDefaults.model_validate(recorded))
