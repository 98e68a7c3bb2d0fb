import threading

import pytest

from tests.kit import gang
from tests.kit.ranged import Bucket
from tunelet_api.reasons import JobError
from tunelet_pod.range_socket import Request, ask
from tunelet_sidecar.sidecar.range_server import RangeServer

WEIGHTS = "model.safetensors"


@pytest.fixture
def bucket(minio, tiny_model):
    return Bucket(minio, tiny_model)


@pytest.fixture
def work(bucket, tiny_data, tmp_path):
    """The path of its socket is too long for an address."""
    return gang.staged(tmp_path / ("long" * 30), bucket.model, tiny_data, **bucket.sections)


def read(work, file=WEIGHTS, start=0, length=8, folder="model"):
    return ask(work.ranges_socket, Request(folder=folder, file=file, start=start, length=length))[1]


def test_the_weights_are_served_and_nothing_else(work, bucket, tiny_model):
    content = (tiny_model / WEIGHTS).read_bytes()
    with RangeServer(work):
        assert ask(work.ranges_socket, Request(folder="model"))[0].sizes == {WEIGHTS: len(content)}
        assert read(work, start=100, length=5000) == content[100:5100]
        for refused in (
            {"file": "../out/claim.json"},
            {"folder": "checkpoint"},
            {"start": len(content)},
            {"start": -1},
        ):
            with pytest.raises(JobError, match="does not serve"):
                read(work, **refused)


def test_the_trainer_waits_for_a_sidecar_that_restarts(work, tiny_model):
    with RangeServer(work):
        pass
    servers = []
    restart = threading.Timer(0.3, lambda: servers.append(RangeServer(work)))
    restart.start()
    assert read(work) == (tiny_model / WEIGHTS).read_bytes()[:8]
    restart.join()
    with servers[0]:
        pass


def test_a_model_that_is_replaced_after_staging_is_never_read(work, bucket):
    with RangeServer(work):
        read(work)
        bucket.store.write(f"model/{WEIGHTS}", bucket.store.read(f"model/{WEIGHTS}").content[::-1])
        with pytest.raises(JobError, match="was replaced"):
            read(work)
    with RangeServer(work), pytest.raises(JobError, match="has changed since this attempt began"):
        read(work)
