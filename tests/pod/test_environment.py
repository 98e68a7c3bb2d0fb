import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from tests.kit import local, tiny
from tunelet_model import onednn
from tunelet_pod.environment import ONEDNN_CACHE_CAPACITY, trainer_environment


def test_the_allocator_gets_expandable_segments():
    assert trainer_environment({})["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_users_allocator_settings_take_precedence(variable):
    settings = [value for name, value in trainer_environment({variable: "mine"}).items() if "ALLOC" in name]
    assert settings == ["mine"]


@pytest.fixture
def hub_requests(monkeypatch):
    """The paths that are requested from a mock Hub."""
    paths = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("USE_HUB_KERNELS", "YES")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield paths
        server.shutdown()


@pytest.mark.slow
def test_a_config_that_names_a_kernel_on_the_hub_fetches_nothing(hub_requests, tiny_data, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"attn_implementation": "kernels-community/flash-attn2"}))
    # With these two, `stage` imports bitsandbytes, which on some CPUs asks for a kernel too.
    sections = {"model": {"quantization": {}}, "output": {"merged": True}}
    stderr = local.tunelet("run", local.write_job(tmp_path, model, tiny_data, **sections), code=1).stderr
    assert "ModelInvalid" in stderr
    assert hub_requests == []


@pytest.mark.parametrize(
    ("inherited", "spins"), [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)]
)
def test_threads_spin_briefly_unless_the_user_says_otherwise(inherited, spins):
    assert trainer_environment(inherited).get("GOMP_SPINCOUNT") == spins


@pytest.mark.skipif(not onednn.supports(torch.device("cpu"), torch.float32), reason="this CPU has no oneDNN")
def test_onednn_does_not_keep_a_kernel_for_every_shape():
    """A shape is compiled again only if both caches have dropped it."""
    script = (
        "import torch; from tunelet_model.compat.torch import onednn_linear\n"
        f"for rows in (1000, 1000, *range(1, {ONEDNN_CACHE_CAPACITY} + 2), 1000):\n"
        "    onednn_linear(torch.ones(rows, 8), torch.ones(8, 8), None)"
    )
    environment = trainer_environment(os.environ) | {"ONEDNN_VERBOSE": "profile_create"}
    log = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert len(re.findall("cache_miss.*mb1000ic", log)) == 2
