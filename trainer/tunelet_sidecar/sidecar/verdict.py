"""Gathers a result's scores, and raises `GateFailed` if they miss `evaluation.gate`."""

import shutil
from pathlib import Path

from tunelet_api.gate import missed_thresholds, regression_notice
from tunelet_api.reasons import JobError, Reason
from tunelet_api.scores import Scores, decode_scores, encode_scores
from tunelet_api.spec import Spec
from tunelet_api.stored import (
    EXPORTS,
    FINAL,
    PREDICTIONS,
    PREVIOUS,
    REJECTED,
    SCORED_WITH,
    SCORES,
    SCORES_FILE,
    Manifest,
    step_folder,
)
from tunelet_pod.process import log
from tunelet_sidecar.output.reader import OutputReader
from tunelet_sidecar.output.scores import final_scores, has_other_graders, scored_with, validation_scores

_SCORE_AGAIN = "Use `tunelet eval` or, while its checkpoints exist, set output.overwrite to score it again"


def gather_scores(output: OutputReader, spec: Spec, metrics: bytes, step: int, last_step: int, target: Path) -> Scores:
    """Returns all scores of `step`. It fills `target` with scores.json, if there are any, and predictions.jsonl."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    scores: Scores = {}
    if spec.graders:
        record = scored_with(output, spec)
        if record is None or record.step != step:
            raise JobError(Reason.SCORES_OUTDATED, f"Step {step} has not been scored with these graders")
        output.fetch(SCORES, output.required_manifest(SCORES), [SCORES_FILE, PREDICTIONS, SCORED_WITH], target)
        scores = decode_scores((target / SCORES_FILE).read_bytes())
    scores |= validation_scores(output, metrics, step, last_step)
    if scores:
        (target / SCORES_FILE).write_bytes(encode_scores(scores))
    return scores


def log_scores(scores: Scores) -> None:
    """Logs each score, and warns if the result is worse than its base."""
    for metric, score in scores.items():
        base = "" if score.base is None else f"base {score.base:.4g}, "
        has_interval = score.low is not None and score.high is not None
        interval = f" (95% interval of the change: {score.low:+.3g} to {score.high:+.3g})" if has_interval else ""
        log.info("%s: %stuned %.4g%s", metric, base, score.tuned, interval)
    regression = regression_notice(scores)
    if regression:
        log.warning("%s", regression)


def rejection(output: OutputReader, spec: Spec, scores: Scores, step: int) -> JobError | None:
    """Returns the error for a result that fails the gate."""
    missed = missed_thresholds(spec, scores)
    if not missed:
        return None
    where = f"It is in {output.store.uri(step_folder(EXPORTS, step))}, and its scores are in {REJECTED}/"
    earlier = list(output.steps(PREVIOUS))
    if earlier:
        where += f". The result that was released before is in {step_folder(PREVIOUS, earlier[-1])}/"
    cause = f"Step {step} is not released: {'; '.join(missed)}. {where}"
    return JobError(Reason.GATE_FAILED, cause)


def judge_final(output: OutputReader, spec: Spec, final: Manifest) -> None:
    """Raises if a finished job's result misses the gate as it is now. A server may be loading it, so it stays."""
    scores = final_scores(output, final)
    advice = ""
    if has_other_graders(output, spec):  # Then a score under a grader's name is not that grader's.
        for grader in spec.graders:
            scores.pop(grader.metric, None)
        advice = f". Its graders or test data were others. {_SCORE_AGAIN}"
    missed = missed_thresholds(spec, scores)
    if missed:
        released = f"{output.store.uri(FINAL)} was released under an earlier gate, and is left as it is{advice}"
        raise JobError(Reason.GATE_FAILED, f"Nothing more is published: {'; '.join(missed)}. {released}")


def final_notices(output: OutputReader, spec: Spec, scores: Scores) -> list[str]:
    """Returns what to say about the scores of a job that had finished before."""
    regression = regression_notice(scores)
    notices = [regression] if regression else []
    if has_other_graders(output, spec):
        notices.append(f"{FINAL}/ was released before these graders were set. {_SCORE_AGAIN}")
    return notices
