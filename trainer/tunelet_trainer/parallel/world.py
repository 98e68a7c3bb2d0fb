"""`World`: this rank's device, its process groups and device meshes, and the small collectives of the training loop."""

import os
from dataclasses import replace
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tunelet_api.placement import STALL_SECONDS
from tunelet_api.spec import Parallel
from tunelet_model.range_reader import Readers
from tunelet_pod.mounts import MAX_REQUESTS
from tunelet_trainer.parallel.dims import ParallelDims

T = TypeVar("T")

_MIN_REQUESTS = 4


class World:
    """Creating it initializes `torch.distributed`. All ranks must call each method together."""

    def __init__(self, local_rank: int, parallel: Parallel, stall_seconds: int = STALL_SECONDS) -> None:
        # Longer than the watchdog's, which can say more about a hang.
        self._timeout = timedelta(seconds=stall_seconds, minutes=30)
        self.device = torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        # Flags and checkpoint plans are CPU tensors, and go over gloo also where NCCL carries the gradients.
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=self._timeout)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.is_local_rank_zero = local_rank == 0
        self.checkpoint_group = dist.new_group(backend="gloo", timeout=self._timeout) if self.size > 1 else None
        """For the thread that writes checkpoints, since the collectives of one group must come in one order."""

        self.dims = ParallelDims.of(parallel, self.size)
        assert dist.group.WORLD
        self.dp_mesh = DeviceMesh.from_group(dist.group.WORLD, self.device.type, mesh_dim_names=("dp",))
        """The data-parallel ranks."""
        self.dp_rank = self.dp_mesh.get_local_rank()
        self.expert_mesh = self._mesh_2d(self.dims.ep, ("ep_replicate", "ep")) if self.dims.ep > 1 else None
        """The same ranks as [ep_replicate, ep]. The ranks along `ep` hold each expert once."""
        self.batch_rank, self.cp_rank = divmod(self.rank, self.dims.cp)
        self.cp_group: dist.ProcessGroup | None = None
        """The ranks that share this rank's sequences, under context parallelism."""
        if self.dims.cp > 1:
            self.cp_group, _ = dist.new_subgroups(self.dims.cp, timeout=self._timeout)

    def _mesh_2d(self, shards: int, names: tuple[str, str]) -> DeviceMesh:
        """Returns the ranks as [replicas, shards]. The groups of `init_device_mesh` would have torch's timeout."""
        ranks = self.dp_mesh.mesh.view(-1, shards)
        shard_group, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), self._timeout)
        replica_group, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist(), self._timeout)
        return DeviceMesh.from_group([replica_group, shard_group], self.device.type, ranks, mesh_dim_names=names)

    def shard_over(self, shards: int) -> DeviceMesh:
        """Returns FSDP's mesh, in which each `shards` consecutive ranks hold the model once, and updates `dims`."""
        self.dims = replace(self.dims, dp_replicate=self.size // shards, dp_shard=shards)
        return self.dp_mesh if shards == self.size else self._mesh_2d(shards, ("dp_replicate", "dp_shard"))

    def readers(self, group: dist.ProcessGroup | None) -> Readers:
        """Returns the ranks of `group` as readers of a model or a checkpoint. A pod's ranks share its requests."""
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return Readers(group, self.device, max(_MIN_REQUESTS, MAX_REQUESTS // local_ranks))

    def all_reduce_sum(self, tensor: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
        """Sums the tensor in place, over `group` or all ranks, and returns it."""
        # A single process skips gloo, whose thread starts a second OpenMP pool. With more threads than cores, OpenMP
        # sleeps between operations instead of spinning, which slows the whole step.
        if self.size == 1 and tensor.is_cpu:
            return tensor
        dist.all_reduce(tensor, group=group)
        return tensor

    def all_gather(self, value: T) -> list[T]:
        """Returns each rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def any_rank_each(self, *flags: bool) -> list[bool]:
        """Returns for each flag whether any rank has it set.

        It takes log2(size) rounds of messages, where gloo's all-reduce would take twice `size`.
        """
        known = list(flags)
        distance = 1
        while distance < self.size:
            sent = torch.tensor(known, dtype=torch.uint8)
            received = torch.empty_like(sent)
            sending = dist.isend(sent, (self.rank + distance) % self.size)
            dist.recv(received, (self.rank - distance) % self.size)
            assert sending
            sending.wait()
            known = (sent | received).bool().tolist()
            distance *= 2
        return known

    def any_rank(self, flag: bool) -> bool:
        """Returns whether any rank has the flag set."""
        return self.any_rank_each(flag)[0]

    def barrier(self) -> None:
        """Waits for all ranks, without waiting for the device."""
        self.any_rank(False)

    def destroy(self) -> None:
        dist.destroy_process_group()
