"""Builds a job's next status from its stored one."""

from datetime import datetime

from tunelet_api.gate import regression_notice
from tunelet_api.reasons import JobError, Milestone, Reason
from tunelet_api.report import Export, Facts, Failure, Report, shortened
from tunelet_api.status import Condition, ConditionType, Phase, Status, duration
from tunelet_operator.policy.clock import timestamp
from tunelet_operator.resources.names import Object

_AWAITING_EXPORT = "Training has ended. Waiting for the export pod, which has no GPUs, to start."
_ABOUT_RESOURCES = (
    *(Reason.UNSCHEDULABLE, Reason.QUOTA_EXCEEDED),
    *(Reason.OUT_OF_MEMORY, Reason.OUT_OF_DISK, Reason.NODE_PRESSURE),
)
_EXPORT_FIX = (
    "Training is done, and status.export says what the export pod needs. Set its resources, its nodes or its volume "
    "`work` in exportPod.template, or set exportPod.when to never."
)


def _steps(facts: Facts) -> tuple[int | None, ...]:
    """Returns the last trained step, the last checkpointed step, and how far the reference and the scoring are."""
    trained = facts.progress.step if facts.progress else None
    reference = facts.progress.reference_percent if facts.progress else None
    checkpointed = facts.checkpoint.step if facts.checkpoint else None
    scoring = facts.progress.scoring_percent if facts.progress else None
    return trained, checkpointed, reference, scoring


