"""`Rank`: what the parts of the estimate need to know of a job, its layout and its dtypes."""

from dataclasses import dataclass

from tunelet_api.spec import Spec
from tunelet_trainer.parallel.dims import ParallelDims
from tunelet_trainer.planner.sizes import Sizes


@dataclass(frozen=True)
class Rank:
    """One of a job's processes."""

    sizes: Sizes
    spec: Spec
    device: str
    dims: ParallelDims

    @property
    def zero_stage(self) -> int:
        return self.spec.parallel.zero_stage

    @property
    def is_fsdp(self) -> bool:
        return self.spec.parallel.strategy == "fsdp"

    @property
    def is_full(self) -> bool:
        return self.spec.method == "full"

    @property
    def dtype_bytes(self) -> int:
        """Of the dtype that the model computes in."""
        dtype = self.spec.model.dtype
        is_float32 = dtype == "float32" or (dtype == "auto" and self.device == "cpu")
        return 4 if is_float32 else 2

    @property
    def trainable_bytes(self) -> int:
        """Of the copy of a trainable weight that the model computes with, and of its gradient."""
        is_cast = self.is_full and (self.is_fsdp or self.zero_stage > 1)
        return self.dtype_bytes if is_cast else 4

    @property
    def residual_bytes(self) -> int:
        """Of the hidden states between the layers."""
        return self.trainable_bytes if self.is_full else self.dtype_bytes

    @property
    def autocasts(self) -> bool:
        """Whether the trainable weights are cast down in each forward pass."""
        return self.dtype_bytes < self.trainable_bytes
