"""From what is observed to what should be, with no I/O.

`status.restarts` is the number of the current attempt. An attempt ends by raising that number, and only a later pass
deletes its Job, so the operator may die between any two writes without losing a cause or counting one twice.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from pydantic import ValidationError

from tunelet_api.reasons import JobError, Milestone, Reason, Retry
from tunelet_api.report import Failure
from tunelet_api.schema import explain
from tunelet_api.spec import FineTuneJob
from tunelet_api.status import Phase, Status
from tunelet_operator import children, names
from tunelet_operator.config import Config
from tunelet_operator.endings import first_cause, is_gone
from tunelet_operator.names import Object
from tunelet_operator.observed import Observed, condition_of, has_started, index_of, outcome_of, state_of
from tunelet_operator.obstacles import obstacle
from tunelet_operator.status import StatusDraft, timestamp

_EDITED = Failure.because(Reason.SPEC_CHANGED, "The settings have changed")
_MOSTLY_IMMUTABLE = (
    Reason.ADAPTER_INVALID,
    Reason.DATA_INVALID,
    Reason.DATA_NOT_FOUND,
    Reason.EMBEDDINGS_INVALID,
    Reason.MODEL_INVALID,
    Reason.MODEL_NOT_FOUND,
    Reason.NON_FINITE_LOSS,
    Reason.OUTPUT_IN_USE,
)
_ENDED = (Phase.SUCCEEDED, Phase.FAILED)
_TIME_TO_END = timedelta(minutes=2)


@dataclass
class Plan:
    draft: StatusDraft
    create: list[Object] = field(default_factory=list)
    delete: list[Object] = field(default_factory=list)
    settled: bool = False
    """Only an edit can change this job."""

    @property
    def status(self) -> Status:
        return self.draft.status


def decide(seen: Observed, config: Config) -> Plan:
    plan = Plan(StatusDraft(seen.owner, seen.now))
    status = plan.status
    if status.phase == Phase.FAILED and plan.draft.edited:
        status.retries = 0
        plan.draft.restart(_EDITED)
    elif status.phase in _ENDED:
        _free_pods(plan, seen)
    else:
        pinned = config.model_copy(update={"trainer_image": status.trainer_image or config.trainer_image})
        try:
            _advance(plan, seen, _parse(seen.owner), pinned)
        except JobError as error:
            plan.create, plan.delete = [], seen.jobs
            plan.draft.fail(Failure.of(error))
    plan.settled = status.phase in _ENDED and all(is_gone(pod, seen.now) for pod in seen.pods)
    return plan


def refused(plan: Plan, kind: str, code: int, message: str) -> None:
    """The API server would not create a child."""
    if code in (400, 422):
        cause = f"Kubernetes refuses what podTemplate and resources make of the {kind}: {message}"
        plan.draft.fail(Failure.because(Reason.INVALID_SPEC, cause))
    else:
        _wait(plan.draft, JobError(Reason.CREATION_REFUSED, f"The {kind} cannot be created: {message}"))


def _parse(owner: Object) -> FineTuneJob:
    try:
        return FineTuneJob.model_validate(owner)
    except ValidationError as error:
        raise JobError(Reason.INVALID_SPEC, explain(error)) from None


def _free_pods(plan: Plan, seen: Observed) -> None:
    """Pods that have ended stay for their logs. One that runs on, as with an injected container, holds its GPUs."""
    since = datetime.fromisoformat(condition_of(seen.owner, "Finished")["lastTransitionTime"])
    running = (pod for pod in seen.pods if not is_gone(pod, seen.now) and "deletionTimestamp" not in pod["metadata"])
    if seen.now > since + _TIME_TO_END and any(running):
        plan.delete = seen.jobs


def _advance(plan: Plan, seen: Observed, job: FineTuneJob, config: Config) -> None:
    draft, status = plan.draft, plan.status
    if not seen.has_service:
        plan.create.append(children.service(seen.owner))
    current = next((child for child in seen.jobs if names.is_of_attempt(child, status.restarts)), None)
    pods = sorted((pod for pod in seen.pods if names.is_of_attempt(pod, status.restarts)), key=index_of)
    plan.delete = [child for child in seen.jobs if child is not current]

    outcome = outcome_of(pods[0], "trainer") if pods and index_of(pods[0]) == 0 else None
    if report := outcome.report if outcome else seen.report:
        draft.absorb(report)
    if any(map(has_started, pods)):
        status.trainer_image = config.trainer_image
    digest = children.spec_digest(job.spec, config)
    if status.artifact:
        draft.succeed(status.artifact.uri)
    elif current and current["metadata"]["annotations"][names.DIGEST_ANNOTATION] != digest:
        draft.restart(_EDITED)  # Before a failure, which this edit may be the cure for.
    elif cause := first_cause(current or {}, pods):
        _end_attempt(draft, cause, job.spec.run.backoff_limit, seen.now)
    elif current is None:
        _begin_attempt(plan, seen, job, config)
    else:
        _describe_attempt(draft, current, pods, seen.warnings)


def _end_attempt(draft: StatusDraft, cause: Failure, backoff_limit: int, now: datetime) -> None:
    status = draft.status
    if cause.reason in _MOSTLY_IMMUTABLE:
        message = f"{cause.message} To change an immutable field, delete the job and apply it again."
        draft.fail(Failure(reason=cause.reason, message=message))
    elif cause.retry == Retry.NEVER:
        draft.fail(cause)
    elif cause.retry == Retry.FREE:
        draft.restart(cause)
    elif status.retries >= backoff_limit:
        message = f"{cause.message} No retry is left (run.backoffLimit is {backoff_limit})."
        draft.fail(Failure(reason=cause.reason, message=message))
    else:
        status.retry_at = timestamp(now + timedelta(seconds=min(10 * 3 ** min(status.retries, 4), 600)))
        status.retries += 1
        draft.restart(cause)


def _begin_attempt(plan: Plan, seen: Observed, job: FineTuneJob, config: Config) -> None:
    status = plan.status
    if status.retry_at and timestamp(seen.now) < status.retry_at:
        return
    if not all(is_gone(pod, seen.now) for pod in seen.pods):
        return
    status.retry_at = None
    plan.create.append(children.batch_job(seen.owner, job, status.restarts, config))
    _await_pods(plan.draft)


def _await_pods(draft: StatusDraft, scheduled: bool = False) -> None:
    if not scheduled:
        draft.set("Scheduled", False, Milestone.PODS_PENDING, "Waiting for the pods to be scheduled.")
    if draft.status.phase != Phase.RESTARTING:  # Which keeps showing why it restarts.
        draft.enter(Phase.PENDING, Milestone.PODS_PENDING, "Waiting for the pods to start.")


def _wait(draft: StatusDraft, error: JobError, scheduled: bool = False) -> None:
    if not scheduled:
        draft.set("Scheduled", False, error.reason, error.message)
    draft.enter(Phase.PENDING, error.reason, error.message)


def _describe_attempt(draft: StatusDraft, job: Object, pods: list[Object], warnings: list[Object]) -> None:
    nodes, progress = job["spec"]["completions"], draft.status.progress
    scheduled = sum(condition_of(pod, "PodScheduled").get("status") == "True" for pod in pods) == nodes
    if scheduled:
        draft.set("Scheduled", True, Milestone.PODS_SCHEDULED, "Every pod has a node.")
    if error := obstacle(job, pods, warnings):
        _wait(draft, error, scheduled)
    elif not scheduled or not all(map(has_started, pods)):
        _await_pods(draft, scheduled)
    elif any(state_of(pod, "trainer", "waiting") is not None for pod in pods):
        draft.enter(Phase.STAGING, Milestone.STAGING, "Fetching and checking the data and the model.")
    elif progress and progress.step == progress.total_steps:
        draft.enter(Phase.PUBLISHING, Milestone.PUBLISHING, "Converting, checking and storing the result.")
    else:
        draft.enter(Phase.TRAINING, Milestone.TRAINING, f"Training on {nodes} pod{'s' * (nodes > 1)}.")
