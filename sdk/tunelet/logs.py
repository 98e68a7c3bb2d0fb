"""Reads a pod's three containers as one log, and follows it across attempts."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from tunelet.errors import ForbiddenError, UnreachableError, UserError
from tunelet.job import FineTuneJob, Object, is_finished
from tunelet_api.spec import GROUP
from tunelet_api.status import Phase

if TYPE_CHECKING:
    from tunelet.api import Api

log = logging.getLogger("tunelet.client")


class Source(NamedTuple):
    """One run of a container, whose log can be read."""

    namespace: str
    pod: str
    container: str
    container_id: str

    def path(self, api: "Api") -> str:
        return api.path("pods", self.pod, "log", namespace=self.namespace)


def children(api: "Api", job: FineTuneJob, plural: str) -> list[Object]:
    """Returns the job's objects of one resource, of all attempts."""
    return api.list(api.path(plural, namespace=job.namespace), f"{GROUP}/uid={job.manifest['metadata']['uid']}")


def _attempt(child: Object) -> int:
    return int(child["metadata"]["labels"][f"{GROUP}/attempt"])


def _containers(pod: Object) -> list[Object]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def _is_selected(pod: Object, node: int | None) -> bool:
    """Selects that node's pod or, without `node`, pod 0 and any pod that has failed."""
    index = int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])
    if node is not None:
        return index == node
    failed = any(container["state"].get("terminated", {}).get("exitCode") for container in _containers(pod))
    return index == 0 or (failed and "deletionTimestamp" not in pod["metadata"])


def _sources(pods: list[Object], node: int | None) -> Iterator[Source]:
    """Yields each container that has started in the selected pods."""
    for pod in pods:
        if not _is_selected(pod, node):
            continue
        metadata = pod["metadata"]
        for container in _containers(pod):
            if container.get("containerID") and "waiting" not in container["state"]:
                yield Source(metadata["namespace"], metadata["name"], container["name"], container["containerID"])


def _saved_logs(api: "Api", job: FineTuneJob, pods: list[Object], node: int | None) -> list[Object]:
    """Returns the ConfigMaps in which the operator has saved the logs of pod 0 at a suspension, if that pod is gone."""
    if node or not job.status.restarts or any(_attempt(pod) >= job.status.restarts for pod in pods):
        return []
    try:
        saved = children(api, job, "configmaps")
    except ForbiddenError:
        if not pods and job.status.phase == Phase.SUSPENDED:
            raise
        return []
    existing = {pod["metadata"]["name"] for pod in pods}
    return [config_map for config_map in saved if config_map["metadata"]["name"] not in existing]


def read_log(api: "Api", job: FineTuneJob, node: int | None, previous: bool) -> list[str]:
    """Returns the lines of the newest attempt that has a log, in time order. `previous` skips the current attempt."""
    pods = [pod for pod in children(api, job, "pods") if any(_sources([pod], node))]
    saved = []
    if previous:
        pods = [pod for pod in pods if _attempt(pod) < job.status.restarts]
    else:
        saved = _saved_logs(api, job, pods, node)
    if not pods and not saved:
        running = job.status.condition("Running")
        raise UserError(f"no such pod of this job has a log. {running.message if running else ''}".strip())
    newest = max(map(_attempt, [*pods, *saved]))  # Between two attempts, this is the one that has ended.

    texts = [text for config_map in saved if _attempt(config_map) == newest for text in config_map["data"].values()]
    for source in _sources([pod for pod in pods if _attempt(pod) == newest], node):
        content = api.read(source.path(api), container=source.container, timestamps="true")
        texts.append(content.decode(errors="replace"))
    lines = [line.partition(" ") for text in texts for line in text.split("\n") if line]
    return [text for _timestamp, _, text in sorted(lines, key=lambda line: line[0])]


class _Stream(threading.Thread):
    """Queues one container's lines after the timestamp `since`, so that a new stream resumes where one broke off."""

    def __init__(self, api: "Api", source: Source, since: str, lines: SimpleQueue[str]) -> None:
        super().__init__(daemon=True)
        self.last_timestamp = since
        self.is_broken = False
        self._api = api
        self._lines = lines
        query = {"container": source.container, "follow": "true", "timestamps": "true"}
        if since:
            query["sinceTime"] = since
        self._reply = api.open("GET", source.path(api), query)
        self.start()

    def run(self) -> None:
        since = self.last_timestamp
        try:
            for line in self._api.lines(self._reply):
                timestamp, _, text = line.decode(errors="replace").partition(" ")
                if timestamp[:1].isdigit() and timestamp > since:  # The kubelet's own errors have no timestamp.
                    self.last_timestamp = timestamp
                    self._lines.put(text)
        except UnreachableError:
            self.is_broken = True

    def stop(self) -> None:
        with suppress(OSError, RuntimeError, ValueError):  # It has ended already.
            self._reply.shutdown()


class _Follower:
    """The streams of a job's containers, from one attempt on."""

    def __init__(self, api: "Api", first_attempt: int, node: int | None) -> None:
        self._api = api
        self._first_attempt = first_attempt
        self._node = node
        self._lines = SimpleQueue[str]()
        self._completed: set[Source] = set()
        self.streams: dict[Source, _Stream] = {}

    def start_streams(self, job: FineTuneJob) -> None:
        """Starts a stream for each container that has no live one. A terminated container's log is read to its end."""
        pods = [pod for pod in children(self._api, job, "pods") if _attempt(pod) >= self._first_attempt]
        containers = [container for pod in pods for container in _containers(pod)]
        terminated = {container.get("containerID") for container in containers if "terminated" in container["state"]}
        for source in _sources(pods, self._node):
            previous = self.streams.get(source)
            if source in self._completed or (previous and previous.is_alive()):
                continue
            try:
                stream = _Stream(self._api, source, previous.last_timestamp if previous else "", self._lines)
            except ForbiddenError:
                raise
            except UserError:  # The pod has just gone, or its node does not answer.
                continue
            self.streams[source] = stream
            if source.container_id in terminated:
                stream.join()
                is_retry = previous is not None and previous.is_broken
                if not stream.is_broken or is_retry:
                    self._completed.add(source)

    def new_lines(self) -> Iterator[str]:
        for _ in range(self._lines.qsize()):
            yield self._lines.get()


def follow_log(api: "Api", states: Iterator[FineTuneJob], node: int | None) -> Iterator[str]:
    """Yields lines until the job has finished and its containers have ended. `states` is the job's watch."""
    job = next(states)
    if is_finished(job.manifest):
        yield from read_log(api, job, node, previous=False)
        return
    if job.status.phase == Phase.SUSPENDED:
        with suppress(UserError):  # It may never have had a pod.
            yield from read_log(api, job, node, previous=False)
    follower = _Follower(api, job.status.restarts, node)
    try:
        while True:
            is_done = False
            try:
                follower.start_streams(job)
                is_done = is_finished(job.manifest) and not any(map(_Stream.is_alive, follower.streams.values()))
            except UnreachableError as error:
                log.warning("%s; trying again", error)
            yield from follower.new_lines()
            if is_done:
                return
            if is_finished(job.manifest):  # The watch has ended, and the sidecar is about to.
                time.sleep(1)
            else:
                job = next(states)
    finally:
        for stream in follower.streams.values():
            stream.stop()
