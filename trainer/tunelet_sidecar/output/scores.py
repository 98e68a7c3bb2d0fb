"""`scores/`, where the graded answers wait for the gate, and the scores that stand in `final/` or `rejected/`.

The trainer writes `scores/` after the last checkpoint. So the gate can be judged again, and by a pod without GPUs.
"""

from tunelet_api.scores import Score, Scores, decode_scores, settings_digest, validation_metrics
from tunelet_api.spec import Spec
from tunelet_api.stored import (
    BASELINE,
    CHECKPOINTS,
    FINAL,
    METRICS,
    REJECTED,
    SCORED_WITH,
    SCORES,
    SCORES_FILE,
    Baseline,
    Manifest,
    ScoredWith,
    parse_metrics,
    step_folder,
)
from tunelet_pod.workdir import Staged, WorkDir
from tunelet_sidecar.output.folders import Guard, Output
from tunelet_sidecar.output.reader import OutputReader


def scored_with(output: OutputReader, spec: Spec) -> ScoredWith | None:
    """Returns what `scores/` was made from, if it is complete and was made with this job's graders."""
    manifest = output.manifest(SCORES)
    if manifest is None or output.altered(SCORES, manifest.files):
        return None
    record = output.read(f"{SCORES}/{SCORED_WITH}", ScoredWith)
    return record if record and record.settings == settings_digest(spec) else None


def awaits_scores(output: OutputReader, spec: Spec) -> bool:
    """Returns whether the job has graders, and the trainer has yet to score its result with them."""
    return bool(spec.graders) and scored_with(output, spec) is None


def delete_outdated(work: WorkDir, output: Output, staged: Staged, is_trained: bool, guard: Guard) -> None:
    """Deletes the last verdict, and the scores too unless they are those of this job's result, rows and graders."""
    output.empty(REJECTED, guard)
    record = scored_with(output, work.job.spec) if is_trained and work.job.spec.graders else None
    has_same_rows = record and (record.rows, record.test_files) == (work.scoring_rows_digest(), staged.test_digest)
    if not has_same_rows or _is_damaged(output):
        output.empty(SCORES, guard)


def _is_damaged(output: Output) -> bool:
    return bool(output.mismatched(SCORES, output.required_manifest(SCORES).files))


def validation_scores(output: OutputReader, metrics: bytes, step: int, last_step: int) -> Scores:
    """Returns the validation metrics of `step` beside those of step 0, which an earlier release has not stored."""
    baseline = output.read(f"{step_folder(CHECKPOINTS, last_step)}/{BASELINE}", Baseline) or Baseline()
    line = next((line for line in parse_metrics(metrics) if line.step == step), None)
    tuned = validation_metrics(line) if line else {}
    return {name: Score(base=baseline.metrics.get(name), tuned=value) for name, value in tuned.items()}


def final_scores(output: OutputReader, final: Manifest) -> Scores:
    """Returns the scores of the model in `final/`."""
    stored = output.store.read(f"{FINAL}/{SCORES_FILE}") if SCORES_FILE in final.files else None
    if stored:
        return decode_scores(stored.content)
    metrics = output.store.read(f"{FINAL}/{METRICS}")
    return validation_scores(output, metrics.content, final.step, final.step) if metrics else {}


def has_other_graders(output: OutputReader, spec: Spec) -> bool:
    """Returns whether the job has graders that `final/` was not scored with."""
    if not spec.graders:
        return False
    record = output.read(f"{FINAL}/{SCORED_WITH}", ScoredWith)
    return record is None or record.settings != settings_digest(spec)


def is_scored_again(output: OutputReader, spec: Spec, final: Manifest) -> bool:
    """Returns whether `final/` gives way to other graders: with `overwrite`, and if that needs no training."""
    if not (spec.output.overwrite and has_other_graders(output, spec)):
        return False
    metrics = output.store.read(f"{FINAL}/{METRICS}")
    last_step = len(parse_metrics(metrics.content)) if metrics else final.step
    return all(output.manifest(step_folder(CHECKPOINTS, step)) for step in (final.step, last_step))
