"""A command's job manifest, as the models that the pods' programs take."""

from pathlib import Path

import tunelet
from tunelet import UserError as UserError
from tunelet_api.spec import CLUSTER_RULES, FineTuneJob, Spec


def load_job(path: Path) -> FineTuneJob:
    """Returns the validated FineTuneJob of a job manifest."""
    return tunelet.FineTuneJob.from_file(path).validated()


def require_output(path: Path, spec: Spec) -> None:
    """Raises if a job that is to run on this machine has no `output.uri`."""
    if not spec.output.uri:
        raise UserError(f"{path}: output.uri is required, as only a cluster has a default. Add `output: {{uri: out}}`")


def cluster_violations(spec: Spec) -> list[str]:
    """Returns a message for each setting that `tunelet run` accepts and a cluster refuses."""
    broken_rules = [rule.message for rule in CLUSTER_RULES if not rule.holds(spec)]
    return [*broken_rules, *spec.resources.faults()]
