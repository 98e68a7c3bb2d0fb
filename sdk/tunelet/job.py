"""`FineTuneJob`: a job manifest, with its status if it was read from a cluster."""

import copy
import os
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, Unpack

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

import tunelet_api.spec
from tunelet.manifest import job_document, manifest_error
from tunelet.spec import Spec
from tunelet_api.schema import explain
from tunelet_api.scores import Scores
from tunelet_api.spec import GROUP, KIND, VERSION
from tunelet_api.status import Status

Object = dict[str, Any]
"""A Kubernetes object, as its JSON."""


def without_resource_type(name: str) -> str:
    """Returns a job's name without the resource type that `kubectl get` prints before it, such as `ftj/`."""
    return re.sub(rf"^(ftj|finetunejobs?)(\.{GROUP})?/", "", name)


def status_of(job: Object) -> Status:
    """Parses a FineTuneJob's status."""
    return Status.model_validate(job.get("status") or {})


def is_finished(job: Object) -> bool:
    """Returns whether the job has ended and the operator has seen its last edit, which may restart it."""
    status = status_of(job)
    return status.holds("Finished") and status.observed_generation == job["metadata"]["generation"]


class FineTuneJob:
    """A job. The keywords are the sections of `spec`, spelled as in YAML:

        FineTuneJob("intents", model={"uri": "hf://Qwen/Qwen3-0.6B"}, data={"train": ["s3://data/train.csv"]})

    Raises `UserError` if the job is invalid.
    """

    manifest: Object
    """The job as JSON. It has only the fields that were set, unless it comes from a cluster."""
    directory: Path | None = None
    """The folder of its file, to which its paths are relative. Without one they are relative to the working one."""

    def __init__(
        self,
        name: str,
        *,
        namespace: str | None = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        **spec: Unpack[Spec],
    ) -> None:
        metadata = {"namespace": namespace, "labels": dict(labels or {}), "annotations": dict(annotations or {})}
        self.manifest = {
            "apiVersion": f"{GROUP}/{VERSION}",
            "kind": KIND,
            "metadata": {"name": name} | {key: value for key, value in metadata.items() if value},
            "spec": to_jsonable_python(spec),  # A copy, with each `Path` as text.
        }
        self.validated()

    @classmethod
    def from_cluster(cls, stored: Object) -> Self:
        """Wraps an object that an API server has validated. It may have fields that this release does not know."""
        job = cls.__new__(cls)
        job.manifest = stored
        return job

    @classmethod
    def from_dict(cls, manifest: Mapping[str, Any]) -> Self:
        """Returns the job of a whole job manifest, with its `apiVersion`, `kind`, `metadata` and `spec`."""
        job = cls.from_cluster(copy.deepcopy(dict(manifest)))
        job.validated()
        return job

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Reads the one FineTuneJob of a YAML file. Other documents beside it, such as its Secret, are skipped."""
        job = cls.from_cluster(job_document(Path(path)))
        job.directory = Path(path).absolute().parent
        job.validated(location=path)
        return job

    def validated(self, location: object = KIND) -> tunelet_api.spec.FineTuneJob:
        """Returns the job as the API's model, or raises `UserError`, whose message begins with `location`."""
        try:
            return tunelet_api.spec.FineTuneJob.model_validate(self.manifest)
        except ValidationError as error:
            count = error.error_count()
            problems = explain(error) if count == 1 else f"{count} errors\n{textwrap.indent(explain(error), '  ')}"
            raise manifest_error(location, problems) from None

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def namespace(self) -> str | None:
        namespace = self.manifest["metadata"].get("namespace")
        return str(namespace) if namespace else None

    @property
    def spec(self) -> tunelet_api.spec.Spec:
        """The spec with its defaults, in Python's spelling: `job.spec.training.global_batch_size`."""
        return self.validated().spec

    @property
    def status(self) -> Status:
        """The status when the job was read. It is empty for a job that does not come from a cluster."""
        return status_of(self.manifest)

    @property
    def scores(self) -> Scores:
        """Each metric of the base and of the tuned model. It is empty until the job has scored them."""
        return self.status.scores or {}

    def __repr__(self) -> str:
        phase = self.status.phase
        return f"<FineTuneJob {self.name}: {phase}>" if phase else f"<FineTuneJob {self.name}>"
