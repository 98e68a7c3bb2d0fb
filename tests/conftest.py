import os
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid

import boto3
import pytest
from hypothesis import settings

import devcluster
from tests.kit import tiny
from tests.kit.parts import need

# Whatever the user's own AWS set-up is, no test sees it.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ACCESS_KEY_ID": "test-access-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The cluster runs until the session ends, and would slow down whatever came after its tests."""
    items.sort(key=lambda item: item.get_closest_marker("cluster") is not None)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return tiny.save_data(tmp_path_factory.mktemp("data") / "train.jsonl")


@pytest.fixture(scope="session")
def program():
    """Finds minio or helm, installing it if need be."""

    def find(name):
        need(shutil.which(name) or shutil.which("micromamba"), f"{name}, or micromamba to install it")
        return shutil.which(name) or str(devcluster.tools() / name)

    return find


@pytest.fixture(scope="session")
def minio(program, tmp_path_factory):
    """The endpoint of a real S3 server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    folder = tmp_path_factory.mktemp("minio")
    environment = {
        "HOME": str(folder),
        "PATH": os.environ["PATH"],
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [program("minio"), "server", folder / "data", "--address", address, "--quiet"]
    with subprocess.Popen(command, env=environment) as server:
        try:
            for _ in range(300):
                try:
                    urllib.request.urlopen(f"http://{address}/minio/health/cluster").close()
                    break
                except OSError:
                    time.sleep(0.1)
            yield f"http://{address}"
        finally:
            server.kill()


@pytest.fixture
def s3(minio):
    return boto3.client("s3", endpoint_url=minio)


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.create_bucket(Bucket=name)
    return name
