from tests.kit import work
from tests.kit.manifests import spec_of
from tunelet_api.spec import Storage
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.storage import open_store


def test_files_stay_ours_while_another_writer_replaces_their_manifest_with_an_intent(tmp_path, monkeypatch):
    ours, other = (Output(open_store(str(tmp_path / "out"), Storage())) for _ in range(2))
    source = tmp_path / "source"
    source.mkdir()
    (source / "first").write_text("old")
    (source / "second").write_text("old")
    other.publish(source, "folder", 1, work.provenance(spec_of()), guard=lambda: None)
    (source / "first").write_text("new")
    (source / "second").unlink()
    read_manifest = ours.manifest

    def after_the_other_upload(folder):
        other.upload(source, folder)
        return read_manifest(folder)

    monkeypatch.setattr(ours, "manifest", after_the_other_upload)
    assert ours.owned("folder") >= {"first", "second"}
