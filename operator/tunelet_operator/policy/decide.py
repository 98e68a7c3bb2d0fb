"""The job's state machine: `decide` turns what is observed into a plan, with no I/O.

`status.restarts` is the number of the current attempt. An attempt ends by incrementing it, and only a later reconcile
deletes its Job. So the operator may die between any two writes without losing a cause or counting one twice.

`status.export` says which kind of Job is the current one: until it is set the Job that trains, and then the export
pod's. The change from one to the other is part of an attempt, and no restart.
"""

from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from tunelet_api.defaults import with_defaults
from tunelet_api.gate import headline
from tunelet_api.reasons import JobError, Milestone, Reason, Retry
from tunelet_api.report import Export, Failure
from tunelet_api.schema import explain
from tunelet_api.spec import FineTuneJob, Run
from tunelet_api.status import Phase, Status
from tunelet_operator.config import Config
from tunelet_operator.policy import defaults, edits, handover, kueue, length, lifetime, pending, retry, timeouts
from tunelet_operator.policy.clock import Clock
from tunelet_operator.policy.failure import (
    SECONDS_TO_EXIT,
    attempt_to_keep,
    awaits_node_status,
    first_cause,
    is_gone,
    is_lost,
)
from tunelet_operator.policy.observed import (
    Observed,
    condition_of,
    has_started,
    index_of,
    is_deleting,
    is_scheduled,
    main_container,
    outcome_of,
    state_of,
)
from tunelet_operator.policy.status import StatusDraft
from tunelet_operator.resources import children, names
from tunelet_operator.resources.names import Object

_SPEC_CHANGED = Failure.because(Reason.SPEC_CHANGED, "The settings have changed")
_JOB_DELETED = Failure.because(Reason.INTERRUPTED, "The batch Job was deleted")
# Clearer wording for some of the API server's validation errors.
_REWORDINGS = {
    "quantities must match": "a value is not a quantity; write sizes such as 4Gi, not 4GB",
    "must be a standard resource": "a resource has an unknown name; a GPU is nvidia.com/gpu",
}


@dataclass
class Plan:
    """What one reconcile should do: the objects to create and delete, the next status, and when to requeue."""

    draft: StatusDraft
    clock: Clock
    create: list[Object] = field(default_factory=list)
    delete: list[Object] = field(default_factory=list)
    save_logs: list[Object] = field(default_factory=list)
    """The pods whose logs to save, before their Jobs are deleted."""

    @property
    def status(self) -> Status:
        """The status to write."""
        return self.draft.status


def decide(observed: Observed, config: Config) -> Plan:
    """Returns the plan that moves a job on from its observed state."""
    clock = Clock(observed.now)
    plan = Plan(StatusDraft(observed.owner, observed.now), clock)
    status = plan.status
    if plan.draft.edited:
        status.restarts_without_progress = None
    is_retried = plan.draft.edited or defaults.predates_defaults(status, observed.owner)
    defaults.record(status, observed.owner, config.job_defaults, plan.draft.edited)
    if length.restart_if_changed(plan.draft, observed.owner):
        pass  # The next reconcile deletes the ended attempt's Job.
    elif edits.is_trained_and_finished(status):
        if not edits.reopen(plan.draft, observed.owner):
            _clean_up(plan, observed)
    elif status.phase == Phase.FAILED and is_retried:
        status.retries = 0
        plan.draft.restart(_SPEC_CHANGED)
    elif status.phase == Phase.FAILED:
        _clean_up(plan, observed)
    else:
        pinned = config.model_copy(update={"trainer_image": status.trainer_image or config.trainer_image})
        try:
            owner = with_defaults(observed.owner, status.defaults)
            _advance(plan, replace(observed, owner=owner), FineTuneJob.model_validate(owner), pinned)
        except ValidationError as error:
            _handle_invalid_spec(plan, observed, error)
        except JobError as error:
            _fail(plan, observed, error)
    lifetime.track_active_time(status, clock)
    lifetime.track_start_and_completion(status)
    return plan


