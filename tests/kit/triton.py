"""The CUDA image's triton and liger-kernel, in a folder of their own. The CPU build of torch comes without them."""

import fcntl
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.lock_cuda import CUDA, read_pins
from tests.kit import gpus
from tests.kit.parts import CHECKOUT, need


def installed() -> Path:
    """Returns the folder, which is on no path. It is made at first use."""
    pins = read_pins(CUDA.read_text())
    folder = CHECKOUT / ".venv/triton" / f"{pins['triton']}-liger-{pins['liger-kernel']}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _install(folder)
    return folder


def add_to_path() -> None:
    """Lets this process import them, if its GPU is simulated."""
    if gpus.IS_SIMULATED:
        sys.path.append(str(installed()))


def _install(folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / "packages"
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--constraint", CUDA, "--target", draft]
        done = subprocess.run([*pip, "triton", "liger-kernel"], capture_output=True, text=True)
        need(done.returncode == 0, f"triton and liger-kernel, which pip could not install:\n{done.stderr}")
        draft.rename(folder)
