"""The init container: fills the work directory. The cheap checks come first and the model's weights last."""

import logging
import shutil
from datetime import date

from tunelet_api import identity
from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import DataCounts, Failure, Progress, Report
from tunelet_api.spec import Lora, Spec
from tunelet_api.stored import (
    CHECKPOINTS,
    EXPORTS,
    FINAL,
    METRICS,
    RECEIPTS,
    Claim,
    Manifest,
    Provenance,
    parse_metrics,
    step_folder,
)
from tunelet_sidecar import claim
from tunelet_sidecar.dataset import write_dataset
from tunelet_sidecar.inputs import fetch_inputs, fetch_model
from tunelet_sidecar.output import Output
from tunelet_sidecar.storage import open_store
from tunelet_trainer.data.batches import total_steps
from tunelet_trainer.data.chat import ChatEncoder, load_tokenizer
from tunelet_trainer.process import failure_of, finish, log, start_logging
from tunelet_trainer.stopping import on_stop
from tunelet_trainer.workdir import Staged, WorkDir, write


def stage(work: WorkDir) -> Report:
    spec, leads = work.job.spec, work.placement.node == 0
    output = Output(open_store(spec.output.uri, spec.storage))
    output.prove_writable()
    inputs = fetch_inputs(spec, work.inputs)
    digest, found = inputs.digest(), claim.survey(output)
    inherited = claim.inheritance(found, spec, digest, work.placement)
    if final := _result(output, found, inherited, spec):
        if leads:
            log.info("Nothing to train: %s already holds this job's result", output.store.uri(FINAL))
        return _already_done(output, final)

    model = fetch_model(spec, work.inputs, inherited.model_revision if inherited else None, weights=False)
    settings = identity.settings(spec)
    provenance = Provenance(
        identity=identity.digest(settings),
        settings=settings,
        model_revision=model.revision,
        data_digest=digest,
        started_on=inherited.started_on if inherited else date.today(),
    )
    tokenizer = load_tokenizer(model.folder, spec.model.uri)
    encoder = ChatEncoder(tokenizer, spec.data, provenance.started_on)
    counts, prefix_width = write_dataset(work, inputs, encoder)
    tokenizer.save_pretrained(work.tokenizer)
    notices: list[str] = []
    # The other pods would only find the same.
    if (leads and _may_not_fit_the_model(spec)) or inputs.adapter or inputs.projection:
        from tunelet_sidecar.preflight import preflight  # Seconds of import, which bad data need not wait for.

        notices = preflight(spec, model.folder, inputs, prefix_width, work.first_values)
    if leads:
        _log_findings(counts, notices)
    model = fetch_model(spec, work.inputs, model.revision, weights=True)

    step = _lead(work, output, provenance) if leads else _follow(work, output, provenance)
    staged = Staged(
        provenance=provenance,
        model_dir=model.folder,
        model_name=model.name,
        stop_token=encoder.stop_token,
        data=counts,
        prefix_width=prefix_width,
        total_steps=total_steps(counts.examples, spec.training),
        resume_step=step,
    )
    write(work.staged_file, staged)
    history = parse_metrics((work.resume / METRICS).read_bytes()) if step else []
    return Report(
        progress=Progress.after(history, staged.total_steps),
        notices=notices or None,
        data=counts,
        resumed_from_step=step or None,
        checkpoint=output.checkpoint(step) if step else None,
    )


def _may_not_fit_the_model(spec: Spec) -> bool:
    """The defaults fit every model that loads, and a job that has them starts sooner without the check."""
    return spec.lora != Lora() or spec.loads_by_layer or spec.model.attention != "auto"


def _log_findings(counts: DataCounts, notices: list[str]) -> None:
    level = logging.WARNING if counts.truncated or counts.dropped else logging.INFO
    log.log(level, "%d rows: %d truncated, %d dropped", counts.rows, counts.truncated, counts.dropped)
    for notice in notices:
        log.warning("%s", notice)


def _result(output: Output, found: claim.Found, inherited: Provenance | None, spec: Spec) -> Manifest | None:
    if found.final is None or found.final.provenance != inherited:
        return None
    altered = output.altered(FINAL, found.final.files)
    if altered and not spec.output.overwrite:  # Publishing again would delete the user's own changes.
        uri = output.store.uri(f"{FINAL}/{altered[0]}")
        raise JobError(
            Reason.OUTPUT_IN_USE, f"This job has finished before, and {uri} has been changed or removed since"
        )
    return None if altered else found.final


def _already_done(output: Output, final: Manifest) -> Report:
    metrics = output.store.read(f"{FINAL}/{METRICS}")
    history = parse_metrics(metrics.content) if metrics else []
    # With `keepBest`, the result may be of an earlier step than the last.
    progress = Progress.after(history, history[-1].step) if history else Progress.at(final.step, final.step, None)
    return Report(progress=progress, resumed_from_step=progress.step, artifact=output.artifact())


def _lead(work: WorkDir, output: Output, provenance: Provenance) -> int:
    """Chooses the step to start from, claims the output, and clears away all that lies beyond that step."""
    placement, spec = work.placement, work.job.spec
    found = claim.survey(output)  # Again, as the downloads may have taken hours.
    inherited = claim.inheritance(found, spec, provenance.data_digest, placement)
    if inherited and (inherited != provenance or _result(output, found, inherited, spec)):
        raise JobError(Reason.OUTPUT_CHANGED, f"Another job wrote to {output.store.uri()} while this one started")
    step = _fetch_newest_checkpoint(work, output) if inherited else 0
    ours = Claim(
        job=work.job.metadata.name,
        owner=placement.owner,
        attempt=placement.attempt,
        gang=placement.gang,
        resume_step=step,
        provenance=provenance,
    )
    claim.take(output, ours, found)
    output.delete(FINAL)
    output.delete(RECEIPTS)
    for kind in (EXPORTS, CHECKPOINTS):
        for later in (number for number in output.steps(kind) if number > step):
            output.delete(step_folder(kind, later))
    return step


def _fetch_newest_checkpoint(work: WorkDir, output: Output) -> int:
    damage = None
    for step in reversed(output.complete_steps(CHECKPOINTS)):
        shutil.rmtree(work.resume, ignore_errors=True)
        try:
            output.download(step_folder(CHECKPOINTS, step), work.resume)
        except JobError as error:
            if error.reason != Reason.CHECKPOINT_INVALID:
                raise
            log.warning("Passing over step %d: %s", step, error)
            damage = damage or error
        else:
            log.info("Resuming from step %d", step)
            return step
    if damage:  # Starting over in silence would delete what may still be repaired.
        raise damage
    return 0


def _follow(work: WorkDir, output: Output, provenance: Provenance) -> int:
    leader = claim.await_leader(output, work.placement.gang)
    if leader.provenance != provenance:
        raise JobError(Reason.INPUTS_DIFFER, f"Pod {work.placement.node} did not get the data or model that pod 0 got")
    if leader.resume_step:
        output.download(step_folder(CHECKPOINTS, leader.resume_step), work.resume)
    return leader.resume_step


def main() -> None:
    work = WorkDir.from_environment()
    start_logging(f"stage {work.placement.node}")
    on_stop(lambda: finish(work, Failure.because(Reason.INTERRUPTED, "Stopped while staging")))
    try:
        write(work.storage_file, stage(work))
    except Exception as error:
        finish(work, failure_of(error, "stage"))
    finish(work, None)
