"""Checks, before anything is written, that a job will delete no input and replace no file that Tunelet did not write.

A file is Tunelet's if a folder manifest or the intent log lists it. Outputs of releases without the intent log may also
hold unlisted files of an interrupted job, which are recognized here by their names and the state of the output.
"""

from collections.abc import Iterator
from pathlib import PurePosixPath

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import (
    CHECKPOINTS,
    CLAIM,
    EXPORTS,
    FINAL,
    INTENTS,
    JOB_FILE,
    MANIFEST,
    MERGED,
    METRICS,
    RECEIPTS,
    REJECTED,
    SCORES,
    step_folder,
    step_of,
)
from tunelet_sidecar.export.format import all_formats, wanted_formats
from tunelet_sidecar.output.folders import Guard, Output, foreign_file_error
from tunelet_sidecar.output.format_folders import is_job_file_name, is_written_by_a_job, refuse_if_in_use
from tunelet_sidecar.output.lock import STARTING, OutputState
from tunelet_sidecar.stage.inputs import Inputs
from tunelet_sidecar.storage import is_bucket, is_hub, local_path, location

# In releases without the intent log, this empty file exists while a job writes or deletes `merged/`.
_MERGE_MARKER = f"{RECEIPTS}/{MERGED}"


def _step_folders(output: Output, after: int = 0) -> list[str]:
    folders = []
    for parent in (CHECKPOINTS, EXPORTS):
        folders += [step_folder(parent, step) for step in output.steps(parent) if step > after]
    return folders


def _input_locations(spec: Spec, inputs: Inputs) -> Iterator[tuple[str, PurePosixPath]]:
    """Yields each input's name and location. A local model's files are yielded too, since each may be a symlink."""
    for file in (*inputs.files(), *inputs.test):
        if not is_hub(file.name):
            yield file.name, location(file.name)
    for uri in (spec.model.uri, spec.model.cache):
        if uri and not is_hub(uri):
            yield uri, location(uri)
    if not (is_hub(spec.model.uri) or is_bucket(spec.model.uri)):
        for path in local_path(spec.model.uri).glob("*"):
            yield f"{spec.model.uri}/{path.name}", location(str(path))


def refuse_inputs_in_output(spec: Spec, inputs: Inputs, output: Output) -> None:
    """Refuses an input, or the model, inside a folder of the output that the job would delete."""
    folders = [FINAL, *_step_folders(output)]
    for folder, output_format in all_formats().items():
        if output_format.is_wanted(spec) or is_written_by_a_job(output, folder):
            folders.append(folder)
    cleared = {location(output.store.uri(folder)): folder for folder in folders}
    for name, path in _input_locations(spec, inputs):
        for parent in (path, *path.parents):
            if parent in cleared:
                where = output.store.uri(cleared[parent])
                cause = f"{name} is inside {where}, which this job would delete; choose another output.uri"
                raise JobError(Reason.INVALID_SPEC, cause)


def refuse_unreadable(output: Output, found: OutputState) -> None:
    """Refuses an output whose lock, `final/` or checkpoints cannot be attributed to a job."""
    if found.lock_version and not found.lock:
        raise JobError(Reason.OUTPUT_IN_USE, f"{output.store.uri(CLAIM)} is damaged, or not Tunelet's; move it away")
    if found.final and JOB_FILE not in found.final.files:  # `tunelet convert` has made it, of any step.
        raise foreign_file_error(output.store.uri(FINAL))
    if found.newest is None and not (found.lock and found.lock.adopting):
        for step in reversed(output.complete_steps(CHECKPOINTS)):
            folder = step_folder(CHECKPOINTS, step)
            if output.manifest(folder) is None:
                cause = f"{output.store.uri(folder)}/{MANIFEST} cannot be read, nor can any other checkpoint's"
                raise JobError(Reason.CHECKPOINT_INVALID, cause)


