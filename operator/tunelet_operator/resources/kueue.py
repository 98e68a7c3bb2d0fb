"""Submits a batch Job to the Kueue queue that its FineTuneJob's labels name."""

import json

from tunelet_api.defaults import QUEUE_LABEL
from tunelet_api.spec import GROUP
from tunelet_operator.resources.names import Object

_LABELS = (QUEUE_LABEL, "kueue.x-k8s.io/priority-class")
# The Job's labels do not show what the user requested, because Kueue adds a namespace's default queue to them.
REQUESTED_QUEUE_ANNOTATION = f"{GROUP}/queue"


def queue_labels(owner: Object) -> dict[str, str]:
    """Returns a FineTuneJob's labels for the queue and the priority class."""
    labels = owner["metadata"].get("labels", {})
    return {name: labels[name] for name in _LABELS if name in labels}


def enqueue(job: Object, owner: Object) -> None:
    """Records the requested queue on a new Job, and suspends the Job until Kueue admits it."""
    labels = queue_labels(owner)
    if labels:
        job["metadata"]["annotations"][REQUESTED_QUEUE_ANNOTATION] = json.dumps(labels)
    if QUEUE_LABEL in labels:
        job["spec"]["suspend"] = True
