"""The init container's program, which fills the work directory.

It fetches the inputs and compares them with the output. Unless the job has `finished` before, it then runs `prepare`
for the examples and the model, and `coordination` for the step to start from. Pod 0 goes first, so that only it
tokenizes.
"""

import time

from tunelet_api import identity
from tunelet_api.gate import unreachable_notices
from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Failure, Progress, Report, shortened
from tunelet_api.spec.values import amount
from tunelet_api.stored import CHECKPOINTS, Preflight, Provenance
from tunelet_data.sampler import steps_per_epoch
from tunelet_data.token_store import open_examples
from tunelet_pod.environment import merges_quantized, set_up_libraries
from tunelet_pod.process import deferring_gc, disable_torch, failure_of, finish, log, start_logging
from tunelet_pod.signals import on_stop
from tunelet_pod.space import Space, quantity_for
from tunelet_pod.workdir import Staged, WorkDir, write
from tunelet_sidecar.output import lock
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.scores import awaits_scores
from tunelet_sidecar.push.destinations import check_destinations
from tunelet_sidecar.stage import coordination, finished, ownership
from tunelet_sidecar.stage.footprint import Footprint
from tunelet_sidecar.stage.inputs import Inputs, fetch_inputs
from tunelet_sidecar.stage.prepare import needs_preflight, prepare_run
from tunelet_sidecar.stage.provenance import cadence_notices, label_notices
from tunelet_sidecar.stage.resuming import find_origin, origin_run
from tunelet_sidecar.storage import open_store

_CREDENTIALS_SECONDS = 90


def stage(work: WorkDir, owns_process: bool = False) -> Report:
    """Fills the work directory, and returns the pod's first status report.

    With `owns_process` it may make torch unimportable for the rest of the process, which saves seconds.
    """
    spec = work.job.spec
    is_leader = work.placement.node == 0
    output = Output(open_store(spec.output.uri, spec.storage))
    if work.placement.shared_host:  # Before the output's folder is made.
        _check_gpus(work)
    _await_credentials(output)
    publish_notices = check_destinations(spec, work.placement) if is_leader else []

    found = lock.read_state(output)
    if found.newest is None:  # A restart leaves this to torchrun, which imports torch anyway.
        _check_gpus(work)

    inputs = _fetch_inputs(work, found)
    data_digest = inputs.digest()
    found = lock.read_state(output)  # Again, since downloading and hashing take time.
    if is_leader:
        ownership.refuse_inputs_in_output(spec, inputs, output)
        ownership.refuse_unreadable(output, found)
    resumed_run = lock.run_to_resume(found, spec, data_digest, work.placement, len(inputs.train))

    final = finished.find_result(output, found, resumed_run, spec, is_leader)
    if final:
        export = finished.complete_result(work, output, inputs, final, found) if is_leader else None
        return finished.result_report(output, spec, inputs, final, export)

    if is_leader:
        ownership.refuse_conflicts(output, found, spec, resumes=resumed_run is not None)
        staged, notices, resume_notices = _stage_leader(work, output, inputs, found, resumed_run, owns_process)
    else:
        staged = _stage_follower(work, output, inputs, owns_process)
        notices = []
        resume_notices = []
    # A new release may find fewer examples in the same files, and so fewer steps than were trained already.
    staged.total_steps = max(staged.total_steps, staged.resume_step)
    early_stop = coordination.early_stop(work, staged, staged.resume_step)
    if early_stop:
        staged.total_steps = staged.resume_step
        resume_notices = [*resume_notices, early_stop]
    staged.needs_scores = awaits_scores(output, spec)
    work.mark_staged(staged)
    return _first_report(work, output, staged, [*publish_notices, *notices], resume_notices)


def _check_gpus(work: WorkDir) -> None:
    if work.asks_for_gpus:
        from tunelet_model import gpus

        gpus.check(work)


def _fetch_inputs(work: WorkDir, found: lock.OutputState) -> Inputs:
    """Fetches the job's files, as the run that it may resume had them."""
    spec = work.job.spec
    pinned_run = lock.pinned_run(found, spec, work.placement) or origin_run(spec)
    digests = [pinned_run.data_digest] if pinned_run else []
    newest = found.newest.provenance if found.newest else None
    # `overwrite` pins nothing, but must not discard a run of release 0.1.0, which records no `train_files`, or an
    # unfinished one, only because the same folder now means other files.
    if newest and newest.settings == identity.settings(spec) and (newest.train_files is None or not found.final):
        digests.append(newest.data_digest)
    return fetch_inputs(spec, work.inputs, pinned_run.data_revisions if pinned_run else None, digests)