def _was_interrupted(output: Output, found: OutputState, folder: str, total_steps: int | None) -> bool:
    """Whether a release without the intent log may have been interrupted while it wrote or deleted the folder.

    `total_steps` is None while it is not known.
    """
    if found.lock is None or found.lock.logs_intents:
        return False
    if folder in all_formats():  # Those releases have no other format than this one.
        return folder == MERGED and output.store.read(_MERGE_MARKER) is not None
    if folder.startswith(CHECKPOINTS) or found.lock.gang.endswith(STARTING):
        return True
    # An export is made of a stored checkpoint.
    step = total_steps if folder == FINAL else step_of(PurePosixPath(folder).name)
    return found.newest is not None and (step is None or found.newest.step >= step)


def _has_the_runs_metrics(output: Output, found: OutputState, folder: str) -> bool:
    """Recognizes a `final/` that has only lost manifest.json: it has the last checkpoint's metrics, and job.yaml."""
    if folder != FINAL or found.newest is None or METRICS not in found.newest.files:
        return False
    is_same = output.store.sha256(f"{FINAL}/{METRICS}") == found.newest.files[METRICS].sha256
    return is_same and JOB_FILE in output.store.sizes(FINAL)


def _unlisted(output: Output, found: OutputState, folder: str, total_steps: int | None = None) -> dict[str, int]:
    """Returns the sizes of the files that a job wrote, but that neither a folder manifest nor an intent lists."""
    sizes = {name: size for name, size in output.store.sizes(folder).items() if is_job_file_name(f"{folder}/{name}")}
    if MANIFEST in sizes:
        is_checkpoint = found.newest and any(name.endswith(".distcp") for name in sizes)
        return sizes if is_checkpoint and output.manifest(folder) is None else {}
    if not sizes:
        return {}
    if _has_the_runs_metrics(output, found, folder) or _was_interrupted(output, found, folder, total_steps):
        return sizes
    return {}


def _refuse_foreign_files(output: Output, found: OutputState, folder: str, total_steps: int | None = None) -> None:
    """Refuses a user's file that has a name which a job would write there, whatever `output.overwrite` says."""
    names = {name for name in output.store.sizes(folder) if is_job_file_name(f"{folder}/{name}")}
    if not names:
        return
    foreign = names - output.owned(folder) - _unlisted(output, found, folder, total_steps).keys()
    if foreign:
        raise foreign_file_error(output.store.uri(f"{folder}/{min(foreign)}"))


def refuse_conflicts(
    output: Output, found: OutputState, spec: Spec, resumes: bool, total_steps: int | None = None
) -> None:
    """Refuses users' files wherever the job has yet to write, so that none stops it after days of training."""
    resume_step = found.newest.step if resumes and found.newest else 0
    scored = (SCORES, REJECTED) if spec.graders or spec.evaluation.gate else ()
    for folder in (FINAL, *scored, *_step_folders(output, after=resume_step)):
        _refuse_foreign_files(output, found, folder, total_steps)
    needed_folders = [CHECKPOINTS, EXPORTS, FINAL, RECEIPTS, INTENTS, *scored]
    for output_format in wanted_formats(spec):
        refuse_format_folder_in_use(output, found, output_format.name, spec)
        needed_folders.append(output_format.name)
    for folder in needed_folders:
        path = output.store.in_place(folder)
        if path and path.is_file():
            raise foreign_file_error(output.store.uri(folder))


def refuse_format_folder_in_use(output: Output, found: OutputState, folder: str, spec: Spec) -> None:
    """Refuses an output format's folder that the job may not replace."""
    if not _unlisted(output, found, folder):
        refuse_if_in_use(output, folder, spec)
    _refuse_foreign_files(output, found, folder)


def record_missing_intents(
    output: Output, found: OutputState, step: int, total_steps: int, guard: Guard = lambda: None
) -> None:
    """Records intents for a job's unlisted files, so that they can be deleted and replaced like its others.

    Of the checkpoints with a damaged manifest.json, only those after `step` get one, since the job writes these again.
    """
    later = _step_folders(output, step)
    for folder in (FINAL, MERGED, *_step_folders(output)):
        sizes = _unlisted(output, found, folder, total_steps)
        if sizes and (MANIFEST not in sizes or folder in later):
            guard()
            output.intents.record(folder, sizes)
    if output.store.sizes(RECEIPTS).get(MERGED) == 0 and found.lock and not found.lock.logs_intents:
        output.store.delete(_MERGE_MARKER)
