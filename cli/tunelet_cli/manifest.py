"""A command's job manifest, as the models that the pods' programs take."""

from pathlib import Path

import tunelet
from tunelet import UserError as UserError
from tunelet_api.spec import CLUSTER_RULES, FineTuneJob, Spec


def load_job(path: Path) -> FineTuneJob:
    """Returns the validated FineTuneJob of a job manifest."""
    return tunelet.FineTuneJob.from_file(path).validated()


def cluster_violations(spec: Spec) -> list[str]:
    """Returns a message for each setting that `tunelet run` accepts and a cluster refuses."""
    broken_rules = [rule.message for rule in CLUSTER_RULES if not rule.holds(spec)]
    return [*broken_rules, *spec.resources.faults()]
