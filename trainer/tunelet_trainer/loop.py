"""The training loop: steps, evaluations, checkpoints, and stopping."""

import gc
import math
import time
from collections.abc import Callable

import torch

from tunelet_api.early_stopping import Patience
from tunelet_api.reasons import JobError, Reason
from tunelet_api.scores import EVAL_LOSS, EVAL_REWARD_ACCURACY, EXACT_MATCH
from tunelet_api.spec import Spec
from tunelet_api.stored import Baseline, StepMetrics, best_of
from tunelet_data.chat.tokenizer import position_limit
from tunelet_data.example import Example
from tunelet_data.reference import Reference
from tunelet_data.sampler import is_due, step_examples, steps_per_epoch, trained_examples
from tunelet_data.token_store import Examples, open_examples
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir, write
from tunelet_trainer.checkpointer import Checkpointer
from tunelet_trainer.evaluation import evaluate
from tunelet_trainer.metrics import Recorder
from tunelet_trainer.micro_batch_size import ExampleTooLongError
from tunelet_trainer.objectives.base import evaluation_name
from tunelet_trainer.parallel import nccl
from tunelet_trainer.parallel.out_of_memory import AllRanksOutOfMemoryError
from tunelet_trainer.parallel.world import World
from tunelet_trainer.schedule import checkpoint_due, learning_rate
from tunelet_trainer.scoring import Scorer
from tunelet_trainer.step import TrainStep

_step_pre_hooks: list[Callable[["Trainer", int], object]] = []


def register_step_pre_hook(hook: Callable[["Trainer", int], object]) -> None:
    """Has `hook(trainer, step)` called in this process before every step, as for a profiler or a fault to inject."""
    _step_pre_hooks.append(hook)


def _longest_sample(examples: Examples, steps: int, spec: Spec) -> Example:
    """Returns the longest sequence that is trained on or, in preference tuning, the longest row."""
    used = trained_examples(len(examples), steps, spec)
    if spec.objective_type != "sft":
        return examples[used[examples.lengths[used].argmax()]]
    return max(examples[used[examples.longest[used].argmax()]].sequences(), key=len)


def _open_reference(work: WorkDir, train: Examples, validation: Examples | None) -> Reference:
    """Returns the reference's log-probabilities from the checkpoint or, for a new run, yet to be computed."""
    spec = work.job.spec
    positions = position_limit(work.staged.model_dir)
    max_length = min(spec.data.max_length, positions - bool(spec.graph_prefix)) if positions else spec.data.max_length
    reference = Reference(train, validation, work.staged.total_steps, spec, max_length)
    if work.staged.resume_step:
        reference.load(work.resume)
    return reference


def _load_train_step(work: WorkDir, world: World, longest: Example) -> TrainStep:
    """Loads the model. If the planner has chosen HSDP and the trial steps do not fit, loads it again without."""
    parallel = work.job.spec.parallel
    try:
        return TrainStep(work, world, longest)
    except (AllRanksOutOfMemoryError, ExampleTooLongError):
        chose_hybrid = parallel.strategy == "fsdp" and parallel.hybrid_shard is None and world.dims.dp_replicate > 1
        if not chose_hybrid:
            raise
    if world.rank == 0:
        log.warning("The job does not fit when sharded within a node. parallel.hybridShard: false skips that trial")
    gc.collect()
    torch.cuda.empty_cache()
    return TrainStep(work, world, longest, may_replicate=False)


