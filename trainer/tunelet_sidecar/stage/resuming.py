"""Chooses the checkpoint that a gang starts from: its output's newest complete one, else `checkpoint.resumeFrom`."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tunelet_api import identity
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import (
    CHECKPOINTS,
    MANIFEST,
    METRICS,
    Manifest,
    Provenance,
    best_of,
    parse_metrics,
    step_folder,
    step_name,
)
from tunelet_pod.process import log
from tunelet_sidecar.output.folders import Guard, Output, open_folder
from tunelet_sidecar.storage import location

# Under any other change, the stored tensors or the step's position in the data would mean something else.
_MAY_DIFFER = {
    *("data.train", "data.validation", "evaluation.keepBest", "training.epochs", "training.maxSteps"),
    *("training.learningRate", "training.schedule", "training.warmupRatio", "training.warmupSteps"),
    *("training.weightDecay", "training.maxGradNorm"),
}


def _unreadable_before(step: int, output: Output) -> list[str]:
    """Returns a notice for each earlier checkpoint whose folder manifest is damaged."""
    notices = []
    for earlier in output.complete_steps(CHECKPOINTS):
        folder = step_folder(CHECKPOINTS, earlier)
        if earlier < step and not output.manifest(folder):
            notices.append(f"{folder} has no readable {MANIFEST}, and is left as it is")
    return notices


def fetch_newest(output: Output, target: Path) -> tuple[int, list[str]]:
    """Downloads the newest intact checkpoint. Returns its step, or 0, and a notice for each damaged one."""
    damaged: dict[int, JobError] = {}
    for step in reversed(output.complete_steps(CHECKPOINTS)):
        shutil.rmtree(target, ignore_errors=True)
        try:
            output.download(step_folder(CHECKPOINTS, step), target)
        except JobError as error:
            if error.reason != Reason.CHECKPOINT_INVALID:
                raise
            damaged[step] = error
        else:
            log.info("Resuming from step %d", step)
            notices = [f"Skipping step {later}: {error}" for later, error in damaged.items()]
            return step, [*notices, *_unreadable_before(step, output)]
    if damaged:  # Silently starting over would delete what may still be repaired.
        raise damaged[max(damaged)]
    return 0, []


@dataclass(frozen=True)
class Origin:
    """The checkpoint that `checkpoint.resumeFrom` names."""

    parent: Output
    """The folder that contains it."""
    folder: str
    manifest: Manifest
    notices: list[str]

    def fetch(self, spec: Spec, total_steps: int, target: Path) -> dict[int, Path]:
        """Downloads the checkpoint to `target` and, with `keepBest`, the best one so far beside it.

        Returns their folders by step, in order.
        """
        step = self.manifest.step
        if step > total_steps:
            raise _refusal(spec, f"is at step {step}, beyond this job's {total_steps}")
        self.parent.fetch(self.folder, self.manifest, self.manifest.files, target)
        best = best_of(parse_metrics((target / METRICS).read_bytes())) if spec.evaluation.keep_best else None
        if best is None or best.step == step:
            return {step: target}
        manifest = self.parent.manifest(step_name(best.step))
        if manifest is None or not manifest.provenance.is_same_run(self.manifest.provenance):
            raise _refusal(spec, f"has no {step_name(best.step)} beside it, which evaluation.keepBest needs")
        best_target = target.with_name("best")
        self.parent.fetch(step_name(best.step), manifest, manifest.files, best_target)
        return {best.step: best_target, step: target}


def _refusal(spec: Spec, problem: str) -> JobError:
    return JobError(Reason.RESUME_REFUSED, f"{spec.checkpoint.resume_from} {problem}")


def origin_run(spec: Spec) -> Provenance | None:
    """Returns the provenance of `checkpoint.resumeFrom`, if that is set and readable."""
    if not spec.checkpoint.resume_from:
        return None
    parent, folder = open_folder(spec.checkpoint.resume_from, spec.storage)
    manifest = parent.manifest(folder)
    return manifest.provenance if manifest else None


def find_origin(spec: Spec, output: Output, data_digest: str, train_files: int) -> Origin | None:
    """Returns the checkpoint of `checkpoint.resumeFrom`, if that is set. Raises if this job cannot resume from it."""
    if not spec.checkpoint.resume_from:
        return None
    parent, folder = open_folder(spec.checkpoint.resume_from, spec.storage)
    manifest = parent.manifest(folder)
    if manifest is None or not any(name.endswith(".distcp") for name in manifest.files):
        raise _refusal(spec, f"is not a complete checkpoint; those are named like {step_folder(CHECKPOINTS, 120)}")
    if location(parent.store.uri()) == location(output.store.uri(CHECKPOINTS)):
        raise _refusal(spec, "is inside this job's output, which would be cleared; choose another output.uri")
    earlier_settings = identity.without_source_names(manifest.provenance.settings)
    differences = identity.differences(earlier_settings, identity.without_source_names(identity.settings(spec)))
    refused = [field for field in differences if field not in _MAY_DIFFER]
    if refused:
        raise _refusal(spec, f"was trained with another {', '.join(refused)}")
    if manifest.provenance.data_digest != data_digest:
        raise _refusal(spec, "has learned from other data")
    had_validation = bool(manifest.provenance.settings.get("data.validation"))
    if had_validation != bool(spec.data.validation) or not manifest.provenance.has_data(data_digest, train_files):
        raise _refusal(spec, "had these files split differently between data.train and data.validation")
    changed = ", ".join(field for field in differences if field.startswith("training."))
    notices = [f"Steps up to {manifest.step} were trained with another {changed}"] if changed else []
    return Origin(parent, folder, manifest, notices)


def adopt(checkpoints: dict[int, Path], output: Output, provenance: Provenance, guard: Guard) -> None:
    """Copies the checkpoints of `resumeFrom` into the output, so that later attempts need only the output."""
    for step, source in checkpoints.items():
        output.publish(source, step_folder(CHECKPOINTS, step), step, provenance, guard)
    for step in sorted(checkpoints)[:-1]:  # The trainer loads the last.
        shutil.rmtree(checkpoints[step])
