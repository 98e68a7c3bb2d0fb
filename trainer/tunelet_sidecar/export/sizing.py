"""Estimates how large a job's final export is, and the memory and disk that making it takes."""

from tunelet_api.placement import ExportPodChoice
from tunelet_api.spec import Spec
from tunelet_api.stored import ExportSize, ModelSize
from tunelet_sidecar.export.format import wanted_formats
from tunelet_sidecar.export.shards import shard_on_disk

# The most that a sidecar converts while its gang waits. An export pod takes about as long to start.
_SIDECAR_BYTES = 2 * 2**30
# Python with torch and transformers, and the buffers of transfers.
_BASE_MEMORY_BYTES = 3 * 2**29
# A tensor is in memory as it was read, which may be in float32, and as it is written. A layer's may be fused.
_COPIES_OF_A_LAYER = 4
# A checkpoint that is small enough to be downloaded, the tokenizer, and the error of the estimate.
_SPARE_DISK_BYTES = 2 * 2**30


def export_bytes(spec: Spec, model: ModelSize) -> int:
    """Returns the size of one export: the whole model, or an adapter in float32."""
    return model.exported_bytes if spec.method == "full" else 4 * model.trained_parameters


def export_on_disk(spec: Spec, model: ModelSize, with_formats: bool) -> int:
    """Returns the most that is on the disk of one export and, `with_formats`, of the formats that are made from it."""
    export = shard_on_disk(model) if spec.method == "full" else export_bytes(spec, model)
    if not with_formats:
        return export
    return export + sum(output_format.size_on_disk(spec, model) for output_format in wanted_formats(spec))


def export_size(spec: Spec, model: ModelSize) -> ExportSize:
    """Returns what an export pod needs."""
    formats = wanted_formats(spec)
    converted = export_bytes(spec, model) + sum(output_format.size(spec, model) for output_format in formats)
    extra_memory = max((output_format.extra_memory_bytes for output_format in formats), default=0)
    return ExportSize(
        converted_bytes=converted,
        memory_bytes=_BASE_MEMORY_BYTES + extra_memory + _COPIES_OF_A_LAYER * model.largest_layer_bytes,
        disk_bytes=_SPARE_DISK_BYTES + export_on_disk(spec, model, with_formats=True),
    )


def needs_export_pod(choice: ExportPodChoice, size: ExportSize) -> bool:
    """Returns whether a gang leaves an export of this size to an export pod."""
    if choice == "auto":
        return size.converted_bytes > _SIDECAR_BYTES
    return choice == "always"