class StatusDraft:
    """A copy of a job's status, with one method per transition that keeps the phase and the conditions consistent."""

    def __init__(self, owner: Object, now: datetime) -> None:
        self.status = Status.model_validate(owner.get("status", {}))
        self.uid = owner["metadata"]["uid"]
        self._generation = owner["metadata"]["generation"]
        self._now = timestamp(now)
        self.edited = self.status.observed_generation != self._generation
        """Whether the spec has changed since the status was written."""
        self.status.observed_generation = self._generation
        if self.status.checkpoint and self.status.highest_checkpoint_step is None:  # An older operator wrote it.
            self.status.highest_checkpoint_step = self.status.checkpoint.step
        for condition in self.status.conditions:
            condition.observed_generation = self._generation

    def set(self, condition_type: ConditionType, is_true: bool, reason: str, message: str) -> None:
        """Sets a condition. Its `lastTransitionTime` moves only if its status changes."""
        conditions = {condition.type: condition for condition in self.status.conditions}
        previous = conditions.get(condition_type)
        transition_time = self._now
        if previous and previous.status == str(is_true):
            transition_time = previous.last_transition_time
        conditions[condition_type] = Condition(
            type=condition_type,
            status="True" if is_true else "False",
            reason=str(reason),
            message=message,
            observed_generation=self._generation,
            last_transition_time=transition_time,
        )
        self.status.conditions = list(conditions.values())

    def enter(self, phase: Phase, reason: str, message: str) -> None:
        """Sets the phase, and with it the `Running` condition and the ETA."""
        if phase != self.status.phase or not self.status.last_progress_time:
            self.status.last_progress_time = self._now
        self.status.phase = phase
        if self.status.export and phase != Phase.PUBLISHING:
            self.status.export = Export.of(self.status.export)
        self.set("Running", phase in (Phase.STAGING, Phase.TRAINING, Phase.PUBLISHING), reason, message)
        progress = self.status.progress
        if progress and phase != Phase.TRAINING:
            progress.eta_seconds = None
        self.status.eta = duration(progress.eta_seconds) if progress and progress.eta_seconds else None

    def wait(self, error: JobError, scheduled: bool = False) -> None:
        """Marks the job as pending because of `error`."""
        message = self._explained(error.reason, error.message)
        if not scheduled:
            self.set("Scheduled", False, error.reason, message)
        self.enter(Phase.PENDING, error.reason, message)

    def await_pods(self, scheduled: bool = False) -> None:
        """Marks the job as pending with nothing wrong. A restarting job keeps showing why it restarts."""
        if not scheduled:
            self.set("Scheduled", False, Milestone.PODS_PENDING, "Waiting for the pods to be scheduled.")
        if self.status.phase == Phase.RESTARTING:
            return
        if self.status.export:
            self.enter(Phase.PUBLISHING, Milestone.EXPORTING, _AWAITING_EXPORT)
        else:
            self.enter(Phase.PENDING, Milestone.PODS_PENDING, "Waiting for the pods to start.")

    def hand_over(self, export: Export) -> None:
        """Records that training has ended. From now on, an attempt starts only an export pod."""
        self.status.export = export
        self.status.last_progress_time = self._now
        self.set("Scheduled", False, Milestone.PODS_PENDING, "Waiting for the export pod to be scheduled.")
        self.enter(Phase.PUBLISHING, Milestone.EXPORTING, _AWAITING_EXPORT)

    def apply_export_report(self, report: Report, export: Export | None) -> None:
        """Copies what the export pod reports into the status. The notices of training stay."""
        status = self.status
        if export and export != status.export:
            status.export = export
            status.last_progress_time = self._now
        notices = dict.fromkeys([*(report.notices or ()), *(status.notices or ())])
        self.apply_report(report.model_copy(update={"notices": shortened(list(notices)) or None}))

    def apply_report(self, report: Report) -> None:
        """Copies a pod's report into the status, and updates the `Checkpointed` condition."""
        status = self.status
        steps_before = _steps(status)
        if report.progress and report.progress.step == 0 and not report.checkpoint:
            # The job starts over, as with output.overwrite, so the old checkpoint is gone and measures no progress.
            status.checkpoint = None
            status.highest_checkpoint_step = None
            status.scores = None
            self._remove("Checkpointed")
        for name in Facts.model_fields:
            value = getattr(report, name)
            if value is not None:
                setattr(status, name, value)
        if _steps(status) != steps_before:
            status.last_progress_time = self._now
        if report.progress:
            status.resumed_from_step = report.resumed_from_step
        trouble = report.storage_trouble
        if trouble and trouble.reason == Reason.PUBLISH_UNAVAILABLE:
            self.set("Published", False, trouble.reason, trouble.message)
        elif trouble:
            self.set("Checkpointed", False, trouble.reason, trouble.message)
        elif status.checkpoint:
            message = f"Step {status.checkpoint.step} is in {status.checkpoint.uri}."
            self.set("Checkpointed", True, Milestone.CHECKPOINT_STORED, message)

    def succeed(self, uri: str) -> None:
        """Marks the job as succeeded, with its result at `uri`."""
        message = f"The result is in {uri}."
        regression = regression_notice(self.status.scores or {})
        if regression:
            message += f" {regression}."
        self.enter(Phase.SUCCEEDED, Milestone.COMPLETED, message)
        if self._is_suspended():
            self._remove("Suspended")
        for condition_type in ("Published", "Succeeded", "Finished"):
            self.set(condition_type, True, Milestone.COMPLETED, message)

    def forget_result(self) -> None:
        """Removes what says that training has ended, for a job that is to train further."""
        self.status.artifact = None
        self.status.export = None
        self.status.scores = None
        self.status.score = None
        self.status.published = None

    def fail(self, failure: Failure) -> None:
        """Marks the job as failed."""
        self.status.retry_at = None
        message = self._explained(failure.reason, failure.message)
        self.enter(Phase.FAILED, failure.reason, message)
        for condition_type in ("Failed", "Finished"):
            self.set(condition_type, True, failure.reason, message)

    def suspend(self, ends_attempt: bool, freed: bool) -> None:
        """Marks the job as suspended. The condition turns true only once the pods are gone, so it can be waited for."""
        if ends_attempt:
            self.status.restarts += 1
        self.status.retry_at = None
        done = freed and not ends_attempt
        if done:
            reason = Milestone.SUSPENDED
            message = "Set run.suspend to false to resume."
        else:
            reason = Milestone.SUSPENDING
            message = "Storing a checkpoint and freeing the pods."
        self.set("Suspended", done, reason, message)
        self.set("Scheduled", False, reason, message)
        self.enter(Phase.SUSPENDED, reason, message)

    def resume(self) -> None:
        """Ends a suspension, if there is one."""
        if self._is_suspended():
            self.set("Suspended", False, Milestone.RESUMED, "The job was resumed.")
            self.enter(Phase.PENDING, Milestone.RESUMED, "The job was resumed.")

    def restart(self, failure: Failure, not_before: str | None = None) -> None:
        """Ends the current attempt. The next one starts no earlier than `not_before`."""
        self.status.restarts += 1
        self.status.retry_at = not_before
        self._remove("Failed", "Finished", "Published", "Succeeded")
        self.set("Scheduled", False, Milestone.PODS_PENDING, "Waiting for the next attempt's pods.")
        self.enter(Phase.RESTARTING, failure.reason, self._explained(failure.reason, failure.message))

    def _explained(self, reason: str, message: str) -> str:
        """Returns the message with the fix for the export pod, where the usual one is about the training pods."""
        if self.status.export and reason in _ABOUT_RESOURCES:
            return message.replace(Reason(reason).fix, _EXPORT_FIX)
        return message

    def _is_suspended(self) -> bool:
        """Returns whether the job is suspending or suspended."""
        condition = self.status.condition("Suspended")
        return condition is not None and condition.reason != Milestone.RESUMED

    def _remove(self, *condition_types: ConditionType) -> None:
        self.status.conditions = [c for c in self.status.conditions if c.type not in condition_types]