def record_rejection(plan: Plan, kind: str, code: int, message: str) -> None:
    """Updates a plan's status after the API server has rejected a child: the job fails if it is invalid, else waits."""
    if code in (400, 422) and kind == "Job":
        detail = next((clearer for original, clearer in _REWORDINGS.items() if original in message), message)
        fields = "exportPod" if plan.status.export else "podTemplate and resources"
        cause = f"Kubernetes rejects the Job built from {fields}: {detail}"
        plan.draft.fail(Failure.because(Reason.INVALID_SPEC, cause))
        return
    cause = f"The {kind} cannot be created: {message}"
    if code == 409:
        cause += ", and belongs to something else"
    plan.draft.wait(pending.creation_error(cause))


def _fail(plan: Plan, observed: Observed, error: JobError) -> None:
    plan.create = []
    plan.delete = observed.jobs
    plan.draft.fail(Failure.of(error))


def _handle_invalid_spec(plan: Plan, observed: Observed, error: ValidationError) -> None:
    """Fails the job, unless it has an unknown field.

    The API server accepts such a field only if the CRD is newer than this operator, so the pods keep running.
    """
    if any(detail["type"] == "extra_forbidden" for detail in error.errors()):
        plan.draft.wait(JobError(Reason.OPERATOR_OUTDATED, explain(error, "; ")), scheduled=True)
    else:
        _fail(plan, observed, JobError(Reason.INVALID_SPEC, explain(error, "; ")))


def _clean_up(plan: Plan, observed: Observed) -> None:
    """Deletes what a finished job should not keep.

    Terminated pods stay, for their logs. One that keeps running, as with an injected container, would hold its GPUs.
    """
    clock = plan.clock
    if plan.status.phase == Phase.FAILED:
        _apply_termination_message(plan, observed, plan.status.restarts)
    if lifetime.has_expired(observed.owner, plan.status, clock):
        plan.delete = [observed.owner]
        return
    if any(not is_gone(pod, clock) and not is_deleting(pod) for pod in observed.pods):
        finished_at = condition_of(observed.owner, "Finished")["lastTransitionTime"]
        if clock.passed(finished_at, SECONDS_TO_EXIT):
            plan.delete = observed.jobs
            return
    # A Job with a lost pod would hold a queue's quota, and a queued Job would be admitted again.
    lost = {names.attempt_of(pod) for pod in observed.pods if is_lost(pod, clock)}
    plan.delete = [job for job in observed.jobs if kueue.is_queued(job) or names.attempt_of(job) in lost]


def _apply_stage_report(plan: Plan, pods: list[Object]) -> None:
    """Copies what pod 0's stage container found into the status, unless the status has newer figures.

    The previous attempt may have stored more, or less, than it reported.
    """
    if not pods or index_of(pods[0]) != 0:
        return
    outcome = outcome_of(pods[0], "stage")
    if outcome is None:
        return
    status = plan.status
    if outcome.failure:
        status.planned_disk_bytes = outcome.report.planned_disk_bytes or status.planned_disk_bytes
        return
    stored_step = outcome.report.checkpoint.step if outcome.report.checkpoint else 0
    is_starting = status.phase in (Phase.PENDING, Phase.RESTARTING, Phase.STAGING)
    if is_starting or status.progress is None or stored_step > (status.highest_checkpoint_step or 0):
        plan.draft.apply_report(outcome.report)


def _apply_termination_message(plan: Plan, observed: Observed, attempt: int) -> bool:
    """Copies where an attempt's pod 0 or export pod stopped into the status. Returns whether there was a message."""
    if attempt < (plan.status.first_attempt_at_length or 0):
        return False
    for pod in (*observed.pods, *observed.deleted_pods):
        if not handover.belongs(pod, attempt, plan.status) or index_of(pod) != 0:
            continue
        outcome = outcome_of(pod, main_container(pod))
        if outcome is None:
            continue
        if outcome.report.progress:
            outcome.report.progress.eta_seconds = None
        if plan.status.export:
            plan.draft.apply_export_report(outcome.report, Export.of(outcome.export) if outcome.export else None)
        else:
            plan.draft.apply_report(outcome.report)
        return True
    return False


def _current_children(observed: Observed, status: Status) -> tuple[Object | None, list[Object]]:
    """Returns the current Job, if it exists, and its pods by index."""
    jobs = [child for child in observed.jobs if handover.belongs(child, status.restarts, status)]
    pods = [pod for pod in observed.pods if handover.belongs(pod, status.restarts, status)]
    return next(iter(jobs), None), sorted(pods, key=index_of)


