"""Which exports get a pod of their own, and the progress that it reports."""

import pytest

from tests.kit.manifests import spec_of
from tunelet_api.stored import ModelSize
from tunelet_sidecar.export.progress import export_progress
from tunelet_sidecar.export.sizing import export_size, needs_export_pod
from tunelet_sidecar.output.reader import OutputReader
from tunelet_sidecar.sidecar.publish import Task
from tunelet_sidecar.storage.directory import DirectoryStore

MODEL = ModelSize(trained_parameters=10**7, stored_bytes=16 * 10**9, exported_bytes=16 * 10**9)


@pytest.mark.parametrize(
    ("sections", "expected"),
    [({}, False), ({"method": "full"}, True), ({"output": {"uri": "s3://b/o", "merged": True}}, True)],
)
def test_by_default_a_whole_model_gets_an_export_pod_and_an_adapter_does_not(sections, expected):
    assert needs_export_pod("auto", export_size(spec_of(**sections), MODEL)) == expected


@pytest.mark.parametrize(("quantization", "size"), [("f16", 16 * 10**9), ("q8_0", 85 * 10**8)])
def test_all_of_a_gguf_file_is_on_the_disk_and_only_a_layer_in_memory(quantization, size):
    model = MODEL.model_copy(update={"parameters": 8 * 10**9, "largest_layer_bytes": 10**9})
    without = export_size(spec_of(), model)
    needs = export_size(spec_of(output={"gguf": {"quantization": quantization}}), model)
    assert needs.converted_bytes - without.converted_bytes == size
    assert needs.disk_bytes - without.disk_bytes == size
    assert needs.memory_bytes < 7 * 10**9


def test_progress_counts_the_bytes_written_and_then_those_stored(tmp_path):
    output = OutputReader(DirectoryStore(tmp_path / "out"))
    local = tmp_path / "merged"
    local.mkdir()
    (local / "a").write_bytes(bytes(30))
    (local / "b").write_bytes(bytes(70))
    output.store.upload(local / "a", "merged/a")

    converting = export_progress(Task(9, "merged", local, is_upload=False), spec_of(), MODEL, output)
    uploading = export_progress(Task(9, "merged", local, is_upload=True), spec_of(), MODEL, output)

    assert (converting.done_bytes, converting.total_bytes) == (100, MODEL.exported_bytes)
    assert (uploading.done_bytes, uploading.total_bytes) == (30, 100)
