"""The bytes that each pod of a job keeps on its disk, fetches at a restart, and uploads at an eviction.

`tunelet plan` prints them, and `stage` compares them with the pod that it runs in.
"""

import math
from dataclasses import dataclass

from tunelet_api.placement import ExportPodChoice, Placement
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import ModelSize
from tunelet_pod.space import Space, gibibytes, quantity_for
from tunelet_sidecar.export.sizing import export_on_disk, export_size, needs_export_pod

TRANSFER_RATE = 0.5e9
"""The bytes per second that a pod is assumed to move to or from the object store."""
WRITE_RATE = 1e9
"""The bytes per second that a pod is assumed to write to its disk."""

# A float32 weight and Adam's two moments.
_CHECKPOINT_BYTES_PER_PARAMETER = 12
# One is uploading, one waits, and a stop's is being written. See `WorkDir.outbox_is_full`.
_CHECKPOINTS_ON_DISK = 3
# Any node has this much to spare for a pod that requests nothing.
_UNREQUESTED_BYTES = 10 * 2**30


@dataclass(frozen=True)
class Footprint:
    """A job's sizes in bytes, for one pod unless a name says otherwise."""

    spec: Spec
    model: ModelSize
    data: int
    """The downloaded inputs, and the tokenized examples."""
    export_pod: ExportPodChoice
    """When the final export leaves the training pods."""

    @property
    def checkpoint(self) -> int:
        """A whole checkpoint, of all pods."""
        return _CHECKPOINT_BYTES_PER_PARAMETER * self.model.trained_parameters

    @property
    def checkpoint_share(self) -> int:
        """Every strategy splits a checkpoint evenly."""
        return math.ceil(self.checkpoint / self.spec.parallel.nodes)

    @property
    def checkpoints_on_disk(self) -> int:
        """While uploads lag. The best step of `keepBest` is held back beside the others."""
        return (_CHECKPOINTS_ON_DISK + bool(self.spec.evaluation.keep_best)) * self.checkpoint_share

    @property
    def final_export_on_disk(self) -> int:
        """What pod 0 converts at the end. It is nothing if an export pod does that."""
        size = export_size(self.spec, self.model)
        if needs_export_pod(self.export_pod, size):
            return 0
        return export_on_disk(self.spec, self.model, with_formats=True)

    @property
    def exports_on_disk(self) -> int:
        """The most that pod 0 converts at a time."""
        periodic = export_on_disk(self.spec, self.model, with_formats=False)
        return max(periodic if self.spec.checkpoint.export == "every" else 0, self.final_export_on_disk)

    @property
    def disk(self) -> int:
        """The most that any pod keeps in its work directory. The model's weights are not among that."""
        return self.data + self.checkpoints_on_disk + self.exports_on_disk

    @property
    def restart(self) -> int:
        """What a pod fetches before its first step: the data, and its share of the model and of the checkpoint."""
        return self.data + math.ceil(self.model.stored_bytes / self.spec.parallel.nodes) + self.checkpoint_share

    @property
    def eviction_seconds(self) -> float:
        """The time to write a pod's share of a checkpoint, and to upload it."""
        return self.checkpoint_share / WRITE_RATE + self.checkpoint_share / TRANSFER_RATE

    def eviction_notices(self) -> list[str]:
        """Returns notices if a checkpoint cannot be stored within the grace period: what is lost, and the cures."""
        grace = self.spec.run.grace_period_seconds
        seconds = self.eviction_seconds
        if seconds <= grace:
            return []
        nodes = math.ceil(self.spec.parallel.nodes * seconds / grace)
        return [
            f"An eviction may lose the steps since the last stored checkpoint ({self._cadence()}): storing a pod's "
            f"{gibibytes(self.checkpoint_share)} takes about {seconds:.0f} s, and the grace period is {grace} s",
            f"To lose no step at an eviction, set run.gracePeriodSeconds above {math.ceil(seconds)} plus one step, if "
            f"the nodes give that much notice, or spread the job over at least {nodes} pods",
        ]

    def _cadence(self) -> str:
        checkpoint = self.spec.resolved().checkpoint
        if checkpoint.every_steps:
            return f"one every {checkpoint.every_steps} steps"
        if checkpoint.per_epoch:
            return f"{checkpoint.per_epoch} in an epoch"
        return f"one every {checkpoint.every_seconds} s"

    def check_disk(self, placement: Placement, space: Space) -> list[str]:
        """Refuses a pod on which the job cannot finish. Returns a notice if it may run out, or requests less."""
        final_export = self.final_export_on_disk if placement.node == 0 else 0
        least = self.data + max(self.checkpoint_share, final_export)
        if least > space.capacity:
            raise JobError(
                Reason.OUT_OF_DISK, space.shortfall(least, "for the data and a checkpoint or an export", self.disk)
            )
        if self.disk > space.capacity:
            return [space.shortfall(self.disk, "while uploads lag and it exports")]
        if placement.disk_request is not None and self.disk > max(placement.disk_request, _UNREQUESTED_BYTES):
            return [
                f"A pod may use {gibibytes(self.disk)} of disk, more than it requests, so a node that runs short "
                f"evicts it first. Set resources.requests.ephemeral-storage to {quantity_for(self.disk)}"
            ]
        return []
