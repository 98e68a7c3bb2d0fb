"""The float32 weights that ZeRO's master weights start from, once DeepSpeed has been given a model in bfloat16.

Which part a rank gets is known only after that. Weights on disk are then read again. Fetching the others again would
double the download, so the ranks keep them in host memory, each its share.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tunelet_model.loader import LayerwiseLoader
from tunelet_trainer.parallel.world import World


class UnroundedWeights:
    """All ranks make every call together."""

    def __init__(self, loader: LayerwiseLoader, world: World) -> None:
        self._loader = loader
        self._world = world
        train_model = loader.train_model
        self._trainable = train_model.trainable
        self._names = {id(train_model.get_parameter(item.path)): name for name, item in self._trainable.items()}
        self._shares: dict[str, Tensor | None] = {}

    def keep(self, block: nn.Module) -> None:
        """Notes the block's trainable parameters that rounding will change. Of a bfloat16 release, there are none."""
        for parameter in block.parameters():
            name = self._names.pop(id(parameter), None)
            values = parameter.detach().flatten()
            if name is None or torch.equal(values.bfloat16().float(), values):
                continue
            self._shares[name] = self._own_share(values) if self._loader.fetches_weights else None

    def _own_share(self, values: Tensor) -> Tensor:
        """Returns this rank's part of a flat tensor, padded to the size that all ranks' have."""
        share = torch.zeros(math.ceil(len(values) / self._world.size))
        part = values[self._world.rank * len(share) :][: len(share)]
        share[: len(part)] = part
        return share

    def names(self) -> list[str]:
        return list(self._shares)

    def pop(self, name: str) -> Tensor:
        """Returns all values of one of `names`, on the CPU."""
        share = self._shares.pop(name)
        if share is None:
            return self._loader.read_again(name)
        values = torch.empty(self._world.size * len(share))
        dist.all_gather(list(values.split(len(share))), share)
        return values[: self._trainable[name].shape.numel()]
