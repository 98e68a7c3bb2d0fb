"""Chooses the checkpoint that a gang starts from: its output's newest complete one, else `checkpoint.resumeFrom`."""

import shutil
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tunelet_api import identity
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec, Storage
from tunelet_api.stored import (
    CHECKPOINTS,
    FINAL,
    MANIFEST,
    METRICS,
    Files,
    Manifest,
    Provenance,
    best_of,
    parse_metrics,
    step_folder,
    step_name,
)
from tunelet_data.reference import covered_steps
from tunelet_pod.process import log
from tunelet_pod.space import require_space
from tunelet_sidecar.output.checksums import mismatch_error
from tunelet_sidecar.output.folders import Guard, Output, open_folder
from tunelet_sidecar.storage import for_each, location, open_store

_SHARD = ".distcp"

# Under any other change, the stored tensors or the step's position in the data would mean something else.
_MAY_DIFFER = {
    *("data.train", "data.validation", "evaluation.keepBest", "evaluation.earlyStopping"),
    *("training.epochs", "training.maxSteps"),
    *("training.learningRate", "training.schedule", "training.warmupRatio", "training.warmupSteps"),
    *("training.weightDecay", "training.maxGradNorm"),
}


def is_same_or_extended(run: Provenance, earlier: Provenance) -> bool:
    """Returns whether `run` is the `earlier` run, with the same length or a greater one."""
    if identity.is_longer(run.settings, earlier.settings):
        run = run.model_copy(update={"identity": earlier.identity, "settings": earlier.settings})
    return run.is_same_run(earlier)


def _unreadable_before(step: int, output: Output) -> list[str]:
    """Returns a notice for each earlier checkpoint whose folder manifest is damaged."""
    notices = []
    for earlier in output.complete_steps(CHECKPOINTS):
        folder = step_folder(CHECKPOINTS, earlier)
        if earlier < step and not output.manifest(folder):
            notices.append(f"{folder} has no readable {MANIFEST}, and is left as it is")
    return notices


def keeps_checkpoint_on_disk(manifest: Manifest) -> bool:
    """Whether each pod downloads this checkpoint. Without checksums of its chunks, only whole files can be verified."""
    return any(not file.chunk_size for file in _shards_of(manifest).values())


def _download(output: Output, folder: str, manifest: Manifest, target: Path) -> None:
    require_space(target, sum(file.size for file in manifest.files.values()), output.store.uri(folder))
    output.fetch(folder, manifest, manifest.files, target)


def _shards_of(manifest: Manifest) -> Files:
    return {name: file for name, file in manifest.files.items() if name.endswith(_SHARD)}


def _download_without_shards(output: Output, folder: str, manifest: Manifest, target: Path) -> None:
    """The shards are only read, to verify them."""
    shards = _shards_of(manifest)
    output.fetch(folder, manifest, manifest.files.keys() - shards.keys(), target)
    damaged = output.mismatched(folder, shards)
    if damaged:
        raise mismatch_error(output.store.uri(f"{folder}/{damaged[0]}"))


def fetch_checkpoint(output: Output, step: int, target: Path, verifies_shards: bool = False) -> None:
    """Downloads what a pod needs on disk to resume from a step. The shards stay in the output, to be read by range.

    Their content is verified as the trainer loads it, and with `verifies_shards` also now.
    """
    folder = step_folder(CHECKPOINTS, step)
    manifest = output.required_manifest(folder)
    shutil.rmtree(target, ignore_errors=True)
    if keeps_checkpoint_on_disk(manifest):
        _download(output, folder, manifest, target)
        return
    shards = output.open_verified(folder, manifest)
    output.fetch(folder, manifest, manifest.files.keys() - shards.keys(), target)
    if verifies_shards:
        for_each(lambda name: deque(shards[name].stream(0, shards[name].size), maxlen=0), shards)


