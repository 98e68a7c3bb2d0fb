"""Runs a job with `tunelet run`."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from tunelet_api.stored import METRICS, StepMetrics, parse_metrics


def manifest(name: str, spec: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": "tunelet.dev/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": name}, "spec": spec}


def run(folder: Path, name: str, spec: dict[str, Any]) -> tuple[Path, list[StepMetrics]]:
    """Gives `final/` and its metrics."""
    job = folder / f"{name}.yaml"
    job.write_text(json.dumps(manifest(name, spec | {"output": {"uri": name}})), encoding="utf-8")
    subprocess.run([sys.executable, "-m", "tunelet_cli", "run", job], check=True, stdout=sys.stderr)
    final = folder / name / "final"
    return final, parse_metrics((final / METRICS).read_bytes())