def _apply_reports(plan: Plan, observed: Observed) -> None:
    """Copies what the current pods have reported into the status, which may end training."""
    draft = plan.draft
    status = plan.status
    batch_job, pods = _current_children(observed, status)
    if batch_job:
        edits.note_settings(status, batch_job)
    elif status.artifact:  # The job has been reopened, and its earlier pods have nothing more to say.
        return
    _apply_stage_report(plan, pods)
    terminated = _apply_termination_message(plan, observed, status.restarts if batch_job else status.restarts - 1)
    report = None if terminated else observed.report
    if status.export:
        if report and pods:
            draft.apply_export_report(report, report.export)
        return
    if report:
        draft.apply_report(report)
    export = handover.requested(observed, status.restarts)
    if export:
        draft.hand_over(export)


def _obsolete_jobs(observed: Observed, status: Status, clock: Clock) -> list[Object]:
    """Returns the Jobs to delete: all but the current one, and those that are kept for their logs."""
    current, pods = _current_children(observed, status)
    earlier_pods = [pod for pod in observed.pods if pod not in pods]
    kept = [current, handover.training_job_to_keep(observed, status, clock)]
    for is_export in (False, True):
        crashed = attempt_to_keep([pod for pod in earlier_pods if names.is_export(pod) == is_export], clock)
        kept += [job for job in observed.jobs if (names.attempt_of(job), names.is_export(job)) == (crashed, is_export)]
    return [job for job in observed.jobs if job not in kept]


def _first_pods_of(jobs: list[Object], pods: list[Object]) -> list[Object]:
    """Returns pod 0 of each of the Jobs, if it has started."""
    wanted = {(names.attempt_of(job), names.is_export(job)) for job in jobs}
    first_pods = [pod for pod in pods if index_of(pod) == 0 and has_started(pod)]
    return [pod for pod in first_pods if (names.attempt_of(pod), names.is_export(pod)) in wanted]


def _digest(job: FineTuneJob, status: Status, config: Config) -> str:
    """Returns the digest that the current Job should have."""
    if status.export:
        return children.export_digest(job.spec, config)
    return children.spec_digest(job.spec, config)


def _advance(plan: Plan, observed: Observed, job: FineTuneJob, config: Config) -> None:
    """Plans the next move of a job that has not finished."""
    draft = plan.draft
    status = plan.status
    run = job.spec.run
    if any(map(has_started, _current_children(observed, status)[1])):
        status.trainer_image = config.trainer_image
    _apply_reports(plan, observed)
    status.score = headline(job.spec, status.scores or {})
    retry.reset_on_progress(status)
    batch_job, pods = _current_children(observed, status)
    plan.delete = _obsolete_jobs(observed, status, plan.clock)

    if status.artifact and edits.is_current(status, observed.owner):
        draft.succeed(status.artifact.uri)
        return
    if run.suspend:
        plan.save_logs = _first_pods_of(plan.delete, observed.pods)
        freed = all(is_gone(pod, plan.clock) for pod in observed.pods)
        draft.suspend(ends_attempt=batch_job is not None, freed=freed)
        return
    draft.resume()
    lifetime.check_deadline(status, run, plan.clock)
    if status.export and job.spec.export_pod_choice == "never":
        status.export = None
        draft.restart(_SPEC_CHANGED)
    elif batch_job is None:
        _begin_attempt(plan, observed, job, config, pods)
    elif batch_job["metadata"]["annotations"][names.DIGEST_ANNOTATION] != _digest(job, status, config):
        draft.restart(_SPEC_CHANGED)  # Checked before any failure, which this edit may fix.
    else:
        _follow_attempt(plan, observed, run, batch_job, pods)


