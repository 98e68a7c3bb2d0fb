"""Every Triton kernel that a job launches compiles, with the image's triton, for each GPU generation.

Those are ours, Liger's, and the one that torch itself has, for outer products. bitsandbytes uses its own
CUDA library, and DeepSpeed's Triton kernels belong to features that we do not turn on. No kernel is run here.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kit import gpus, triton
from tests.kit.parts import CHECKOUT

pytestmark = pytest.mark.slow

# The limit for one thread block, by compute capability: A100, L4 and L40S, H100, B200.
SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
MAX_THREADS = 1024


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """For each compute capability, the kernels of each call's forward and backward, compiled with an empty cache."""
    folder = tmp_path_factory.mktemp("triton")
    script = Path(__file__).with_name("compile_triton.py")
    command = [sys.executable, script, folder / "report.json", *map(str, SHARED_MEMORY_KIB)]
    environment = os.environ | {
        "PYTHONPATH": gpus.with_path(triton.installed()),
        "TRITON_CACHE_DIR": str(folder / "cache"),
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "report.json").read_text())


def kernels_of(report):
    return [kernel for passes in report.values() for kernels in passes.values() for kernel in kernels]


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
def test_every_launched_kernel_compiles_and_fits_the_gpu(reports, capability):
    report = reports[str(capability)]
    for call, passes in report.items():
        assert all(passes.values()), f"a pass of {call} launched no kernel"
    for kernel in kernels_of(report):
        assert re.search(rf"^\.target sm_{capability}a?\b", kernel["ptx"], re.MULTILINE), kernel["kernel"]
        assert kernel["cubin_bytes"] > 0, kernel["kernel"]
        assert kernel["shared_bytes"] <= SHARED_MEMORY_KIB[capability] * 1024, kernel["kernel"]
        assert kernel["threads"] <= MAX_THREADS, kernel["kernel"]


def test_the_calls_reach_each_variant_of_ligers_kernels(reports):
    """Liger chooses among them by shape and by GPU."""
    ops = triton.installed() / "liger_kernel/ops"
    source = (ops / "rms_norm.py").read_text() + (ops / "swiglu.py").read_text()
    launched = set(re.findall(r"(_\w+_kernel\w*)\[", source))
    compiled = {kernel["kernel"] for report in reports.values() for kernel in kernels_of(report)}
    assert launched
    assert launched <= compiled


def test_the_calls_reach_each_of_our_kernels_and_none_adds_atomically(reports):
    sources = [path.read_text() for path in (CHECKOUT / "trainer").rglob("*.py")]
    defined = {name for source in sources for name in re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\b", source)}
    assert defined
    for report in reports.values():
        ours = [kernel for kernel in kernels_of(report) if kernel["kernel"] in defined]
        assert {kernel["kernel"] for kernel in ours} == defined
        for kernel in ours:
            assert not re.search(r"\b(atom|red)\.", kernel["ptx"]), kernel["kernel"]


def test_the_calls_reach_each_triton_kernel_that_torch_substitutes_for_an_op(reports):
    sources = [path.read_text() for path in (Path(torch.__file__).parent / "_native").rglob("*.py")]
    defined = {name for source in sources for name in re.findall(r"@triton\.jit.*\ndef (\w+)", source)}
    assert defined
    for report in reports.values():
        assert defined <= {kernel["kernel"] for kernel in kernels_of(report)}
