"""The output lock, which names the one gang that may write to an output, and the rules for taking an output over.

The lock is stored as claim.json (`tunelet_api.stored.Claim`) and acquired by compare-and-swap. It never expires: a new
gang replaces it, and the previous holder stops at its next write.
"""

import time
from dataclasses import dataclass

from tunelet_api import identity
from tunelet_api.placement import Placement
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import CHECKPOINTS, CLAIM, FINAL, Claim, Manifest, Provenance, step_folder
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.records import decode, encode

# Appended to the name of a gang that has locked the previous holder out, but has not yet chosen its resume step.
STARTING = ", starting"

_MAX_POLL_SECONDS = 3


@dataclass(frozen=True)
class OutputState:
    """The state of an output when a job starts."""

    lock: Claim | None = None
    """The output lock, unless it is missing or damaged."""
    lock_version: str | None = None
    """The store's version of the lock file, for compare-and-swap."""
    final: Manifest | None = None
    newest: Manifest | None = None
    """The folder manifest of `final/` or, without one, of the latest checkpoint."""


def _latest_checkpoint(output: Output, steps: list[int]) -> Manifest | None:
    for step in reversed(steps):
        manifest = output.manifest(step_folder(CHECKPOINTS, step))
        if manifest:
            return manifest
    return None


def read_state(output: Output) -> OutputState:
    """Reads the state of an output."""
    final = output.manifest(FINAL)
    steps = output.complete_steps(CHECKPOINTS)
    newest = final or _latest_checkpoint(output, steps)
    # The lock is read last: if this gang's pod 0 has begun to delete folders, its lock is then seen too.
    stored = output.store.read(CLAIM)
    if stored is None:
        return OutputState(final=final, newest=newest)
    lock = decode(stored.content, Claim, output.store.uri(CLAIM))
    if lock and lock.adopting:
        newest = final
    return OutputState(lock, stored.version, final, newest)


def can_resume(stored: Provenance, spec: Spec) -> bool:
    """Returns whether a run has the job's settings, or is shorter and so can be extended. `overwrite` replaces that."""
    settings = identity.settings(spec)
    if stored.settings == settings:
        return True
    return not spec.output.overwrite and identity.is_longer(settings, stored.settings)


def pinned_run(found: OutputState, spec: Spec, placement: Placement) -> Provenance | None:
    """Returns the run whose commits of Hub inputs this job keeps. A new job with `overwrite` uses the latest."""
    lock = found.lock
    if lock and lock.gang == placement.gang:
        return lock.provenance
    if found.newest is None or not can_resume(found.newest.provenance, spec):
        return None
    if not spec.output.overwrite:
        return found.newest.provenance
    if lock and lock.owner == placement.owner:
        return lock.provenance
    return None


def _other_settings_error(stored: Provenance, spec: Spec) -> JobError:
    differences = ", ".join(identity.differences(stored.settings, identity.settings(spec)))
    message = f"{spec.output.uri} belongs to a job with another {differences}"
    if any(field in differences for field in identity.LENGTH):
        field = "training.maxSteps" if "training.maxSteps" in stored.settings else "training.epochs"
        length = stored.settings.get(field, 1)
        message += f". To train that job for longer, raise its {field} above {length} and change nothing else"
    return JobError(Reason.OUTPUT_IN_USE, message)


def run_to_resume(
    found: OutputState, spec: Spec, data_digest: str, placement: Placement, train_files: int | None = None
) -> Provenance | None:
    """Returns the run that this job resumes, or None if it starts from scratch. Raises if it may do neither."""
    lock = found.lock
    if lock and lock.gang == placement.gang:
        return lock.provenance
    uri = spec.output.uri
    this_jobs_lock = lock if lock and lock.owner == placement.owner else None
    if this_jobs_lock and this_jobs_lock.attempt > placement.attempt:
        raise JobError(Reason.OUTPUT_TAKEN_OVER, f"A later attempt of this job writes to {uri}")

    newest = found.newest
    # A job that has stored no checkpoint may have been edited, so its own lock does not bind it to any settings.
    previous = newest if this_jobs_lock else newest or lock
    if previous and not can_resume(previous.provenance, spec) and not spec.output.overwrite:
        raise _other_settings_error(previous.provenance, spec)
    if newest is None or not can_resume(newest.provenance, spec):
        return None
    if newest.provenance.has_data(data_digest, train_files):
        return newest.provenance
    # `overwrite` applies to what was there before the job. It never lets a restart discard the job's own steps.
    changed_between_attempts = this_jobs_lock and not this_jobs_lock.provenance.has_data(data_digest, train_files)
    if spec.output.overwrite and not changed_between_attempts:
        return None
    raise JobError(Reason.DATA_CHANGED, f"The data is not the data that step {newest.step} in {uri} was trained on")


def for_attempt(
    work: WorkDir, provenance: Provenance, gang: str, step: int = 0, adopting: bool = False, logs_intents: bool = True
) -> Claim:
    """Builds the output lock for this attempt. Its pods resume from `step`."""
    return Claim(
        job=work.job.metadata.name,
        owner=work.placement.owner,
        attempt=work.placement.attempt,
        gang=gang,
        resume_step=step,
        adopting=adopting,
        logs_intents=logs_intents,
        provenance=provenance,
    )


def acquire(output: Output, lock: Claim, found: OutputState) -> None:
    """Acquires the output lock. Raises `JobError` if it has changed since `found` was read."""
    if output.store.swap(CLAIM, encode(lock), found.lock_version):
        return
    if output.read(CLAIM, Claim) != lock:  # A retried request fails if its first try has succeeded.
        raise JobError(Reason.OUTPUT_CHANGED, f"Another job locked {output.store.uri()} while this one started")


def await_leader(output: Output, gang: str) -> Claim:
    """Waits until pod 0 of this gang holds the output lock and has chosen the resume step, and returns the lock."""
    pause = 0.1
    while True:
        lock = output.read(CLAIM, Claim)
        if lock and lock.gang == gang:
            return lock
        pause = min(pause * 1.2, _MAX_POLL_SECONDS)
        time.sleep(pause)


def check_held(output: Output, gang: str) -> None:
    """Raises `JobError` unless `gang` holds the output lock. Called before each write, to stop a replaced gang."""
    lock = output.read(CLAIM, Claim)
    if lock is None:
        raise JobError(Reason.OUTPUT_TAKEN_OVER, f"Someone has removed {CLAIM} from {output.store.uri()}")
    if lock.gang != gang:
        raise JobError(Reason.OUTPUT_TAKEN_OVER, f"The job {lock.job} has taken over {output.store.uri()}")


def report_damage(output: Output, gang: str) -> None:
    """Notes in the output lock, if `gang` holds it, that the next attempt must look for a damaged checkpoint."""
    stored = output.store.read(CLAIM)
    lock = decode(stored.content, Claim, output.store.uri(CLAIM)) if stored else None
    if stored and lock and lock.gang == gang and not lock.found_damage:
        lock.found_damage = True
        output.store.swap(CLAIM, encode(lock), stored.version)  # If it fails, another pod has been quicker.


def release(output: Output, gang: str) -> None:
    """Deletes the output lock. Raises `JobError` unless `gang` holds it."""
    check_held(output, gang)
    output.store.delete(CLAIM)