class Trainer:
    """Runs a job's steps on one rank."""

    def __init__(self, work: WorkDir, world: World) -> None:
        self.work = work
        self.world = world
        self._spec = work.job.spec
        self._total_steps = work.staged.total_steps
        train, validation = open_examples(work)
        self._reference = _open_reference(work, train, validation) if self._spec.needs_reference else None
        self._examples = self._reference.train if self._reference else train
        self._validation = self._reference.validation if self._reference else validation
        self._steps_per_epoch = steps_per_epoch(len(train), self._spec.training)
        self.train_step = _load_train_step(work, world, _longest_sample(train, self._total_steps, self._spec))
        self._transport = nccl.transport() if world.size > 1 else None
        self._saved_at = time.monotonic()
        self._recorder: Recorder | None = None
        self._baseline = work.resumed_baseline()
        self._scorer = None
        if work.staged.needs_scores:
            self._scorer = Scorer(work, world, self.train_step, validation, self._record_scoring)
        self._early_stopping_notices: list[str] = []

    def run(self) -> None:
        """Trains to the end, or to the step at which any pod is asked to stop. Either way that step is saved."""
        if self.work.staged.resume_step and not self._complete_baseline():  # While the model is still that of step 0.
            return
        self.train_step.resume(self.work)
        self._checkpointer = Checkpointer(self.work, self.world, self.train_step, self._reference)
        try:
            self._run()
        except Exception:
            self._checkpointer.drain_after_failure()
            raise

    def _run(self) -> None:
        history = self._resumed_history()
        trainable = sum(parameter.shape.numel() for parameter in self.train_step.train_model.trainable.values())
        if self.world.rank == 0:
            self._log_setup(trainable)
        if self.world.is_local_rank_zero:
            self._recorder = Recorder(self.work, trainable, history, self._all_notices)
        if not history and not (self._compute_reference() and self._complete_baseline()):
            return
        best, stopped = self._train_steps(history)
        self._checkpointer.check(wait=True)
        if self._scorer and not stopped:
            step = best.step if best and self._spec.evaluation.keep_best else self._total_steps
            self._scorer.score_result(self._baseline, step, is_last_step=step == self._total_steps)

    def _train_steps(self, history: list[StepMetrics]) -> tuple[StepMetrics | None, bool]:
        """Trains the steps that are left. Returns the best step's metrics, and whether the job was asked to stop."""
        best = best_of(history)
        patience = Patience(self._spec.evaluation.early_stopping, self._baseline, history)
        self._saved_at = time.monotonic()
        step = self.work.staged.resume_step
        while step < self._total_steps:
            step += 1
            for hook in _step_pre_hooks:
                hook(self, step)
            metrics = self._train(step)
            # An evaluation that may be the last must be in that step's checkpoint.
            self._evaluate(metrics, interruptible=step < self._total_steps and patience.left > 1)
            patience.record(metrics)
            if patience.has_run_out and step < self._total_steps:
                self._stop_early(patience.notice(step, self._total_steps), step)
            if self._recorder:
                self._recorder.record(metrics, self._total_steps)
            best = best_of([best, metrics] if best else [metrics])
            stops = self._checkpoint(step, is_best=self._spec.evaluation.keep_best and best is metrics)
            if stops:
                return best, True
            self._prepare_checkpoint(step + 1, metrics.seconds)
        return best, False

    def _stop_early(self, notice: str, step: int) -> None:
        self._total_steps = step
        self._early_stopping_notices = [notice]
        if self.world.rank == 0:
            log.info("%s", notice)

    def _compute_reference(self) -> bool:
        """Runs the untrained model over the data, if the objective needs that. Returns False if it was stopped."""
        for percent in self._reference.compute(self.train_step.log_probs_of) if self._reference else ():
            if self._recorder:
                self._recorder.record_reference(percent)
            if percent < 100 and self.world.any_rank(self.work.stop_requested()):
                return False
        return True

    def _record_scoring(self, percent: int | None) -> None:
        if self._recorder:
            self._recorder.record_scoring(percent)

    def _complete_baseline(self) -> bool:
        """Scores step 0, as far as no checkpoint has that already. Returns False if the job was stopped."""
        baseline = self._baseline
        if self._validation and not baseline.metrics and self._has_starting_weights():
            result = evaluate(self._validation, self.train_step, self.world, self.work.stop_requested)
            if result is None:
                return False
            if not math.isfinite(result.loss):
                raise JobError(Reason.NON_FINITE_LOSS, f"Before step 1 the validation loss is {result.loss}")
            baseline.metrics = {EVAL_LOSS: result.loss, EXACT_MATCH: result.exact_match}
            accuracy = result.metrics.get("rewardAccuracy")
            if accuracy is not None and not self._reference:  # Against itself, the model ties on every pair.
                baseline.metrics[EVAL_REWARD_ACCURACY] = accuracy
            if self.world.rank == 0:
                log.info("before step 1 evalLoss %.4f", result.loss)
        if self._scorer and not self._scorer.add_answers(baseline):
            return False
        if self.world.rank == 0 and baseline != Baseline():
            write(self.work.baseline, baseline)
        return True

    def _has_starting_weights(self) -> bool:
        """Whether the model was loaded as it was at step 0. To resume, only a job with graders reads `initFrom`."""
        prefix = self._spec.graph_prefix
        is_initialized = self._spec.lora.init_from or (prefix and prefix.init_from)
        return not (is_initialized and self.work.staged.resume_step) or bool(self._spec.graders)

    def _resumed_history(self) -> list[StepMetrics]:
        history = self.work.resumed_metrics(self.work.staged.resume_step)
        if history and history[-1].eval_loss is None:  # A stop may have cut its evaluation short.
            self._evaluate(history[-1], interruptible=False)
        return history

    def _train(self, step: int) -> StepMetrics:
        started = time.perf_counter()
        examples = [self._examples[index] for index in step_examples(step, len(self._examples), self._spec)]
        lr = learning_rate(step, self._total_steps, self._spec.training)
        result = self.train_step.train(step, examples, lr)
        # DeepSpeed returns -1 for a norm that is not finite.
        if not math.isfinite(result.loss + result.grad_norm) or result.grad_norm < 0:
            message = f"At step {step} the loss is {result.loss} and the gradient norm {result.grad_norm}"
            raise JobError(Reason.NON_FINITE_LOSS, message)
        metrics = StepMetrics(
            step=step,
            loss=result.loss,
            grad_norm=result.grad_norm,
            learning_rate=lr,
            tokens=sum(map(len, examples)),
            supervised_tokens=sum(int(example.loss_mask.sum()) for example in examples),
            seconds=time.perf_counter() - started,
        )
        for name, value in result.metrics.items():
            setattr(metrics, name, value)
        return metrics

    def _evaluate(self, metrics: StepMetrics, interruptible: bool) -> None:
        """Adds the validation scores to a step's metrics, if an evaluation is due."""
        step = metrics.step
        settings = self._spec.evaluation
        due = step == self._total_steps or is_due(step, self._steps_per_epoch, settings)
        if self._validation is None or not due:
            return

        def must_stop() -> bool:
            return interruptible and self.work.stop_requested()

        result = evaluate(self._validation, self.train_step, self.world, must_stop)
        if result is None:
            return
        if not math.isfinite(result.loss):
            raise JobError(Reason.NON_FINITE_LOSS, f"After step {step} the validation loss is {result.loss}")
        metrics.eval_loss = result.loss
        metrics.exact_match = result.exact_match if settings.exact_match else None
        for name, value in result.metrics.items():
            setattr(metrics, evaluation_name(name), value)

    def _checkpoint_due(self, step: int, in_seconds: float = 0) -> bool:
        if step == 1 and self._reference:  # So that a failure does not lose the reference's log-probabilities.
            return True
        since_last = time.monotonic() - self._saved_at + in_seconds
        return checkpoint_due(step, self._steps_per_epoch, since_last, self._spec.checkpoint)

    def _checkpoint(self, step: int, is_best: bool) -> bool:
        """Saves a checkpoint if the ranks agree that one is needed. Returns whether any was asked to stop.

        A periodic checkpoint is skipped while uploads lag. The best step and the last never are.
        """
        checkpointer = self._checkpointer
        due = self._checkpoint_due(step)
        checkpointer.check(wait=due or is_best)  # Whether uploads lag shows once the last checkpoint is written.
        uploads_lag = self.world.is_local_rank_zero and self.work.outbox_is_full()
        stops, due, uploads_lag = self.world.any_rank_each(self.work.stop_requested(), due, uploads_lag)
        is_last = stops or step == self._total_steps
        if is_last or is_best or (due and not uploads_lag):
            checkpointer.save(step, supersedes=is_best, is_last=is_last)
            self._saved_at = time.monotonic()
        if is_last or not uploads_lag:
            checkpointer.release()
        return stops

    def _prepare_checkpoint(self, next_step: int, step_seconds: float) -> None:
        """Has the host buffer allocated one step before the first checkpoint that needs it."""
        if next_step < self._total_steps and self._checkpoint_due(next_step, in_seconds=2 * step_seconds):
            self._checkpointer.prepare()

    def _log_setup(self, trainable: int) -> None:
        model = self.train_step.train_model
        dtype = str(model.dtype).removeprefix("torch.")
        layout = f"{self._spec.parallel.name}, world size {self.world.size}, {model.device.type}, {dtype}"
        examples = f"{len(self._examples):,} examples"
        if self._validation:
            examples += f", {len(self._validation):,} to validate"
        log.info("Training %s parameters on %s (%s)", f"{trainable:,}", examples, layout)
        log.info("Objective: %s", type(self.train_step.objective).__name__)
        for line in self.train_step.kernels.log_lines:
            log.info("%s", line)
        log.info("Micro-batches have up to %s tokens", f"{self.train_step.batcher.max_tokens:,}")
        if self._transport:
            log.info("%s", self._transport.describe(self._spec.parallel.nodes))
        for notice in self._notices():
            log.warning("%s", notice)

    def _notices(self) -> list[str]:
        notices = [*self.train_step.kernels.notices, *self.train_step.batcher.notices]
        if self._transport:
            notices += self._transport.notices(self._spec.parallel.nodes)
        return notices

    def _all_notices(self) -> list[str]:
        """Adds those that are logged as they arise."""
        return [*self._early_stopping_notices, *self._notices(), *(self._scorer.notices if self._scorer else ())]
