"""`prepared/DIGEST/`: the tokenized dataset, which pod 0 stores once for the other pods and for later attempts.

It only saves time. Whoever finds it missing or damaged tokenizes again, and a job that cannot store it still trains.
"""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from tunelet_api.reasons import JobError, Reason
from tunelet_api.stored import PREPARED, Manifest, Provenance
from tunelet_pod.process import log
from tunelet_pod.space import require_space
from tunelet_sidecar.output.folders import Guard, Output

_FOLDER = re.compile(rf"{PREPARED}/[0-9a-f]{{64}}(?=/|$)")


def folder_of(digest: str) -> str:
    """Returns the folder of the dataset with this digest."""
    return f"{PREPARED}/{digest.removeprefix('sha256:')}"


def fetch(output: Output, digest: str, target: Path, prefixes: tuple[str, ...] = ("",)) -> bool:
    """Downloads and verifies the dataset's files whose names have these prefixes. Returns whether it was intact."""
    folder = folder_of(digest)
    manifest = output.manifest(folder) if output.store.sizes(folder) else None  # `prepared` may be a user's file.
    if manifest is None:
        return False
    names = [name for name in manifest.files if name.startswith(prefixes)]
    require_space(target, sum(manifest.files[name].size for name in names), output.store.uri(folder))
    try:
        output.fetch(folder, manifest, names, target)
    except JobError as error:
        if error.reason != Reason.CHECKPOINT_INVALID:
            raise
        log.warning("Tokenizing again: %s", error)
        shutil.rmtree(target, ignore_errors=True)
        return False
    return True


def store(output: Output, digest: str, source: Path, provenance: Provenance, guard: Guard) -> list[str]:
    """Uploads a dataset in place of any other. Returns a notice if the output does not take it."""
    folder = folder_of(digest)
    try:
        delete(output, guard, keep=folder)
        files = output.upload(source, folder, guard)
        output.commit(folder, Manifest(step=0, files=files, provenance=provenance), guard)
    except JobError as error:
        guard()
        with suppress(JobError):  # What did fit would take the checkpoints' space.
            output.delete(folder, guard)
        return [f"Every pod and every restart tokenizes again, since the dataset cannot be stored: {error}"]
    return []


def delete(output: Output, guard: Guard, keep: str | None = None) -> None:
    """Deletes the stored datasets, finished or not, so that no copy of the user's data stays in the output."""
    keys = [*(f"{PREPARED}/{name}" for name in output.store.sizes(PREPARED)), *output.intents.folders()]
    folders = {match[0] for match in map(_FOLDER.match, keys) if match}
    for folder in sorted(folders - {keep}):
        output.delete(folder, guard)
