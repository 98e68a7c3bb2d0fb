"""Edits of a job that has been trained to its end: another format, destination or gate needs only the export pod.

Each Job is annotated with the digest of those settings, and `status.resultDigest` is that of the last one seen. So an
artifact means success only while that digest is the spec's, also if the edit came while the last pods were finishing.
"""

from tunelet_api.reasons import Reason
from tunelet_api.report import Export, Failure
from tunelet_api.status import Phase, Status
from tunelet_api.stored import SMALL_EXPORT
from tunelet_operator.policy.status import StatusDraft
from tunelet_operator.resources import names
from tunelet_operator.resources.children import result_digest
from tunelet_operator.resources.names import Object

_EDITED = Failure(
    reason=Reason.SPEC_CHANGED.value,
    message="The formats, the destinations or the scoring have changed. Nothing is trained again.",
)
_NOT_IN_EVERY_IMAGE = (
    *(("output", "gguf"), ("output", "publish"), ("data", "test")),
    *(("evaluation", "graders"), ("evaluation", "gate")),
)


def is_trained_and_finished(status: Status) -> bool:
    """Returns whether the job has succeeded, or has failed only at its gate."""
    failed = status.condition("Failed")
    return status.phase == Phase.SUCCEEDED or (failed is not None and failed.reason == Reason.GATE_FAILED)


def is_current(status: Status, owner: Object) -> bool:
    """Returns whether the pods were given today's settings. An older operator has recorded none."""
    return status.result_digest in (None, result_digest(owner))


def note_settings(status: Status, batch_job: Object) -> None:
    """Records which settings the current Job has, and forgets a result that was made for others."""
    digest = batch_job["metadata"]["annotations"].get(names.RESULT_ANNOTATION)
    if digest and digest != status.result_digest:
        status.result_digest = digest
        status.artifact = None
        status.published = None


def reopen(draft: StatusDraft, owner: Object) -> bool:
    """Starts a finished job again if an edit asks for another result. Returns whether it has."""
    status = draft.status
    if status.result_digest is None:
        # An older operator has finished the job. If it has been edited since, only a pod can tell what is missing.
        status.result_digest = "unknown" if draft.edited else result_digest(owner)
    if not draft.edited or is_current(status, owner):
        return False
    # A job that found its result in the output has never held the output lock, and only `stage` can take it.
    has_held_lock = status.checkpoint is not None or status.export is not None
    allows_export_pod = owner["spec"].get("exportPod", {}).get("when") != "never"
    if not (has_held_lock and allows_export_pod):
        status.export = None
    elif status.artifact or status.export is None:
        status.export = Export.of(SMALL_EXPORT)
    status.retries = 0
    status.trainer_image = None  # The image that trained may not know the new fields.
    draft.restart(_EDITED)
    return True


def needs_newer_image(draft: StatusDraft, owner: Object) -> bool:
    """Returns whether an edit has set result fields that the image with which the job began may not know."""
    if not draft.edited or draft.status.result_digest == result_digest(owner):
        return False
    spec = owner["spec"]
    return any(spec.get(section, {}).get(name) is not None for section, name in _NOT_IN_EVERY_IMAGE)
