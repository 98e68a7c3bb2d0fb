"""`Client`: the jobs of a cluster."""

import builtins
import logging
import os
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from tunelet import local, progress
from tunelet.errors import JobFailedError, NotFoundError, UnreachableError, UserError
from tunelet.job import FineTuneJob, Object, is_finished, without_resource_type
from tunelet.logs import follow_log, read_log
from tunelet.spec import Spec
from tunelet_api.scores import Scores
from tunelet_api.spec import GROUP, PLURAL, VERSION

if TYPE_CHECKING:
    from tunelet.api import Api

log = logging.getLogger("tunelet.client")

_POLL_SECONDS = 1
_WRITE_OPTIONS = {"fieldManager": "tunelet", "fieldValidation": "Strict"}
_NOT_INSTALLED = "the cluster has no FineTuneJobs: Tunelet's chart is not installed"


class Client:
    """Submits and follows jobs. The arguments and their defaults are those of kubectl; in a pod, its service account.

    It reads the kubeconfig at its first request. A method takes a job, or the name of one in the client's namespace.
    """

    def __init__(
        self,
        namespace: str | None = None,
        context: str | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
    ) -> None:
        self.namespace = namespace
        self.context = context
        self.kubeconfig = str(Path(kubeconfig).expanduser().absolute()) if kubeconfig else None

    @cached_property
    def api(self) -> "Api":
        """The connection. Raises `UserError` if no cluster is configured."""
        # Not at the top, so that `run` and the commands that need no cluster do not import `kubernetes`.
        from tunelet.api import Api
        from tunelet.kubeconfig import find_context

        return Api(find_context(self.context, self.kubeconfig), self.namespace)

    def _locate(self, job: FineTuneJob | str) -> tuple[str, str]:
        """Returns a job's namespace and name."""
        if isinstance(job, str):
            return self.api.namespace, without_resource_type(job)
        return job.namespace or self.api.namespace, job.name

    def _request(
        self, method: str, job: FineTuneJob | str, body: Object | None = None, kind: str | None = None, **query: str
    ) -> Object:
        namespace, name = self._locate(job)
        path = self.api.path(PLURAL, name, group=f"{GROUP}/{VERSION}", namespace=namespace)
        try:
            return self.api.request(method, path, body, kind, **query)
        except NotFoundError as error:
            if '" not found' not in str(error):
                raise NotFoundError(_NOT_INSTALLED) from None
            raise NotFoundError(f"in the namespace {namespace}, {error}") from None

    def submit(self, job: FineTuneJob) -> FineTuneJob:
        """Creates the job, or updates the one of its name, as `kubectl apply --server-side` does."""
        if self.namespace and job.namespace not in (None, self.namespace):
            raise UserError(f"the job's namespace is {job.namespace}, and the client's is {self.namespace}")
        metadata = job.manifest["metadata"]
        body = {name: job.manifest[name] for name in ("apiVersion", "kind", "spec")}
        body["metadata"] = {name: metadata[name] for name in ("name", "labels", "annotations") if metadata.get(name)}
        stored = self._request("PATCH", job, body, "application/apply-patch+yaml", force="true", **_WRITE_OPTIONS)
        return FineTuneJob.from_cluster(stored)

    def edit(self, job: FineTuneJob | str, **spec: Unpack[Spec]) -> FineTuneJob:
        """Merges fields into a job's spec. A list is replaced whole, and None removes a field."""
        stored = self._request("PATCH", job, {"spec": spec}, "application/merge-patch+json", **_WRITE_OPTIONS)
        return FineTuneJob.from_cluster(stored)

    def get(self, job: FineTuneJob | str) -> FineTuneJob:
        """Returns the job as it is now, with its status."""
        return FineTuneJob.from_cluster(self._request("GET", job))

    def list(self, selector: str | None = None, *, all_namespaces: bool = False) -> builtins.list[FineTuneJob]:
        """Returns the jobs, or those that match a label selector such as `team=nlp`."""
        group = f"{GROUP}/{VERSION}"
        path = f"/apis/{group}/{PLURAL}" if all_namespaces else self.api.path(PLURAL, group=group)
        try:
            return [FineTuneJob.from_cluster(stored) for stored in self.api.list(path, selector)]
        except NotFoundError:
            raise NotFoundError(_NOT_INSTALLED) from None

    def delete(self, job: FineTuneJob | str) -> None:
        """Deletes the job and its pods. Its output stays."""
        self._request("DELETE", job, propagationPolicy="Background")

    def watch(self, job: FineTuneJob | str, *, timeout: float | None = None) -> Iterator[FineTuneJob]:
        """Yields the job every second, until it has finished. Raises TimeoutError after `timeout` seconds.

        Once the job is found, it retries, so that a watch of days outlasts an outage of the API server.
        """
        started = time.monotonic()
        current = self.get(job)
        yield current
        while not is_finished(current.manifest):
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimeoutError(f"after {timeout:g} s, {current.name} is {progress.summary(current.status)}")
            time.sleep(_POLL_SECONDS)
            try:
                current = self.get(current)
            except NotFoundError:
                raise NotFoundError("the job was deleted, by someone or by its TTL, before its end was seen") from None
            except UnreachableError as error:
                log.warning("%s; trying again", error)
            else:
                yield current

    def wait(self, job: FineTuneJob | str, *, timeout: float | None = None, quiet: bool = False) -> FineTuneJob:
        """Returns the job once it has succeeded, and shows its progress unless `quiet`.

        Raises `JobFailedError` if it fails. A timeout or an interrupt ends only the waiting, and the job runs on.
        """
        with progress.display(quiet) as show:
            for current in self.watch(job, timeout=timeout):
                show(current)
        failed = current.status.condition("Failed")
        if failed and failed.status == "True":
            raise JobFailedError(failed.reason, failed.message, current.scores)
        return current

    def scores(self, job: FineTuneJob | str) -> Scores:
        """Returns each metric of the base and of the tuned model. It is empty until the job has scored them."""
        return self.get(job).scores

    def suspend(self, job: FineTuneJob | str, *, timeout: float | None = None) -> FineTuneJob:
        """Has the job store a checkpoint, and returns it once its GPUs are free, or once it has finished."""
        current = self.get(job)
        if is_finished(current.manifest):  # An edit would restart a failed job.
            return current
        generation = self.edit(job, run={"suspend": True}).manifest["metadata"]["generation"]
        for current in self.watch(job, timeout=timeout):
            if current.status.holds("Suspended") and (current.status.observed_generation or 0) >= generation:
                break
        return current

    def resume(self, job: FineTuneJob | str) -> FineTuneJob:
        """Lets a suspended job continue from its checkpoint."""
        return self.edit(job, run={"suspend": None})

    def logs(self, job: FineTuneJob | str, *, node: int | None = None, previous: bool = False) -> str:
        """Returns what the newest attempt's containers have logged, in time order.

        The log is that of pod `node`, or else of pod 0 and any that has failed. `previous` takes the last crash.
        """
        return "".join(f"{line}\n" for line in read_log(self.api, self.get(job), node, previous))

    def follow_logs(self, job: FineTuneJob | str, *, node: int | None = None) -> Iterator[str]:
        """Yields each line as it is logged, across restarts, until the job has finished."""
        return follow_log(self.api, self.watch(job), node)

    def pull(
        self,
        job: FineTuneJob | str,
        out: str | os.PathLike[str] | None = None,
        *,
        merged: bool = False,
        step: int | None = None,
        endpoint: str | None = None,
    ) -> Path:
        """Does what `tunelet pull` does, and returns the folder. `out` is new or empty; default: the job's name."""
        namespace, name = self._locate(job)
        folder = Path(out or name).expanduser().absolute()
        options = {
            "namespace": namespace,
            "context": self.api.context.name,
            "kubeconfig": self.kubeconfig,
            "step": step,
            "endpoint": endpoint,
        }
        flags = [f"--{option}={value}" for option, value in options.items() if value is not None]
        if merged:
            flags.append("--merged")
        local.command("pull", *flags, "--", f"ftj/{name}", str(folder))
        return folder
