"""A new output format needs one new file in `export/formats/`, and no other edit."""

import shutil
import subprocess
import sys

import pytest

from tests.kit import results
from tunelet import Client
from tunelet_api.reasons import JobError
from tunelet_cli.manifest import UserError
from tunelet_cli.results.fetch import find, pull
from tunelet_sidecar.export import formats
from tunelet_sidecar.export.format import all_formats
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.sidecar.publish import Publisher
from tunelet_sidecar.storage.directory import DirectoryStore

TOY = """
from tunelet_sidecar.export.format import Format


class TensorNames(Format):
    name = "tensor-names"
    description = "A list of tensor names"
    file_patterns = ("*.txt",)
    conversions = 0

    def is_wanted(self, spec):
        return spec.method == "lora"

    def convert(self, source, target):
        from safetensors.torch import load_file

        self.conversions += 1
        files = source.folder.glob("*.safetensors")
        names = sorted(name for file in files for name in load_file(file))
        (target / "names.txt").write_text(" ".join(names))


FORMAT = TensorNames()
"""


class CrashError(Exception):
    pass


class RecordingStore(DirectoryStore):
    """Records the keys that are uploaded or committed, and crashes once before each key in `crash_before`."""

    def __init__(self, root, crash_before=()):
        super().__init__(root, None)
        self.written = []
        self.crash_before = set(crash_before)

    def _record(self, key):
        if key in self.crash_before:
            self.crash_before.remove(key)
            raise CrashError
        self.written.append(key)

    def upload(self, source, key, hooks):
        self._record(key)
        return super().upload(source, key, hooks)

    def swap(self, key, content, version):
        self._record(key)
        return super().swap(key, content, version)


@pytest.fixture
def add_format(tmp_path, monkeypatch):
    """Adds a module to the package of the formats, without writing into the checkout."""
    folder = tmp_path / "formats"
    folder.mkdir()
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(folder)])
    yield (folder / "toy.py").write_text
    sys.modules.pop(f"{formats.__name__}.toy", None)


@pytest.fixture
def out(output, tmp_path):
    """An output whose job has trained, and has published nothing yet."""
    shutil.copytree(output / "checkpoints", tmp_path / "out/checkpoints")
    return tmp_path / "out"


def publish(publisher):
    while publisher.advance({5: True}):
        pass


@pytest.mark.slow
def test_a_new_format_is_published_before_final_and_can_be_pulled(add_format, out, stage_again, tmp_path):
    add_format(TOY)
    with pytest.raises(UserError, match="has not written this format"):
        pull(find(str(out / "tensor-names"), Client(), False, None, None), tmp_path / "pulled")
    store = RecordingStore(out)
    publish(Publisher(stage_again(), Output(store)))

    in_folder = [key for key in store.written if key.startswith("tensor-names/")]
    assert in_folder[-1] == "tensor-names/manifest.json"
    assert store.written[: len(in_folder)] == in_folder
    assert store.written[-1] == "final/manifest.json"
    assert not (out / "merged").exists()

    pull(find(str(out / "tensor-names"), Client(), False, None, None), tmp_path / "pulled")
    results.assert_complete(tmp_path / "pulled")
    assert (tmp_path / "pulled/names.txt").read_text().split() == sorted(results.all_tensors(out / "final"))
    card = (tmp_path / "pulled/README.md").read_text()
    assert "A list of tensor names, trained with Tunelet" in card
    assert "from_pretrained" not in card


@pytest.mark.slow
def test_it_is_committed_exactly_once_across_restarts_of_the_sidecar(add_format, out, stage_again):
    add_format(TOY)
    work = stage_again()
    store = RecordingStore(out, ["tensor-names/names.txt", "tensor-names/manifest.json", "final/manifest.json"])
    for is_committed in (False, False, True):
        with pytest.raises(CrashError):
            publish(Publisher(work, Output(store)))
        assert (out / "tensor-names/manifest.json").exists() == is_committed
    conversions = all_formats()["tensor-names"].conversions
    publish(Publisher(work, Output(store)))

    assert all_formats()["tensor-names"].conversions == conversions
    assert store.written.count("tensor-names/manifest.json") == 1
    results.assert_complete(out / "tensor-names")
    results.assert_complete(out / "final")


@pytest.mark.slow
def test_a_retried_upload_converts_and_sends_nothing_again(add_format, out, stage_again):
    add_format(TOY)
    store = RecordingStore(out, ["tensor-names/manifest.json"])
    publisher = Publisher(stage_again(), Output(store))
    with pytest.raises(CrashError):
        publish(publisher)
    publish(publisher)
    assert all_formats()["tensor-names"].conversions == 1
    assert store.written.count("tensor-names/names.txt") == 1


@pytest.mark.slow
def test_a_format_can_start_from_the_merged_model(add_format, output, out, stage_again):
    toy = TOY.replace("source.folder", "source.converted(merged.FORMAT)")
    add_format(f"from tunelet_sidecar.export.formats import merged{toy}")
    publish(Publisher(stage_again(), Output(RecordingStore(out))))
    assert (out / "tensor-names/names.txt").read_text().split() == sorted(results.all_tensors(output / "merged"))
    assert not (out / "merged").exists()


@pytest.mark.slow
def test_a_users_folder_with_a_formats_name_is_not_replaced(add_format, out, stage_again):
    add_format(TOY)
    work = stage_again()
    (out / "tensor-names").mkdir()
    (out / "tensor-names/names.txt").write_text("mine")
    with pytest.raises(JobError, match="has files that no job wrote"):
        publish(Publisher(work, Output(RecordingStore(out))))
    assert (out / "tensor-names/names.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["final", "merged"])
def test_a_format_cannot_take_a_folder_that_is_in_use(name, add_format):
    add_format(TOY.replace("tensor-names", name))
    with pytest.raises(ValueError, match="already in use"):
        all_formats()


def test_a_private_module_is_no_format(add_format, tmp_path):
    (tmp_path / "formats/_helpers.py").write_text("")
    assert "merged" in all_formats()


def test_finding_the_formats_imports_no_torch():
    code = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None;"
        "from tunelet_cli.results.fetch import all_formats; assert 'merged' in all_formats()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_new_format_is_added_to_a_finished_job_once(add_format, output, stage_again, tmp_path):
    out = shutil.copytree(output, tmp_path / "out")
    add_format(TOY)
    for _attempt in range(2):
        assert stage_again().is_published()
    results.assert_complete(out / "tensor-names")
    assert all_formats()["tensor-names"].conversions == 1


@pytest.mark.slow
def test_overwrite_clears_a_new_formats_folder(add_format, out, stage_again):
    add_format(TOY)
    publish(Publisher(stage_again(), Output(RecordingStore(out))))
    stage_again(lora={"rank": 2}, output={"overwrite": True})
    assert not (out / "tensor-names").exists()


@pytest.mark.parametrize(("overwrite", "cause"), [(False, "has files that no job wrote"), (True, "txt is in the way")])
def test_a_users_file_in_a_formats_folder_is_refused_early(overwrite, cause, add_format, stage_again, tmp_path):
    add_format(TOY)
    (tmp_path / "out/tensor-names").mkdir(parents=True)
    (tmp_path / "out/tensor-names/names.txt").write_text("mine")
    with pytest.raises(JobError, match=cause):
        stage_again(output={"overwrite": overwrite})
