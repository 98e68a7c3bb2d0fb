"""A job on a cluster, through kubectl, so that every kubeconfig and login plugin works as it does there."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

from tunelet_api.spec import GROUP, PLURAL
from tunelet_api.status import Status
from tunelet_cli.manifest import UserError

Object = dict[str, Any]


class UnreachableError(UserError):
    """Asking again may help."""


@dataclass(frozen=True)
class Cluster:
    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    def command(self, *arguments: str) -> list[str]:
        if not shutil.which("kubectl"):
            raise UserError("this command needs kubectl, which is not on PATH")
        return ["kubectl", *(f"--{name}={value}" for name, value in vars(self).items() if value), *arguments]

    def run(self, *arguments: str) -> str:
        done = subprocess.run(self.command(*arguments), capture_output=True, text=True, errors="replace")
        if done.returncode:
            said = (done.stderr.strip().splitlines() or ["kubectl failed"])[-1]
            lasting = re.search(r"\((NotFound|Forbidden)\)|doesn't have a resource type", said)
            raise (UserError if lasting else UnreachableError)(
                re.sub(r"^(error|Error from server \(\w+\)): ", "", said)
            )
        return done.stdout

    def get(self, kind: str, *selection: str) -> Object:
        found: Object = json.loads(self.run("get", kind, "--output=json", "--request-timeout=30s", *selection))
        return found

    def job(self, name: str) -> Object:
        """Also as `kubectl get` prints it, after its kind and a slash."""
        return self.get(f"{PLURAL}.{GROUP}", "--", re.sub(r"^(ftj|finetunejob)[^/]*/", "", name))

    def pods(self, job: Object) -> list[Object]:
        return list(self.get("pods", f"--selector={GROUP}/uid={job['metadata']['uid']}")["items"])


def status_of(job: Object) -> Status:
    return Status.model_validate(job.get("status", {}))


def is_finished(job: Object) -> bool:
    """Not while the operator has yet to see an edit, which starts a failed job again."""
    status = status_of(job)
    return status.holds("Finished") and status.observed_generation == job["metadata"]["generation"]
