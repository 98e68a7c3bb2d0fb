"""Measures the device's peak matmul throughput, and counts a step's FLOPs to compare with it."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from tunelet_data.sampler import assign_to_ranks
from tunelet_model.base import layers_of, meta_model
from tunelet_model.grouped_matmul import cpu_computes_in
from tunelet_model.onednn import matmul
from tunelet_trainer.kernels.packing import pack

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Step = list[dict[str, list[int]]]


def _rate(multiply: Callable[[torch.Tensor, torch.Tensor], object], size: int, dtype: torch.dtype) -> float:
    left, right = torch.randn(2, size, size, device=DEVICE, dtype=dtype)
    seconds = []
    for _ in range(100):
        started = time.perf_counter()
        multiply(left, right)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def matmul_rate(dtype: str) -> float:
    """Returns the FLOP/s of the fastest of a hundred square matmuls, by the faster library."""
    size = 8192 if DEVICE == "cuda" else 1024
    return max(_rate(multiply, size, getattr(torch, dtype)) for multiply in (torch.mm, matmul))


def faster_dtype() -> str:
    """Returns the dtype with the faster matmuls. Timing bfloat16 takes minutes on a CPU that emulates it."""
    if DEVICE == "cpu" and not cpu_computes_in(torch.bfloat16):
        return "float32"
    return max(("float32", "bfloat16"), key=matmul_rate)


class FlopCounter:
    """Counts two matmuls for each frozen weight that a token uses: one forward, and one for the input's gradient."""

    def __init__(self, model_dir: Path) -> None:
        model = meta_model(model_dir)
        weights = [p for layer in layers_of(model).values() for p in layer.parameters() if p.ndim > 1]
        active_experts = getattr(model.config, "num_experts_per_tok", 1)
        self._body = sum(p[0].numel() * active_experts if p.ndim == 3 else p.numel() for p in weights)
        self._head = model.get_output_embeddings().weight.numel()

    def count(self, step: Step, budget: int | None, ranks: int) -> int:
        """Returns a step's FLOPs. With a `budget`, a shared prefix counts once in each micro-batch of that size."""
        inputs = [np.array(example["inputIds"], np.int32) for example in step]
        tokens = sum(map(len, inputs))
        if budget:
            by_rank = assign_to_ranks(list(map(len, inputs)), ranks, budget, packed=True)
            batches = [batch for of_rank in by_rank for batch in of_rank if batch]
            tokens = sum(
                len(s.unshared) for batch in batches for s in pack([inputs[i][:-1] for i in batch], share=True)
            )
        supervised = sum(label != -100 for example in step for label in example["labels"])
        return int(4 * (self._body * tokens + self._head * supervised))
