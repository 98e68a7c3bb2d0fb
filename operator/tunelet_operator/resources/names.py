"""Names and labels of a job's children."""

import hashlib
from typing import Any

from tunelet_api.spec import GROUP

Object = dict[str, Any]
"""A Kubernetes object, as its JSON."""

NAME_LABEL = f"{GROUP}/job"
UID_LABEL = f"{GROUP}/uid"
ATTEMPT_LABEL = f"{GROUP}/attempt"
EXPORT_LABEL = f"{GROUP}/export"
JOB_ANNOTATION = f"{GROUP}/job"
DIGEST_ANNOTATION = f"{GROUP}/spec-digest"
RESULT_ANNOTATION = f"{GROUP}/result-digest"
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"


def service_name(owner: Object) -> str:
    """Returns a DNS label for any job name, short enough to take an attempt, an index and a pod's random suffix.

    The hash keeps it apart from the user's objects, and from the leftovers of a deleted job of the same name.
    """
    name = owner["metadata"]["name"].replace(".", "-")
    if not name[0].isalpha():
        name = f"ftj-{name}"
    stem = name[:40].rstrip("-")
    suffix = hashlib.sha256(owner["metadata"]["uid"].encode()).hexdigest()[:5]
    return f"{stem}-{suffix}"


def job_name(owner: Object, attempt: int) -> str:
    """Returns the name of an attempt's batch Job."""
    return f"{service_name(owner)}-{attempt}"


def export_job_name(owner: Object, attempt: int) -> str:
    """Returns the name of the batch Job of an attempt's export pod."""
    return f"{job_name(owner, attempt)}-export"


def labels(owner: Object, attempt: int | None = None) -> dict[str, str]:
    """Returns the labels that mark an object as a child of the job and, if given, of one attempt."""
    result = {
        "app.kubernetes.io/managed-by": "tunelet",
        NAME_LABEL: owner["metadata"]["name"][:63].rstrip("-."),
        UID_LABEL: owner["metadata"]["uid"],
    }
    if attempt is not None:
        result[ATTEMPT_LABEL] = str(attempt)
    return result


def attempt_of(child: Object) -> int:
    """Returns the number of the attempt that a Job or a pod belongs to."""
    return int(child["metadata"]["labels"][ATTEMPT_LABEL])


def is_export(child: Object) -> bool:
    """Returns whether a Job or a pod exports, as opposed to trains."""
    return EXPORT_LABEL in child["metadata"]["labels"]


def owner_uid(child: Object) -> str | None:
    """Returns the uid of the FineTuneJob that a child belongs to, if any.

    Anyone may copy a label, so the controller reference must agree. For a pod, which is only read, labels suffice.
    """
    metadata = child["metadata"]
    kind = child["kind"]
    labels = metadata.get("labels", {})
    uid: str | None = labels.get(UID_LABEL)
    if kind in ("Job", "Pod") and not labels.get(ATTEMPT_LABEL, "").isdecimal():
        return None
    if kind == "Pod":
        return uid if metadata.get("annotations", {}).get(INDEX_ANNOTATION, "").isdecimal() else None
    references = metadata.get("ownerReferences", ())
    is_controlled = any(reference["uid"] == uid and reference.get("controller") for reference in references)
    return uid if is_controlled else None