def fetch_newest(output: Output, target: Path, verify_from: int = 0) -> tuple[int, list[str]]:
    """Fetches the newest intact checkpoint. Returns its step, or 0, and a notice for each damaged one.

    The shards of steps from `verify_from` on are read whole to verify them. So is the checkpoint before a damaged
    one, since resuming from it deletes that one.
    """
    damaged: dict[int, JobError] = {}
    for step in reversed(output.complete_steps(CHECKPOINTS)):
        try:
            fetch_checkpoint(output, step, target, verifies_shards=step >= verify_from or bool(damaged))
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
        """Verifies the checkpoint and, with `keepBest`, the best one so far, and downloads all but their shards.

        Returns their local folders by step, in order. The checkpoint's is `target`.
        """
        step = self.manifest.step
        if step > total_steps:
            raise _refusal(spec, f"is at step {step}, beyond this job's {total_steps}")
        _download_without_shards(self.parent, self.folder, self.manifest, target)
        covered = covered_steps(target)
        if covered and covered < total_steps:
            problem = f"has the reference's log-probabilities for {covered} steps, and this job has {total_steps}"
            raise _refusal(spec, problem)
        best = best_of(parse_metrics((target / METRICS).read_bytes())) if spec.evaluation.keep_best else None
        if best is None or best.step == step:
            return {step: target}
        manifest = self.parent.manifest(step_name(best.step))
        if manifest is None or not is_same_or_extended(self.manifest.provenance, manifest.provenance):
            raise _refusal(spec, f"has no {step_name(best.step)} beside it, which evaluation.keepBest needs")
        best_target = target.with_name("best")
        _download_without_shards(self.parent, step_name(best.step), manifest, best_target)
        return {best.step: best_target, step: target}


def _refusal(spec: Spec, problem: str) -> JobError:
    return JobError(Reason.RESUME_REFUSED, f"{spec.checkpoint.resume_from} {problem}")


def _open_checkpoint(uri: str, storage: Storage) -> tuple[Output, str]:
    """Returns the parent and the name of the checkpoint that a URI means: for an output or its `final/`, the last."""
    uri = uri.rstrip("/")
    for output_uri in dict.fromkeys((uri, uri.removesuffix(f"/{FINAL}"))):
        steps = Output(open_store(output_uri, storage)).complete_steps(CHECKPOINTS)
        if steps:
            return open_folder(f"{output_uri}/{step_folder(CHECKPOINTS, steps[-1])}", storage)
    return open_folder(uri, storage)


def origin_run(spec: Spec) -> Provenance | None:
    """Returns the provenance of `checkpoint.resumeFrom`, if that is set and readable."""
    if not spec.checkpoint.resume_from:
        return None
    parent, folder = _open_checkpoint(spec.checkpoint.resume_from, spec.storage)
    manifest = parent.manifest(folder)
    return manifest.provenance if manifest else None


def find_origin(spec: Spec, output: Output, data_digest: str, train_files: int) -> Origin | None:
    """Returns the checkpoint of `checkpoint.resumeFrom`, if that is set. Raises if this job cannot resume from it."""
    if not spec.checkpoint.resume_from:
        return None
    parent, folder = _open_checkpoint(spec.checkpoint.resume_from, spec.storage)
    manifest = parent.manifest(folder)
    if manifest is None or not any(name.endswith(_SHARD) for name in manifest.files):
        raise _refusal(spec, "is not a complete checkpoint, nor an output that has one")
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


def adopt(checkpoints: dict[int, Path], output: Output, provenance: Provenance, guard: Guard, origin: Origin) -> None:
    """Copies the checkpoints of `resumeFrom` into the output, so that later attempts need only the output.

    One shard at a time is on the disk. The trainer reads the copies by range.
    """
    for step, local in checkpoints.items():
        source = origin.folder if step == origin.manifest.step else step_name(step)
        manifest = origin.parent.required_manifest(source)
        target = step_folder(CHECKPOINTS, step)
        files: Files = {}
        for name, shard in _shards_of(manifest).items():
            with TemporaryDirectory(dir=local.parent) as alone:
                require_space(Path(alone), shard.size, origin.parent.store.uri(source))
                origin.parent.fetch(source, manifest, [name], Path(alone))
                files |= output.upload_verified(Path(alone), target, guard)
        files |= output.upload_verified(local, target, guard)
        output.commit(target, Manifest(step=step, files=files, provenance=provenance), guard)
    for step in sorted(checkpoints)[:-1]:  # The trainer loads the last.
        shutil.rmtree(checkpoints[step])
