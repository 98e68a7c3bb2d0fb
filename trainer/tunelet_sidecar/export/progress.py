"""Measures how far the export pod's publisher is, from the sizes of the files that it has written or uploaded."""

from tunelet_api.report import Export
from tunelet_api.spec import Spec
from tunelet_api.stored import ModelSize
from tunelet_pod.space import folder_bytes
from tunelet_sidecar.export.format import all_formats
from tunelet_sidecar.export.sizing import export_bytes, export_size
from tunelet_sidecar.output.reader import OutputReader
from tunelet_sidecar.sidecar.publish import Task


def export_progress(task: Task | None, spec: Spec, model: ModelSize, output: OutputReader) -> Export:
    """Returns `status.export`. An upload advances by whole files."""
    export = Export.of(export_size(spec, model))
    if task is None:
        return export
    stored = output.store.sizes(task.name)
    pushed_shards = sum(size for name, size in stored.items() if not (task.folder / name).exists())
    converted = pushed_shards + folder_bytes(task.folder)
    if task.is_upload:
        export.task = f"Uploading and verifying {task.name}/"
        export.total_bytes = converted
        done = sum(stored.values())
    else:
        export.task = f"Converting step {task.step} to {task.name}/"
        output_format = all_formats().get(task.name)
        export.total_bytes = output_format.size(spec, model) if output_format else export_bytes(spec, model)
        done = converted
    export.done_bytes = min(done, export.total_bytes)
    return export
