"""Asynchronous checkpoint saving: the loop pauses to copy the state to host memory, and a thread writes that copy.

The thread runs its tasks in order, so every pod holds back and releases the same checkpoints.
"""

import shutil
from collections import deque
from collections.abc import Iterable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from tunelet_api.stored import BASELINE, METRICS
from tunelet_data.reference import Reference
from tunelet_model.checkpoint.writer import ShardWriter, copy_to_host
from tunelet_model.compat.torch import copy_tensors
from tunelet_pod import heartbeat
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir
from tunelet_trainer.memory_usage import host_can_spare
from tunelet_trainer.parallel.world import World
from tunelet_trainer.step import TrainStep

_DRAIN_SECONDS = 20


def _host_buffer(chunk: Tensor) -> Tensor:
    with torch.cuda.device_of(chunk):
        buffer = torch.empty(chunk.shape, dtype=chunk.dtype, pin_memory=chunk.is_cuda)
    # Touches every page. torch's own fill would start a second team of OpenMP threads, which slows the first.
    buffer.flatten().view(torch.uint8).numpy().fill(0)
    return buffer


class Checkpointer:
    """Saves this rank's shards into the work directory, from where the sidecar uploads them."""

    def __init__(self, work: WorkDir, world: World, train_step: TrainStep, reference: Reference | None = None) -> None:
        self._work = work
        self._reference = reference
        self._world = world
        self._train_model = train_step.train_model
        self._base_fingerprint = None
        if world.rank == 0 and work.job.spec.method == "lora":
            self._base_fingerprint = work.staged.provenance.model_fingerprint
        self._state = train_step.state()
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._plan = self._thread.submit(self._make_plan)
        self._tasks: deque[Future[Any]] = deque([self._plan])
        self._has_unreleased = False
        self._buffers: Future[list[Tensor] | None] | None = None

    def _make_plan(self) -> tuple[ShardWriter, list[Tensor]]:
        writer = ShardWriter(self._state, self._world.checkpoint_group)
        return writer, writer.chunks(self._state)

    def prepare(self) -> Future[list[Tensor] | None]:
        """Allocates the pinned buffers, once and in the background: that takes longer than copying into them."""
        if self._buffers is None:
            self._buffers = self._thread.submit(self._allocate_buffers)
        return self._buffers

    def _allocate_buffers(self) -> list[Tensor] | None:
        _, chunks = self._plan.result()
        if not host_can_spare(sum(chunk.nbytes for chunk in chunks), self._work.staged.memory):
            log.warning("The pod has no memory to spare for a copy of the state, so training waits for checkpoints")
            return None
        return [_host_buffer(chunk) for chunk in chunks]

    def save(self, step: int, supersedes: bool, is_last: bool) -> None:
        """Saves a checkpoint, which is held back from the sidecar until `release`.

        A best step cannot be skipped while uploads lag. All pods hold it back, and a better one `supersedes` it.
        The last checkpoint is written straight from the device, since no step waits for it.
        """
        self.check(wait=True)
        heartbeat.send()
        _, chunks = self._plan.result()
        buffers = None if is_last else self.prepare().result()
        if buffers:
            copy_tensors(buffers, chunks)
            if self._world.device.type == "cuda":
                torch.cuda.synchronize()
        metrics_size = self._work.metrics.stat().st_size if self._world.rank == 0 else 0
        host_chunks = buffers or map(copy_to_host, chunks)
        self._tasks.append(self._thread.submit(self._write, step, supersedes, host_chunks, metrics_size))
        self._has_unreleased = self._world.is_local_rank_zero
        self.check(wait=buffers is None)

    def _write(self, step: int, supersedes: bool, chunks: Iterable[Tensor], metrics_size: int) -> None:
        work = self._work
        world = self._world
        if supersedes and world.is_local_rank_zero:
            work.discard_held()
        # A folder for each step, since another rank may begin the next before local rank 0 has moved this one.
        folder = work.saving_checkpoint(step)
        writer, _ = self._plan.result()
        writer.write(chunks, folder)
        if world.rank == 0:
            revision = work.staged.provenance.model_revision
            self._train_model.save_config(folder, work.staged.model_name, revision, self._base_fingerprint)
            (folder / METRICS).write_bytes(work.metrics.read_bytes()[:metrics_size])
            if work.baseline.exists():
                shutil.copyfile(work.baseline, folder / BASELINE)
            if self._reference:
                self._reference.save(folder)
        world.all_reduce_sum(torch.zeros(1), world.checkpoint_group)  # A barrier: all ranks have written.
        if world.is_local_rank_zero:
            work.hold_checkpoint(step)

    def release(self) -> None:
        """Hands the saved checkpoints to the sidecar, once they are written."""
        if self._has_unreleased:
            self._tasks.append(self._thread.submit(self._work.release_held))
            self._has_unreleased = False

    def drain_after_failure(self) -> None:
        """Waits a little for a checkpoint in flight to reach the sidecar. With a dead peer it never may."""
        heartbeat.send()
        futures.wait(self._tasks, _DRAIN_SECONDS)

    def check(self, wait: bool) -> None:
        """Raises the errors of the thread's finished tasks or, with `wait`, of all its tasks."""
        while self._tasks and (wait or self._tasks[0].done()):
            self._tasks.popleft().result()
