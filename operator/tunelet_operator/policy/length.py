"""An edit of the length of training, which sends a job back to training even if it has finished."""

from tunelet_api.reasons import Reason
from tunelet_api.report import Failure
from tunelet_operator.policy.status import StatusDraft
from tunelet_operator.resources.names import Object

_CHANGED = Failure.because(Reason.SPEC_CHANGED, "The length of training has changed")


def _length(owner: Object) -> str:
    """Reads the raw object, because a finished job's spec need not parse."""
    training = owner["spec"].get("training", {})
    if training.get("maxSteps"):
        return f"maxSteps: {training['maxSteps']}"
    return f"epochs: {float(training.get('epochs', 1))}"


def restart_if_changed(draft: StatusDraft, owner: Object) -> bool:
    """Ends the attempt and forgets its result, if the job has another length now. Returns whether it has."""
    status = draft.status
    earlier = status.observed_length
    status.observed_length = _length(owner)
    if earlier in (None, status.observed_length):
        return False
    draft.forget_result()
    draft.restart(_CHANGED)
    status.retries = 0
    status.trainer_image = None  # The image of an earlier release cannot extend a run.
    status.first_attempt_at_length = status.restarts
    return True
