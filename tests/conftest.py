import gc
import os
import shutil
import signal
import uuid
from functools import cache

import boto3
import pytest
from hypothesis import settings

import devcluster
from tests.kit import azurite, programs, servers, tiny
from tests.kit.ceph import radosgw
from tests.kit.gcs import TOKEN, MockGcs
from tests.kit.parts import need
from tunelet_pod.environment import disable_hub_kernels

# Whatever the user's own logins are, no test sees them. With keys, no client asks a metadata server.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "KUBERNETES_"))]:
    del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ACCESS_KEY_ID": "test-access-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
    "AZURE_STORAGE_ACCOUNT_NAME": "tests",
    "AZURE_STORAGE_ACCOUNT_KEY": "dGVzdC1hY2NvdW50LWtleQ==",
    "GOOGLE_BEARER_TOKEN": TOKEN,
    "KUBECONFIG": os.devnull,
}

# A shell starts a background command with SIGINT ignored. Every process that a test interrupts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

disable_hub_kernels()  # The references, too, are plain transformers.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The cluster runs until the session ends, and would slow down whatever came after its tests."""
    items.sort(key=lambda item: item.get_closest_marker("cluster") is not None)


def pytest_collection_finish():
    """Spares the garbage collector the million objects of torch and transformers."""
    gc.freeze()


def pytest_sessionfinish():
    programs.stop()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A function that returns the folder of a family's tiny model, and saves each only once."""
    return cache(lambda family, **settings: tiny.save_model(tmp_path_factory.mktemp(family), family, **settings))


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return tiny.save_data(tmp_path_factory.mktemp("data") / "train.jsonl")


@pytest.fixture(scope="module")
def plain_matmuls():
    """Has a module's forked jobs compute with torch's own matmul, as jobs on a GPU do.

    oneDNN compiles a kernel for each new shape, which is over half of a tiny job's time. With AVX-512 it stays on
    in training/test_methods.py and end_to_end/test_same_result.py, which have every strategy, method and dtype.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(programs.PLAIN_MATMULS, "1")
        yield


@pytest.fixture(scope="session")
def program():
    """Finds minio, weed or helm, installing it if need be."""

    def find(name):
        need(shutil.which(name) or shutil.which("micromamba"), f"{name}, or micromamba to install it")
        return shutil.which(name) or str(devcluster.tools() / name)

    return find


@pytest.fixture(scope="session")
def minio(program, tmp_path_factory):
    """The endpoint of a real S3 server."""
    with servers.minio(program("minio"), tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def seaweedfs(program, tmp_path_factory):
    """The endpoint of a second implementation of S3."""
    with servers.seaweedfs(program("weed"), tmp_path_factory.mktemp("seaweedfs")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def ceph(tmp_path_factory):
    """The endpoint of Ceph's S3 gateway."""
    with radosgw(tmp_path_factory.mktemp("ceph")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    """The endpoint of Azurite."""
    with azurite.serve(tmp_path_factory.mktemp("azurite")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def gcs():
    """A mock of Google Cloud Storage. It also stands in for the metadata server, should a client look for one."""
    with MockGcs() as server, pytest.MonkeyPatch.context() as patch:
        for variable in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            patch.setenv(variable, server.endpoint.removeprefix("http://"))
        yield server


@pytest.fixture
def s3(minio):
    return boto3.client("s3", endpoint_url=minio)


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.create_bucket(Bucket=name)
    return name
