"""Handles a job whose result is in the output already, so that applying a job again trains nothing."""

from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Export, Progress, Report, shortened
from tunelet_api.spec import Spec
from tunelet_api.stored import FINAL, METRICS, SCORED_WITH, Manifest, Provenance, ScoredWith, parse_metrics
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir, write
from tunelet_sidecar.export.format import wanted_formats
from tunelet_sidecar.output import format_folders, lock
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.scores import final_scores, is_scored_again
from tunelet_sidecar.sidecar.handover import hand_over, hand_over_pushes, uses_export_pod
from tunelet_sidecar.sidecar.publish import Publisher
from tunelet_sidecar.sidecar.verdict import final_notices, judge_final
from tunelet_sidecar.stage import ownership
from tunelet_sidecar.stage.extending import is_extension
from tunelet_sidecar.stage.inputs import Inputs, digest_of_test_data
from tunelet_sidecar.stage.prepare import prepare_run
from tunelet_sidecar.stage.provenance import check_model_of_result


def find_result(
    output: Output, found: lock.OutputState, resumed_run: Provenance | None, spec: Spec, is_leader: bool = True
) -> Manifest | None:
    """Returns the folder manifest of `final/` if that is the intact result of `resumed_run`.

    A result that has been modified is an error, unless `output.overwrite` allows making it again. That also has a
    result scored again, if its graders have changed.
    """
    if found.final is None or not found.final.provenance.is_same_run(resumed_run) or is_extension(found, spec):
        return None
    if is_scored_again(output, spec, found.final):
        return None
    modified = output.altered(FINAL, found.final.files)
    # Checksums read every file. Without `overwrite` a mismatch fails the job, and pod 0's failure is enough.
    if not modified and (is_leader or spec.output.overwrite):
        modified = output.mismatched(FINAL, found.final.files)
    if not modified:
        return found.final
    if not spec.output.overwrite:  # Publishing again would delete the user's changes.
        uri = output.store.uri(f"{FINAL}/{modified[0]}")
        cause = f"This job has finished before, and {uri} has been changed or removed since"
        raise JobError(Reason.OUTPUT_IN_USE, cause)
    return None


def missing_formats(output: Output, final: Manifest, spec: Spec) -> list[str]:
    """Returns the names of the output formats that the job wants, and that were not published with `final/`."""
    return [
        wanted.name
        for wanted in wanted_formats(spec)
        if not format_folders.is_published(output, wanted.name, final.step, final.provenance, wanted.options(spec))
    ]


def complete_result(
    work: WorkDir, output: Output, inputs: Inputs, final: Manifest, found: lock.OutputState
) -> Export | None:
    """On pod 0, validates the result against the base model, and adds the output formats that it lacks.

    If they are for an export pod to add, it returns what that pod needs.
    """
    write(work.storage_file, Report(scores=final_scores(output, final) or None))  # For a gate's failure to report.
    judge_final(output, work.job.spec, final)
    missing = missing_formats(output, final, work.job.spec)
    for folder in missing:
        ownership.refuse_format_folder_in_use(output, found, folder, work.job.spec)
    export = None
    if missing:
        export = _add_formats(work, output, inputs, final, found)
    else:
        check_model_of_result(work, output, final)
        if work.job.spec.output.publish:
            export = hand_over_pushes(work, output, final, found)
    for notice in _notices(output, work.job.spec, inputs, final):
        log.warning("%s", notice)
    log.info("Nothing to train: %s already holds this job's result", output.store.uri(FINAL))
    return export


def _notices(output: Output, spec: Spec, inputs: Inputs, final: Manifest) -> list[str]:
    notices = final_notices(output, spec, final_scores(output, final))
    record = output.read(f"{FINAL}/{SCORED_WITH}", ScoredWith) if inputs.test else None
    if record and record.test_files not in (None, digest_of_test_data(inputs.test)):
        notices.append(f"The scores in {FINAL}/ are of other test data than today's. `tunelet eval` scores it on that")
    return notices


def _add_formats(
    work: WorkDir, output: Output, inputs: Inputs, final: Manifest, found: lock.OutputState
) -> Export | None:
    """Publishes the formats that were asked for after the job had finished, or leaves them to an export pod."""
    staged, _ = prepare_run(work, inputs, final.provenance)
    # The new folders must name the data that `final/` was trained on, even if it is tokenized differently today.
    staged.provenance.data_digest = final.provenance.data_digest
    ownership.record_missing_intents(output, found, staged.total_steps, staged.total_steps)
    lock.acquire(output, lock.for_attempt(work, final.provenance, work.placement.gang, staged.total_steps), found)
    if uses_export_pod(work, staged):
        return hand_over(work, output, staged)
    Publisher(work, output, staged).add_formats(final)
    return None


def result_report(output: Output, spec: Spec, inputs: Inputs, final: Manifest, export: Export | None = None) -> Report:
    """Returns the status of a job that has finished before. While it needs `export`, it has no artifact."""
    metrics = output.store.read(f"{FINAL}/{METRICS}")
    history = parse_metrics(metrics.content) if metrics else []
    # With `keepBest`, the result may be of an earlier step than the last.
    progress = Progress.after(history, history[-1].step) if history else Progress.at(final.step, final.step, None)
    artifact = None if export else output.artifact()
    scores = final_scores(output, final)
    return Report(
        progress=progress,
        resumed_from_step=progress.step,
        artifact=artifact,
        export=export,
        scores=scores or None,
        notices=shortened(_notices(output, spec, inputs, final)) or None,
    )