def _stage_leader(
    work: WorkDir,
    output: Output,
    inputs: Inputs,
    found: lock.OutputState,
    resumed_run: Provenance | None,
    owns_process: bool,
) -> tuple[Staged, list[str], list[str]]:
    """Stages pod 0. Returns the result, the notices that are logged already, and those about resuming."""
    origin = None if resumed_run else find_origin(work.job.spec, output, inputs.digest(), len(inputs.train))
    earlier = origin.manifest.provenance if origin else resumed_run
    passed = None
    if found.lock and found.lock.provenance.is_same_run(resumed_run):
        passed = found.lock.preflight
    has_checkpoint = origin is not None or bool(resumed_run and output.complete_steps(CHECKPOINTS))
    runs_preflight = needs_preflight(work, inputs, passed, has_checkpoint)
    _limit_imports(work, runs_preflight, owns_process)
    staged, notices = prepare_run(work, inputs, earlier, output, runs_preflight)

    preflight = staged.preflight or passed
    assert preflight, "pod 0 runs the preflight unless one has passed"
    staged.preflight = preflight
    size_notices = _check_footprint(work, preflight)
    for notice in size_notices if runs_preflight else (*preflight.warnings, *size_notices, *preflight.notices):
        log.warning("%s", notice)
    staged.resume_step, resume_notices = coordination.lead(work, output, staged, origin)
    if has_checkpoint and not staged.resume_step and not runs_preflight:  # `initFrom` has not been read.
        cause = f"The checkpoints in {output.store.uri()} were removed while this job started"
        raise JobError(Reason.OUTPUT_CHANGED, cause)
    return staged, [*preflight.warnings, *size_notices, *notices, *preflight.notices], resume_notices


def _stage_follower(work: WorkDir, output: Output, inputs: Inputs, owns_process: bool) -> Staged:
    """Stages another pod, once pod 0 has stored the examples and chosen the step."""
    leader = lock.await_leader(output, work.placement.gang)
    run = leader.provenance
    if inputs.digest() != run.data_digest:  # A push to the Hub may have come between the two pods.
        inputs = fetch_inputs(work.job.spec, work.inputs, run.data_revisions, [run.data_digest])
    runs_preflight = needs_preflight(work, inputs, leader.preflight, has_checkpoint=leader.resume_step > 0)
    _limit_imports(work, runs_preflight, owns_process)
    staged, _ = prepare_run(work, inputs, run, output, runs_preflight)
    if leader.preflight:
        _check_footprint(work, leader.preflight)
    return coordination.follow(work, output, staged, leader)


def _limit_imports(work: WorkDir, runs_preflight: bool, owns_process: bool) -> None:
    if owns_process and not runs_preflight and work.job.spec.graph_prefix is None:
        disable_torch()


def _check_footprint(work: WorkDir, preflight: Preflight) -> list[str]:
    """Refuses a pod whose disk is too small. Returns notices about the disk and the grace period."""
    space = Space.of(work.placement)
    footprint = Footprint(work.job.spec, preflight.size, space.used, work.placement.export_pod)
    # Written now, so that the operator learns of it also if the disk is refused.
    write(work.storage_file, Report(planned_disk_bytes=amount(quantity_for(footprint.disk))))
    return [*footprint.check_disk(work.placement, space), *footprint.eviction_notices()]


def _await_credentials(output: Output) -> None:
    """Waits until the output is writable. On a new node, the credentials agent may start after this pod."""
    deadline = time.monotonic() + _CREDENTIALS_SECONDS
    while True:
        try:
            return output.prove_writable()
        except JobError as error:
            if error.reason != Reason.CREDENTIALS_UNAVAILABLE or time.monotonic() > deadline:
                raise
            log.warning("%s; trying again", error)
            time.sleep(3)


def _first_report(
    work: WorkDir, output: Output, staged: Staged, notices: list[str], resume_notices: list[str]
) -> Report:
    """Returns the status at the resumed step, and logs the notices about resuming. The others are logged already."""
    spec = work.job.spec
    step = staged.resume_step
    history = work.resumed_metrics(step)
    epoch_steps = steps_per_epoch(staged.data.examples, spec.training)
    resume_notices = [*resume_notices, *cadence_notices(spec, history, epoch_steps)]
    if history and work.placement.node == 0 and not staged.is_dataset_stored:
        train_examples, _ = open_examples(work, staged.data)
        resume_notices += label_notices(spec, history, train_examples)
    if work.placement.node == 0:
        resume_notices += [*unreachable_notices(spec), *output.store.notices()]
    for notice in resume_notices:
        log.warning("%s", notice)
    return Report(
        progress=Progress.after(history, staged.total_steps),
        notices=shortened([*resume_notices, *notices]),
        data=staged.data,
        planned_disk_bytes=work.report().planned_disk_bytes,
        resumed_from_step=step or None,
        checkpoint=output.checkpoint(step) if step else None,
    )


def main() -> None:
    """Runs the `stage` container, and exits with its termination message written."""
    work = WorkDir.from_environment()
    start_logging(f"stage {work.placement.node}")
    on_stop(lambda: finish(work, Failure.because(Reason.INTERRUPTED, "Stopped while staging")))
    try:
        set_up_libraries(bitsandbytes=merges_quantized(work.job.spec))
        with deferring_gc():  # Staging imports lazily, and holds no tensors.
            write(work.storage_file, stage(work, owns_process=True))
    except Exception as error:
        finish(work, failure_of(error, "stage"))
    finish(work, None)
