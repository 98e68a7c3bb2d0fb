import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from tests.kit.http_proxy import HttpProxy
from tests.kit.manifests import spec_of
from tests.kit.ranged import Bucket
from tests.kit.work import work_dir
from tunelet_api.reasons import JobError, Reason
from tunelet_model.safetensors_header import read_headers
from tunelet_pod.mounts import files_in
from tunelet_sidecar.stage.model_files import fetch_model, remote_weights, stage_model

WEIGHTS = "model.safetensors"


def test_pods_that_cannot_lock_each_other_out_of_the_cache_all_get_the_model(minio, tiny_model, tmp_path, monkeypatch):
    """The first pod's download is under way for as long as the second pod needs for all of its own."""
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    bucket = Bucket(minio, tiny_model)
    is_downloading = threading.Event()
    may_finish = threading.Event()

    def hold_the_weights(request):
        if request.path.endswith(WEIGHTS):
            is_downloading.set()
            may_finish.wait(60)

    def fetch(endpoint):
        spec = spec_of(model={"uri": bucket.model, "cache": str(tmp_path)}, storage={"endpoint": endpoint})
        return fetch_model(spec, tmp_path / "unused", None, weights=True).folder

    with HttpProxy(minio, hold_the_weights) as proxy, ThreadPoolExecutor() as threads:
        first = threads.submit(fetch, proxy.endpoint)
        assert is_downloading.wait(60)
        folder = fetch(minio)
        inode = (folder / WEIGHTS).stat().st_ino
        may_finish.set()
        assert first.result() == folder
    assert (folder / WEIGHTS).stat().st_ino == inode
    assert (folder / WEIGHTS).read_bytes() == (tiny_model / WEIGHTS).read_bytes()

    (folder / ".of-a-killed-pod.part").touch()
    os.utime(folder / ".of-a-killed-pod.part", (0, 0))
    assert {path.name for path in fetch(minio).iterdir()} == {path.name for path in tiny_model.iterdir()}


def test_a_pod_reads_a_model_on_the_hub_by_range(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    work = work_dir(tmp_path / "work", model={"uri": "hf://distilbert/distilgpt2"})
    folder = stage_model(work, None).folder
    assert folder.is_relative_to(tmp_path)
    assert not list(folder.glob("*.safetensors"))
    (stored,) = read_headers(files_in(folder), [WEIGHTS]).values()
    assert stored["transformer.wte.weight"].shape == [50257, 768]


def test_an_output_beside_the_model_is_no_change_to_it_but_replaced_weights_end_the_attempt(
    minio, tiny_model, tmp_path
):
    bucket = Bucket(minio, tiny_model)
    spec = spec_of(model={"uri": bucket.model}, storage={"endpoint": minio})
    version = fetch_model(spec, tmp_path, None, weights=False).version
    for name in ("claim.json", ".write-test-0", "final/config.json"):
        bucket.store.write(f"model/{name}", b"{}")
    weights = remote_weights(spec, None, version)[WEIGHTS]
    assert weights.read(0, 8) == (tiny_model / WEIGHTS).read_bytes()[:8]

    bucket.store.write(f"model/{WEIGHTS}", bytes(weights.size))
    with pytest.raises(JobError, match="was replaced") as error:
        weights.read(0, 8)
    assert error.value.reason == Reason.INPUTS_DIFFER
