"""Decides whether a job wrote an output format's folder, such as `merged/`, and so may replace it.

Users convert models by hand too, and would choose the same folder names.
"""

import re
from fnmatch import fnmatchcase
from typing import Any

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import FINAL, INTENTS, JOB_FILE, MANIFEST, PREVIOUS, Provenance, has_a_jobs_name
from tunelet_sidecar.export.format import all_formats
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.output.records import sizes_of


def is_job_file_name(key: str) -> bool:
    """Returns whether a job may write a file at this key. A format may write the names of `final/`, and its own."""
    key = re.sub(rf"^({INTENTS}/)?{PREVIOUS}/step-[0-9]+/", r"\1", key)
    folder, _, name = key.partition("/")
    output_format = all_formats().get(folder)
    if output_format is None:
        return has_a_jobs_name(key)
    return has_a_jobs_name(f"{FINAL}/{name}") or any(fnmatchcase(name, glob) for glob in output_format.file_patterns)


def options_of(folder: str, spec: Spec) -> dict[str, Any] | None:
    """Returns the settings that a job converts this folder with, if it is a format's and that has any."""
    output_format = all_formats().get(folder)
    return output_format.options(spec) if output_format else None


def is_published(
    output: Output, folder: str, step: int, provenance: Provenance, options: dict[str, Any] | None = None
) -> bool:
    """Returns whether the folder is complete, and was converted from this step of this run with these options."""
    manifest = output.manifest(folder)
    if manifest is None or manifest.step != step or not manifest.provenance.is_same_run(provenance):
        return False
    return manifest.options == options and not output.altered(folder, manifest.files)


def is_written_by_a_job(output: Output, folder: str) -> bool:
    """Returns whether a job wrote the folder, or began to, and nobody has changed it since."""
    manifest = output.manifest(folder)
    if manifest is None:
        return bool(output.intents.read(folder)) and output.owned(folder) >= output.store.sizes(folder).keys()
    sizes = {name: size for name, size in output.store.sizes(folder).items() if name != MANIFEST}
    # `tunelet convert` writes a folder manifest too, but no job.yaml.
    return JOB_FILE in manifest.files and sizes == sizes_of(manifest.files)


def refuse_if_in_use(output: Output, folder: str, spec: Spec) -> None:
    """Raises `JobError` unless this job may write the folder.

    `output.overwrite` replaces a job's folder that has been changed, but never one that no job wrote.
    """
    if not output.store.sizes(folder) or is_written_by_a_job(output, folder):
        return
    manifest = output.manifest(folder)
    if manifest is None and output.intents.read(folder):  # A job is writing it. Files that others have added stay.
        return
    is_converted_by_hand = manifest is not None and JOB_FILE not in manifest.files
    if is_converted_by_hand or not spec.output.overwrite:
        raise JobError(Reason.OUTPUT_IN_USE, f"{output.store.uri(folder)} has files that no job wrote, or lacks some")
