"""`tunelet` as a user starts it."""

import json
import subprocess
import sys
from pathlib import Path

from tests.kit.manifests import manifest

TUNELET = Path(sys.executable).with_name("tunelet")


def write_job(folder, model, data, /, **sections):
    """The output is `out`, beside the manifest, unless it is given."""
    inputs = {"model": {"uri": str(model)}, "data": {"train": [str(data)]}, "output": {"uri": "out"}}
    merged = inputs | {name: inputs[name] | value if name in inputs else value for name, value in sections.items()}
    folder.mkdir(exist_ok=True)
    (folder / "job.yaml").write_text(json.dumps(manifest(**merged)))
    return folder / "job.yaml"


def start(*arguments, **options):
    return subprocess.Popen([TUNELET, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def tunelet(*arguments, code=0, **options):
    done = subprocess.run([TUNELET, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done
