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


def bare(name: str) -> str:
    """Without the kind that `kubectl get` prints before it."""
    return re.sub(rf"^(ftj|finetunejobs?)(\.{GROUP})?/", "", name)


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
        try:  # With --request-timeout, kubectl in a pod no longer finds its service account.
            done = subprocess.run(
                self.command(*arguments), capture_output=True, text=True, errors="replace", timeout=120
            )
        except subprocess.TimeoutExpired:
            raise UnreachableError("kubectl got no answer") from None
        if done.returncode:
            said = (done.stderr.strip().splitlines() or ["kubectl failed"])[-1]
            lasting = re.search(r"\((NotFound|Forbidden)\)|doesn't have a resource type", said)
            raise (UserError if lasting else UnreachableError)(
                re.sub(r"^(error|Error from server \(\w+\)): ", "", said)
            )
        return done.stdout

    def get(self, kind: str, *selection: str) -> Object:
        found: Object = json.loads(self.run("get", kind, "--output=json", *selection))
        return found

    def job(self, name: str) -> Object:
        try:
            return self.get(f"{PLURAL}.{GROUP}", "--", bare(name))
        except UserError as error:
            if self.namespace or not str(error).endswith("not found"):
                raise
            raise UserError(f"in kubectl's current namespace (-n names another), {error}") from None

    def again(self, job: Object) -> Object:
        try:
            return self.job(job["metadata"]["name"])
        except UserError as error:
            if not str(error).endswith("not found"):
                raise
            raise UserError("the job was deleted, by someone or by its TTL, before its end was seen") from None

    def pods(self, job: Object) -> list[Object]:
        return list(self.get("pods", f"--selector={GROUP}/uid={job['metadata']['uid']}")["items"])


def status_of(job: Object) -> Status:
    return Status.model_validate(job.get("status", {}))


def is_finished(job: Object) -> bool:
    """Not while the operator has yet to see an edit, which starts a failed job again."""
    status = status_of(job)
    return status.holds("Finished") and status.observed_generation == job["metadata"]["generation"]
