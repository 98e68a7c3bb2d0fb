"""Reads an output on a PersistentVolumeClaim from outside the cluster, through a pod that mounts it read-only."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from tunelet import Client, FineTuneJob, ForbiddenError, NotFoundError, UserError
from tunelet.job import Object
from tunelet.logs import children
from tunelet_api import volumes
from tunelet_api.defaults import as_run
from tunelet_sidecar.storage.store import Versioned

_MOUNT = PurePosixPath("/volume")
_CONTAINER = "reader"
_START_SECONDS = 600
_IDLE_SECONDS = 300
_FATAL_REASONS = ("CreateContainerConfigError", "ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName")

# The pod ends once no command has run for a while, so that it frees the claim even if this process is killed.
_IDLE = f"""
import os, time
idle = 0
while idle < {_IDLE_SECONDS}:
    time.sleep(1)
    idle = 0 if sum(name.isdigit() for name in os.listdir("/proc")) > 1 else idle + 1
"""
_LIST = """
import json, os, sys
def fail(error):
    if not isinstance(error, (FileNotFoundError, NotADirectoryError)):
        sys.exit(str(error))
paths = [os.path.join(folder, name) for folder, _, names in os.walk(sys.argv[1], onerror=fail) for name in names]
print(json.dumps({os.path.relpath(path, sys.argv[1]): os.lstat(path).st_size for path in paths}))
"""


def job_for(client: Client, uri: str) -> FineTuneJob:
    """Returns the job whose image and user the pod takes: the newest that has written to the claim, else any other."""
    claim, _ = volumes.split(uri)

    def rank(job: FineTuneJob) -> tuple[bool, str]:
        output = job.status.output_uri or job.manifest["spec"].get("output", {}).get("uri")
        return f"{output}/".startswith(f"{volumes.SCHEME}{claim}/"), job.manifest["metadata"]["creationTimestamp"]

    jobs = [job for job in client.list() if job.status.trainer_image]
    if not jobs:
        raise UserError(f"reading {uri} takes a pod with a job's image, and no job in {client.api.namespace} has run")
    return max(jobs, key=rank)


def _reader_pod(claim: str, image: str, job_pod: Object) -> Object:
    """Builds the pod. It runs as the user of `job_pod`, a pod's spec, and if possible on its node."""
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}} | job_pod.get("securityContext", {})
    if "fsGroup" in security:  # As a plain group, it does not make the kubelet change any file's owner.
        security["supplementalGroups"] = [*security.get("supplementalGroups", ()), security.pop("fsGroup")]
    container = {
        "name": _CONTAINER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python", "-c", _IDLE],
        "volumeMounts": [{"name": "volume", "mountPath": str(_MOUNT), "readOnly": True}],
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": claim, "readOnly": True}}],
        "securityContext": security,
        "imagePullSecrets": job_pod.get("imagePullSecrets", []),
        "tolerations": job_pod.get("tolerations", []),
        "automountServiceAccountToken": False,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
    }
    if "nodeName" in job_pod:  # That node has the image, and a ReadWriteOnce volume may be attached to it.
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [job_pod["nodeName"]]}]}
        preferences = [{"weight": 100, "preference": term}]
        spec["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferences}}
    metadata = {"generateName": "tunelet-pull-", "labels": {"app.kubernetes.io/name": "tunelet-pull"}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _obstacle(pod: Object) -> tuple[str, str]:
    """Returns the reason and the message with which a pod is not running."""
    status = pod["status"]
    states = [state for container in status.get("containerStatuses", ()) for state in container["state"].values()]
    states += [condition for condition in status.get("conditions", ()) if condition["status"] == "False"]
    first = next(iter(states), status)
    return first.get("reason", status["phase"]), first.get("message", "")


class VolumeStore:
    """The reading half of a `Store` at a `pvc://` URI. It works inside `mounted()`."""

    def __init__(self, client: Client, job: FineTuneJob, uri: str) -> None:
        self._api = client.api
        self._job = job
        self._uri = uri
        self._claim, path = volumes.split(uri)
        self._root = _MOUNT / path
        self._pod = ""

    def _await_running(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        last_reason = "Pending"
        while True:
            pod = self._api.get(self._api.path("pods", self._pod))
            if pod["status"]["phase"] == "Running":
                return
            reason, message = _obstacle(pod)
            cause = f"{reason} {message}".strip()
            if pod["status"]["phase"] != "Pending" or reason in _FATAL_REASONS or time.monotonic() > deadline:
                raise UserError(f"the pod that reads {self._uri} does not start: {cause}")
            if reason != last_reason:
                logging.getLogger("tunelet.cli").info("Waiting for the pod %s: %s", self._pod, cause)
            last_reason = reason
            time.sleep(0.5)

    @contextmanager
    def mounted(self) -> Iterator[None]:
        """Runs the pod for the length of the block."""
        api = self._api
        image = self._job.status.trainer_image
        if image is None:
            raise UserError(f"{self._job.name} has not started")
        try:
            with suppress(ForbiddenError):  # The pod of a missing claim would only wait.
                api.get(api.path("persistentvolumeclaims", self._claim))
            pods = sorted(children(api, self._job, "pods"), key=lambda pod: pod["metadata"]["creationTimestamp"])
            job_pod = pods[-1] if pods else as_run(self._job.manifest)["spec"].get("podTemplate", {})
            created = api.request("POST", api.path("pods"), _reader_pod(self._claim, image, job_pod.get("spec", {})))
            self._pod = created["metadata"]["name"]
            try:
                self._await_running()
                yield
            finally:
                with suppress(NotFoundError):
                    api.request("DELETE", api.path("pods", self._pod))
        except ForbiddenError as error:
            raise ForbiddenError(f"reading {self._uri} takes a pod and pods/exec: {error}") from None

    def _run(self, *command: str) -> Iterator[bytes]:
        from tunelet.pod_exec import output_of  # It imports `kubernetes`, which other sources do not need.

        return output_of(self._api, self._pod, _CONTAINER, list(command))

    def _exists(self, key: str) -> bool:
        folder, _, name = key.rpartition("/")
        return name in self.sizes(folder)

    def uri(self, key: str = "") -> str:
        return f"{self._uri}/{key}" if key else self._uri

    def in_place(self, folder: str) -> None:
        return None

    def sizes(self, folder: str) -> dict[str, int]:
        return dict(json.loads(b"".join(self._run("python", "-IS", "-c", _LIST, str(self._root / folder)))))

    def read(self, key: str) -> Versioned | None:
        if not self._exists(key):
            return None
        return Versioned(b"".join(self._run("cat", str(self._root / key))), version="")

    def download(self, key: str, target: Path) -> bool:
        if not self._exists(key):
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            file.writelines(self._run("cat", str(self._root / key)))
        return True
