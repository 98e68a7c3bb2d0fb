"""The init container's program, which fills the work directory.

It fetches the inputs and compares them with the output. Unless the job has `finished` before, it then runs `prepare`
for the examples and the model, and `coordination` for the step to start from.
"""

import time

from tunelet_api import identity
from tunelet_api.reasons import JobError, Reason
from tunelet_api.report import Failure, Progress, Report, shortened
from tunelet_data.sampler import steps_per_epoch
from tunelet_data.token_store import open_examples
from tunelet_pod.environment import merges_quantized, set_up_libraries
from tunelet_pod.process import deferring_gc, disable_torch, failure_of, finish, log, start_logging
from tunelet_pod.signals import on_stop
from tunelet_pod.workdir import Staged, WorkDir, write
from tunelet_sidecar.output import lock
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.stage import coordination, finished, ownership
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
    if work.asks_for_gpus:
        from tunelet_model import gpus  # It imports torch, which other jobs may not need here.

        gpus.check(work)
    output = Output(open_store(spec.output.uri, spec.storage))
    _await_credentials(output)

    inputs = _fetch_inputs(work, lock.read_state(output))
    data_digest = inputs.digest()
    found = lock.read_state(output)  # Again, since downloading and hashing take time.
    if is_leader:
        ownership.refuse_inputs_in_output(spec, inputs, output)
        ownership.refuse_unreadable(output, found)
    resumed_run = lock.run_to_resume(found, spec, data_digest, work.placement, len(inputs.train))

    final = finished.find_result(output, found, resumed_run, spec, is_leader)
    if final:
        if is_leader:
            finished.complete_result(work, output, inputs, final, found)
        return finished.result_report(output, final)

    if is_leader:
        ownership.refuse_conflicts(output, found, spec, resumes=resumed_run is not None)
    origin = None if resumed_run else find_origin(spec, output, data_digest, len(inputs.train))
    earlier = origin.manifest.provenance if origin else resumed_run
    needs_torch = needs_preflight(work, inputs, earlier) or spec.graph_prefix is not None
    if owns_process and not needs_torch:
        disable_torch()
    staged, notices = prepare_run(work, inputs, earlier)

    resume_notices: list[str] = []
    if is_leader:
        staged.resume_step, resume_notices = coordination.lead(work, output, staged, origin)
    else:
        staged = coordination.follow(work, output, staged)
    # A new release may find fewer examples in the same files, and so fewer steps than were trained already.
    staged.total_steps = max(staged.total_steps, staged.resume_step)
    work.mark_staged(staged)
    return _first_report(work, output, staged, notices, resume_notices)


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
    if history and work.placement.node == 0:
        train_examples, _ = open_examples(work, staged.data)
        resume_notices += label_notices(spec, history, train_examples)
    for notice in resume_notices:
        log.warning("%s", notice)
    return Report(
        progress=Progress.after(history, staged.total_steps),
        notices=shortened([*resume_notices, *notices]),
        data=staged.data,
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