def _begin_attempt(plan: Plan, observed: Observed, job: FineTuneJob, config: Config, pods: list[Object]) -> None:
    """Creates the current attempt's Job, once the earlier pods are gone and the backoff is over."""
    draft = plan.draft
    status = plan.status
    if pods or status.holds("Scheduled"):  # This attempt had a Job, and someone has deleted it.
        retry.end_attempt(draft, first_cause({}, pods) or _JOB_DELETED, job.spec.run, plan.clock)
        return
    if draft.edited or (status.retry_at and plan.clock.passed(status.retry_at)):
        status.retry_at = None
    if not all(is_gone(pod, plan.clock) for pod in observed.pods):
        return
    # Checked only once the pods are gone, because they store a checkpoint while they stop.
    failure = retry.max_restarts_failure(status, job.spec.run)
    if failure:
        draft.fail(failure)
        return
    if status.retry_at:
        return
    if status.export:
        batch_job = children.export_job(observed.owner, job, status.restarts, status.export, config)
    else:
        batch_job = children.batch_job(observed.owner, job, status.restarts, config)
    if not status.artifact:  # An earlier result stays until this Job is seen to exist.
        edits.note_settings(status, batch_job)
    shared = children.shared_children(observed.owner, config)
    missing = [child for child in shared if child["kind"] not in observed.shared_kinds]
    plan.create = [*missing, batch_job]
    if kueue.is_queued(batch_job):
        draft.wait(kueue.waiting_cause(batch_job))
    else:
        draft.await_pods()


def _follow_attempt(plan: Plan, observed: Observed, run: Run, batch_job: Object, pods: list[Object]) -> None:
    """Ends the current attempt if it has failed, was evicted or has timed out, and otherwise updates the phase."""
    draft = plan.draft
    clock = plan.clock
    pending.check_sidecars(pods)
    cause = first_cause(batch_job, pods)
    if kueue.is_queued(batch_job) and (pods or plan.status.holds("Scheduled")):
        # Kueue has evicted the Job. Readmitting it would start a second gang under the first one's name.
        if cause is None or cause.retry == Retry.FREE:
            cause = kueue.eviction(plan.status, pods)
        retry.end_attempt(draft, cause, run, clock)
    elif cause:
        if not awaits_node_status(cause, pods, clock):
            retry.end_attempt(draft, cause, run, clock)
    elif kueue.queue_changed(batch_job, observed.owner):
        draft.restart(_SPEC_CHANGED)
    elif kueue.is_queued(batch_job):
        draft.wait(kueue.waiting_cause(batch_job))
    else:
        _update_phase(draft, batch_job, pods, observed.warnings)
        timeout = timeouts.expired(batch_job, pods, observed, plan.status, run, clock)
        if timeout:
            retry.end_attempt(draft, timeout, run, clock)


def _update_phase(draft: StatusDraft, batch_job: Object, pods: list[Object], warnings: list[Object]) -> None:
    nodes = batch_job["spec"]["completions"]
    progress = draft.status.progress
    scheduled = sum(map(is_scheduled, pods)) == nodes
    if scheduled:
        draft.set("Scheduled", True, Milestone.PODS_SCHEDULED, "Every pod has a node.")
    error = pending.pending_cause(batch_job, pods, warnings)
    if error:
        draft.wait(error, scheduled)
    elif not scheduled or not all(map(has_started, pods)):
        draft.await_pods(scheduled)
    elif draft.status.export:
        message = "Converting, checking and storing the result, in a pod without GPUs."
        draft.enter(Phase.PUBLISHING, Milestone.EXPORTING, message)
    elif any(state_of(pod, "trainer", "waiting") is not None for pod in pods):
        draft.enter(Phase.STAGING, Milestone.STAGING, "Fetching and checking the data and the model.")
    elif progress and progress.scoring_percent is not None:
        whose = "result" if progress.step else "base"
        draft.enter(Phase.TRAINING, Milestone.SCORING, f"Generating and grading the {whose}'s answers.")
    elif progress and progress.step == progress.total_steps:
        draft.enter(Phase.PUBLISHING, Milestone.PUBLISHING, "Converting, checking and storing the result.")
    elif progress and progress.reference_percent is not None:
        draft.enter(Phase.TRAINING, Milestone.TRAINING, "Computing the reference's log-probabilities, before step 1.")
    else:
        noun = "pods" if nodes > 1 else "pod"
        draft.enter(Phase.TRAINING, Milestone.TRAINING, f"Training on {nodes} {noun}.")
