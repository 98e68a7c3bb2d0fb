"""What a pod sends the operator: a `Report` at /status while it runs, an `Outcome` as its termination message."""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Final, Self

from pydantic import AfterValidator, ConfigDict
from pydantic_core import from_json

from tunelet_api.reasons import JobError, Reason, Retry
from tunelet_api.schema import Record
from tunelet_api.scores import Scores
from tunelet_api.stored import ExportSize, StepMetrics, best_of

STATUS_PORT: Final = 8470
_CURVE_POINTS = 40
_MAX_NOTICES = 8
# C0 and C1, the line and paragraph separators, and those that change the direction of text.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Escapes control characters, so that a user's text can neither drive a terminal nor forge a log line."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


Printable = Annotated[str, AfterValidator(escape_controls)]


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def loss_curve(sums: Sequence[float]) -> list[float]:
    """Returns the mean loss in up to 40 equal intervals. `sums[k]` is the sum of the first k steps' losses."""
    steps = len(sums) - 1
    bounds = sorted({steps * point // _CURVE_POINTS for point in range(_CURVE_POINTS + 1)})
    means = ((sums[end] - sums[start]) / (end - start) for start, end in pairwise(bounds))
    return [float(f"{mean:.3g}") for mean in means]


def shortened(notices: Sequence[str]) -> list[str]:
    """Truncates notices so that they fit into a pod's termination message."""
    if len(notices) > _MAX_NOTICES:
        notices = [*notices[: _MAX_NOTICES - 1], "More notices are in the log of the first pod"]
    return [escape_controls(notice).encode("ascii", "backslashreplace").decode()[:200] for notice in notices]


class Progress(Record):
    """How far training is, and its latest metrics."""

    model_config = ConfigDict(allow_inf_nan=False)  # The API server would reject a status with NaN or infinity.

    step: int
    """Optimizer steps done."""
    total_steps: int
    """Optimizer steps in the whole job. Early stopping lowers it to the step at which training has ended."""
    percent: int
    """Percentage of the steps that are done."""
    loss: float | None = None
    """Mean loss in the last step: per trained token or, in preference tuning, per pair or labelled answer."""
    eval_loss: float | None = None
    """The same loss of the validation data, at its last evaluation."""
    best_eval_loss: float | None = None
    """The lowest `evalLoss` so far."""
    best_step: int | None = None
    """The step with the lowest `evalLoss`."""
    exact_match: float | None = None
    """With `evaluation.exactMatch`, the fraction of correct answers at the last evaluation."""
    reward_accuracy: float | None = None
    """In preference tuning, the fraction of the last step's preferences that the model's rewards agree with."""
    reward_margin: float | None = None
    """In preference tuning, the last step's mean reward of the chosen answers, less that of the rejected ones."""
    eval_reward_accuracy: float | None = None
    """`rewardAccuracy` of the validation data, at its last evaluation."""
    eval_reward_margin: float | None = None
    """`rewardMargin` of the validation data, at its last evaluation."""
    reference_percent: int | None = None
    """Before step 1 of DPO, IPO and KTO, the percentage of the reference's log-probabilities that are computed."""
    scoring_percent: int | None = None
    """While the base or the result generates answers for the graders, the percentage that is done."""
    tokens_per_second: int | None = None
    """Throughput without padding, summed over all ranks and averaged over the last 20 steps."""
    eta_seconds: int | None = None
    """Time left at the speed of the last 20 steps."""
    loss_curve: list[float] | None = None
    """The mean loss in each of up to 40 equal intervals of the steps that are done."""
    peak_memory_bytes: int | None = None
    """Peak memory of rank 0: GPU memory if it has a GPU, else resident host memory."""

    @classmethod
    def at(cls, step: int, total_steps: int, loss: float | None) -> Self:
        """Returns the progress at a step, with only its loss."""
        return cls(step=step, total_steps=total_steps, percent=100 * step // total_steps, loss=_rounded(loss))

    @classmethod
    def after(cls, history: Sequence[StepMetrics], total_steps: int) -> Self:
        """Returns the progress after `history`, which has at least the last step and all evaluated steps."""
        if not history:
            return cls.at(0, total_steps, None)
        last = history[-1]
        progress = cls.at(last.step, total_steps, last.loss)
        progress.reward_accuracy = _rounded(last.of_objective("rewardAccuracy"))
        progress.reward_margin = _rounded(last.of_objective("rewardMargin"))
        has_every_step = len(history) == last.step
        if has_every_step:
            progress.loss_curve = loss_curve([0, *accumulate(metrics.loss for metrics in history)])
        best = best_of(history)
        if best:
            last_evaluated = next(metrics for metrics in reversed(history) if metrics.eval_loss is not None)
            progress.eval_loss = _rounded(last_evaluated.eval_loss)
            progress.exact_match = _rounded(last_evaluated.exact_match)
            progress.eval_reward_accuracy = _rounded(last_evaluated.of_objective("evalRewardAccuracy"))
            progress.eval_reward_margin = _rounded(last_evaluated.of_objective("evalRewardMargin"))
            progress.best_eval_loss = _rounded(best.eval_loss)
            progress.best_step = best.step
        return progress


class SourceCounts(Record):
    """What one of `data.sources` adds to an epoch."""

    rows: int
    """Rows read."""
    usable: int
    """Rows that are neither skipped nor dropped, those held out for validation included."""
    examples: int
    """Its examples in an epoch, after `repeat`."""
    trained_tokens: int
    """The tokens of those examples that count in the loss."""


class DataCounts(Record):
    """How many rows were read, and what became of them."""

    rows: int
    """Rows read."""
    examples: int
    """Examples in an epoch: the rows that are trained on, each as often as its source repeats it."""
    truncated: int
    """Examples truncated to `data.maxLength`, or to the model's context length."""
    dropped: int
    """Rows left out: overlong, without a token to train, or a pair of equal answers."""
    validation_examples: int | None = None
    """Rows that are evaluated on. The other counts include the files of `data.validation` too."""
    skipped: int | None = None
    """With `data.onBadRow: skip`, the bad rows that were left out."""
    sources: list[SourceCounts] | None = None
    """The counts of each of `data.sources`, in their order."""


class StoredCheckpoint(Record):
    """A checkpoint that is complete in the output."""

    step: int
    """The step after which it was saved."""
    uri: Printable
    """Its folder."""


class Artifact(Record):
    """The job's result."""

    uri: Printable
    """The folder `final/`."""
    digest: Printable
    """SHA-256 of its manifest.json, which holds the checksum of every file."""
    step: int | None = None
    """The step whose weights it holds."""


class Published(Record):
    """A folder that has been pushed to one of `output.publish`."""

    uri: Printable
    """Where it was pushed."""
    digest: Printable
    """The image's digest or, on the Hub, the commit."""


class Export(ExportSize):
    """A final export that an export pod makes, and how far it is."""

    task: Printable | None = None
    """What the pod is doing, such as `Converting step 120 to merged/`."""
    done_bytes: int | None = None
    """How many bytes of that task are done."""
    total_bytes: int | None = None
    """How many bytes that task has. For a conversion, it is an estimate."""

    @classmethod
    def of(cls, size: ExportSize) -> Self:
        """Returns an export of that size, with no task under way."""
        return cls(converted_bytes=size.converted_bytes, memory_bytes=size.memory_bytes, disk_bytes=size.disk_bytes)


class Facts(Record):
    """The part of a report that is copied unchanged into the job's status."""

    # In order of importance, since the kubelet may cut off the end of a termination message.
    artifact: Artifact | None = None
    """The result, once it is converted, checked and stored."""
    scores: Scores | None = None
    """Each metric of the base and of the result: the model in `final/`, or the one that the gate has rejected."""
    published: list[Published] | None = None
    """Those of `output.publish` that hold the result."""
    checkpoint: StoredCheckpoint | None = None
    """The newest complete checkpoint."""
    resumed_from_step: int | None = None
    """Step of the checkpoint that the current attempt started from; absent if it started from step 0."""
    progress: Progress | None = None
    """Training progress and metrics."""
    data: DataCounts | None = None
    """Counts of the rows that were read, used and dropped."""
    trainable_parameters: int | None = None
    """Number of trainable parameters."""
    planned_disk_bytes: int | None = None
    """The ephemeral storage that a pod may need."""
    notices: list[Printable] | None = None
    """Warnings about where the job does less than its settings suggest."""


class Failure(Record):
    """A reason with its message, as it travels from a pod to the job's status."""

    # Not a `Reason`, as a newer pod may report one that this operator lacks.
    reason: Printable
    message: Printable

    @classmethod
    def of(cls, error: JobError) -> Self:
        """Converts an error into a failure."""
        return cls(reason=error.reason.value, message=error.message)

    @classmethod
    def because(cls, reason: Reason, cause: str) -> Self:
        """Returns the failure whose message is `cause` followed by the reason's fix."""
        return cls.of(JobError(reason, cause))

    @property
    def retry(self) -> Retry:
        """The reason's retry class. An unknown reason counts as a crash."""
        return next((reason.retry for reason in Reason if reason == self.reason), Retry.COUNTED)


def root_cause(failures: Iterable[Failure]) -> Failure | None:
    """Returns the first failure that is not just an effect of another.

    A lost peer may be such an effect, and an orderly stop always is, so those two are chosen last.
    """
    priority: dict[str, int] = {Reason.PEER_LOST: 1, Reason.INTERRUPTED: 2}
    return min(failures, key=lambda failure: priority.get(failure.reason, 0), default=None)


class Report(Facts):
    """What a sidecar serves at /status."""

    export: Export | None = None
    """From a training pod: it has left the result to an export pod. From that pod: its progress."""
    storage_trouble: Failure | None = None
    """Why checkpoints are waiting to be uploaded, if they are."""
    awaits_peers: bool | None = None
    """Whether torchrun is still in the rendezvous, and has started no worker."""


class Outcome(Record):
    """What a container writes as its termination message."""

    failure: Failure | None = None
    export: Export | None = None
    """`report.export`, moved to the front, where the kubelet does not cut it off."""
    report: Report = Report()

    @classmethod
    def from_termination_message(cls, text: str) -> Self:
        """Parses a termination message, also a truncated one: the kubelet splits 12 KiB among a pod's containers.

        Raises ValueError if the text is not an outcome.
        """
        try:
            return cls.model_validate_json(text)
        except ValueError:
            parts = from_json(text, allow_partial="trailing-strings")
        if not isinstance(parts, dict) or not parts:
            raise ValueError("the termination message is not an outcome")
        name, last = parts.popitem()
        if name == "report" and isinstance(last, dict):
            parts[name] = dict(list(last.items())[:-1])  # Its last member may lack digits or fields.
        elif name == "failure" and isinstance(last, dict) and "message" in last:
            fix = next((reason.fix for reason in Reason if reason == last.get("reason")), "")
            parts[name] = last | {"message": f"{last['message']}... {fix}".rstrip()}
        return cls.model_validate(parts)
