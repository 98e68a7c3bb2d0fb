"""Launches, host syncs and memory traffic of one decoder layer, forward and backward, on the simulated GPU.

    python -m benchmarks.counts [CASE ...] [--capability 90] [--experts 128] [--details]

The models are an eighth as wide as the real ones, with LoRA of an eighth of rank 16. Their bytes are multiplied by 8.
A layer's count is the difference between two depths. Its bytes per token are the difference between two lengths too, so
weights are left out. So are attention and the large matmuls, which arithmetic bounds, but not LoRA's matmuls.

On sm_80 and sm_89 the experts' matmuls are interpreted, which takes many minutes for 128 experts. Fewer experts change
only the router's bytes.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from tests.kit import gpus, tiny, triton

SCALE = 8
NARROW = 16
"""A matmul with a side of at most this is bound by memory."""
MODELS = {
    "llama": {"hidden_size": 512, "intermediate_size": 1792, "head_dim": 128, "num_attention_heads": 4},
    "qwen3_moe": {
        "hidden_size": 256,
        "moe_intermediate_size": 96,
        "num_experts_per_tok": 8,
        "head_dim": 64,
        "num_attention_heads": 8,
    },
}
"""Llama-3.1-8B and Qwen3-30B-A3B."""
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "llama-peft": ("llama", {"training": {"kernels": "none"}, "model": {"attention": "flash"}}),
    "moe": ("qwen3_moe", {}),
    "moe-expert-lora": ("qwen3_moe", {"lora": {"experts": True}}),
}
EXPERTS = 128
EXAMPLES = 4
SHORT = 19
LONG = 35


@dataclass
class Counts:
    """Each by the name of an operator or a Triton kernel."""

    launches: Counter[str] = field(default_factory=Counter)
    syncs: Counter[str] = field(default_factory=Counter)
    traffic: Counter[str] = field(default_factory=Counter)

    def watch(self, name: str, moved: list[tuple[Any, int]]) -> None:
        """Adds a launch's bytes to the traffic."""
        sizes = [size for _, size in moved]
        if "flash" in name:
            return
        if "mm" in name or "matmul" in name:
            sides = [min(tensor.shape[-2:]) for tensor, _ in moved if tensor.ndim > 1 and tensor.is_floating_point()]
            if min(sides) > NARROW:
                return
            sizes = [min(size, tensor.nbytes) for tensor, size in moved]  # Tiles that are read again are in the cache.
        if name == "index_select":
            sizes = [2 * sizes[-1]]  # It reads as much as it writes.
        self.traffic[name] += sum(sizes)

    def __sub__(self, other: "Counts") -> "Counts":
        result = Counts(self.launches.copy(), self.syncs.copy(), self.traffic.copy())
        result.launches.subtract(other.launches)
        result.syncs.subtract(other.syncs)
        result.traffic.subtract(other.traffic)
        return result


def count_passes(case: str, layers: int, experts: int) -> list[Counts]:
    """Returns the counts of a step's three micro-batches. The examples of each share their first token."""
    import torch

    from tunelet_data.example import Example
    from tunelet_trainer.kernels.lora import keeping_casts

    host = import_module("simulated_cuda.host")
    kit = import_module("tests.kit.train_model")
    family, sections = CASES[case]
    sections = sections | {"lora": {"rank": 16 // SCALE} | sections.get("lora", {})}
    settings = MODELS[family] | {"num_key_value_heads": 1, "num_hidden_layers": layers, "initializer_range": 0.02}
    if "num_experts_per_tok" in settings:
        settings["num_experts"] = experts
    with tempfile.TemporaryDirectory() as folder:
        tiny.model(family, **settings).save_pretrained(folder)  # type: ignore[no-untyped-call]
        train_model = kit.load_train_model(Path(folder), torch.device("cuda", 0), **sections)
    plan = kit.probe(train_model)
    if plan.notices:
        sys.exit("\n".join(plan.notices))

    def count(length: int) -> Counts:
        token_ids = np.random.RandomState(0).permutation(np.arange(6, 262, dtype=np.int32))[: EXAMPLES * length]
        token_ids[::length] = 0
        examples = [Example(ids, np.arange(length) > 0) for ids in np.split(token_ids, EXAMPLES)]
        counts = Counts()
        host.reset_counters()
        host.watchers[:] = [counts.watch]
        kit.loss_of(train_model, plan, examples).backward()
        host.watchers.clear()
        counts.launches.update(host.launches)
        counts.syncs.update(host.syncs)
        return counts

    with keeping_casts(train_model.model):
        return [count(length) for length in (SHORT, SHORT, LONG)]


def count_layer(case: str, experts: int = EXPERTS) -> tuple[Counts, Counts]:
    """Returns a layer's counts in a step's first micro-batch, which casts, and in a later one, which accumulates.

    The traffic of the later one is in bytes per token, at the real model's width.
    """
    shallow = count_passes(case, 1, experts)
    deep = count_passes(case, 2, experts)
    first, short, long = (two - one for one, two in zip(shallow, deep, strict=True))
    tokens = EXAMPLES * (LONG - SHORT)
    traffic = Counter({name: SCALE * size // tokens for name, size in (long - short).traffic.items()})
    return first, Counts(long.launches, long.syncs, traffic)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--capability", nargs="+", default=["90"])
    parser.add_argument("--experts", type=int, default=EXPERTS, help=f"in an MoE layer; more than {NARROW}")
    parser.add_argument("--details", action="store_true", help="also print the counts by operator")
    parser.add_argument("--without-triton", action="store_true", help="as if Triton and Liger were not installed")
    arguments = parser.parse_args()
    if not set(arguments.cases) <= set(CASES):
        parser.error(f"the cases are {', '.join(CASES)}")
    if arguments.experts <= NARROW:
        parser.error(f"with {NARROW} experts or fewer, the router's matmul would be counted as LoRA's")
    if not gpus.IS_SIMULATED:
        parser.error("this needs the CPU build of torch")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"  # As in a job.
    gpus.set_up()  # type: ignore[no-untyped-call]
    if not arguments.without_triton:
        triton.add_to_path()

    print("| layer | GPU | launches, first micro-batch | launches, later ones | host syncs | MB per token |")
    print("|---|---|---|---|---|---|")
    for case in arguments.cases or CASES:
        for capability in arguments.capability:
            os.environ["SIMULATED_CAPABILITY"] = capability
            first, counts = count_layer(case, arguments.experts)
            totals = f"{counts.launches.total()} | {counts.syncs.total()} | {counts.traffic.total() / 1e6:.2f}"
            print(f"| {case} | sm_{capability} | {first.launches.total()} | {totals} |", flush=True)
            if arguments.details:
                print("launches:", dict((+counts.launches).most_common()))
                print("syncs:", dict(+counts.syncs))
                print("kB:", {name: size // 1000 for name, size in counts.traffic.most_common() if size >= 1000})


if __name__ == "__main__":
    main()
