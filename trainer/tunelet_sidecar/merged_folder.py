"""Whose `merged/` is. Users merge by hand too, and that is the name that they would choose."""

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import JOB_FILE, MANIFEST, MERGED, RECEIPTS, Provenance
from tunelet_sidecar.output import Guard, Output

# There while a job deletes or writes the folder, which then has no manifest to tell by.
_UNDER_WAY = f"{RECEIPTS}/{MERGED}"


def holds(output: Output, step: int, provenance: Provenance) -> bool:
    found = output.manifest(MERGED)
    return bool(
        found and (found.step, found.provenance) == (step, provenance) and not output.altered(MERGED, found.files)
    )


def is_a_jobs(output: Output) -> bool:
    """And nobody has changed it since. `tunelet convert` writes a manifest too, but no job.yaml."""
    if found := output.manifest(MERGED):
        sizes = {name: size for name, size in output.store.sizes(MERGED).items() if name != MANIFEST}
        return JOB_FILE in found.files and sizes == {name: file.size for name, file in found.files.items()}
    return output.store.read(_UNDER_WAY) is not None


def refuse_if_in_use(output: Output, spec: Spec) -> None:
    if not spec.output.overwrite and output.store.sizes(MERGED) and not is_a_jobs(output):
        raise JobError(Reason.OUTPUT_IN_USE, f"{output.store.uri(MERGED)} has files that no job wrote, or lacks some")


def begin(output: Output, guard: Guard) -> None:
    """Empties the folder."""
    guard()
    output.store.write(_UNDER_WAY, b"")
    output.delete(MERGED, guard)


def end(output: Output) -> None:
    output.store.delete(_UNDER_WAY)
