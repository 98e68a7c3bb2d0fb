"""These tests run on the machine's GPUs or, with the CPU build of torch, on simulated ones."""

import sys

import pytest

from tests.kit import gpus, triton
from tests.kit.parts import need

gpus.set_up()


@pytest.fixture(autouse=True, scope="session")
def gpu():
    need(gpus.count(), "a GPU, or the CPU build of torch and g++ to simulate one")


@pytest.fixture
def capability(monkeypatch):
    """Chooses the simulated GPU, here and in the processes that a test starts. A real one stays what it is."""
    return lambda number: monkeypatch.setenv("SIMULATED_CAPABILITY", str(number))


@pytest.fixture
def with_triton(monkeypatch):
    """Gives this process Triton and Liger. The simulated machine lacks them, since interpreting kernels is slow.

    A test that starts a job passes it `triton.add_to_path` instead.
    """
    monkeypatch.setattr(sys, "path", sys.path.copy())
    triton.add_to_path()
