"""`tunelet plan` against the measured peak memory of the same job, on two ranks.

Usage: python -m benchmarks.plan cpu|cuda [PATTERN]

PATTERN is a regular expression that chooses jobs by name. With the CPU build of torch, `cuda` is the simulated GPU.
"""

# mypy: allow-untyped-calls

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

from tests.kit import gang, gpus, peak_memory, programs, tiny

Sections = dict[str, dict[str, Any] | str]

RANKS = 2
# Llama 3 8B has 16 times this width and vocabulary. A weight then takes 256 times the memory and a token 16 times, so
# that rows of 128 tokens stand for rows of 2,048.
_WIDTH = {"cuda": 256, "cpu": 512}
_ROW_TOKENS = {"cuda": 128, "cpu": 96}
# On a CPU, oneDNN keeps a kernel for each shape that it has met, so memory grows for some steps.
_STEPS = {"cuda": 2, "cpu": 8}
_LAYERS = {"cuda": 8, "cpu": 12}
# DeepSpeed's limits, which count weights, shrunk by the same 256. With the defaults it gathers all of a small model.
_SHRUNK_LIMITS = {
    "reduce_bucket_size": 2**25 // 256,
    "allgather_bucket_size": 2**25 // 256,
    "stage3_max_reuse_distance": 10**9 // 256,
    "stage3_max_live_parameters": 10**9 // 256,
    "stage3_prefetch_bucket_size": 5 * 10**7 // 256,
    "stage3_param_persistence_threshold": 10**5 // 256,
    "sub_group_size": 10**9 // 256,
}

DENSE = "dense"
MOE = "moe"
LONG_ROWS = "long-rows"

FULL: Sections = {"method": "full"}
EXPERT_LORA: Sections = {"lora": {"experts": True}}
CHECKPOINTING: Sections = {"training": {"gradientCheckpointing": True}}
FSDP: Sections = {"parallel": {"strategy": "fsdp"}}
EXPERT_PARALLEL: Sections = {"parallel": {"expertParallel": RANKS}}
FSDP_EXPERT_PARALLEL: Sections = {"parallel": {"strategy": "fsdp", "expertParallel": RANKS}}
FSDP_CONTEXT_PARALLEL: Sections = {"parallel": {"strategy": "fsdp", "contextParallel": RANKS}}


def _zero(stage: int, **settings: Any) -> Sections:
    return {"parallel": {"strategy": "deepspeed", "deepspeed": {"stage": stage, **settings}}}


def _shrunk_zero(stage: int, **settings: Any) -> Sections:
    return _zero(stage, config={"zero_optimization": _SHRUNK_LIMITS}, **settings)


# By name: the workload, and the job's sections.
JOBS: dict[str, tuple[str, Sections]] = {
    "LoRA, DDP": (DENSE, {}),
    "LoRA, ZeRO-1": (DENSE, _zero(1)),
    "LoRA, ZeRO-2": (DENSE, _zero(2)),
    "LoRA, ZeRO-3": (DENSE, _zero(3)),
    "LoRA, FSDP": (DENSE, FSDP),
    "expert LoRA, expert parallel": (MOE, EXPERT_LORA | EXPERT_PARALLEL),
    "full, DDP": (DENSE, FULL),
    "full, ZeRO-1": (DENSE, FULL | _zero(1)),
    "full, ZeRO-2": (DENSE, FULL | _zero(2)),
    "full, ZeRO-3": (DENSE, FULL | _zero(3)),
    "full, FSDP": (DENSE, FULL | FSDP),
    "full, FSDP and expert parallel": (MOE, FULL | FSDP_EXPERT_PARALLEL),
}
CPU_JOBS: dict[str, tuple[str, Sections]] = {
    "LoRA, DDP, long rows": (LONG_ROWS, {}),
    "LoRA, DDP, bfloat16": (DENSE, {"model": {"dtype": "bfloat16"}}),
}
GPU_JOBS: dict[str, tuple[str, Sections]] = {
    "LoRA, ZeRO-3, shrunk limits": (DENSE, _shrunk_zero(3)),
    "full, ZeRO-1, shrunk limits": (DENSE, FULL | _shrunk_zero(1)),
    "full, ZeRO-2, shrunk limits": (DENSE, FULL | _shrunk_zero(2)),
    "full, ZeRO-3, shrunk limits": (DENSE, FULL | _shrunk_zero(3)),
    "full, ZeRO-2, shrunk limits, offload": (DENSE, FULL | _shrunk_zero(2, offloadOptimizer=True)),
    "full, ZeRO-3, shrunk limits, offload": (DENSE, FULL | _shrunk_zero(3, offloadOptimizer=True, offloadParams=True)),
    "LoRA, DDP, checkpointed long rows": (LONG_ROWS, CHECKPOINTING),
    "LoRA, ZeRO-3, shrunk limits, checkpointed long rows": (LONG_ROWS, CHECKPOINTING | _shrunk_zero(3)),
    "LoRA, FSDP, context parallel, checkpointed long rows": (LONG_ROWS, CHECKPOINTING | FSDP_CONTEXT_PARALLEL),
    "full, FSDP, checkpointed": (DENSE, FULL | FSDP | CHECKPOINTING),
    "QLoRA, DDP": (DENSE, {"model": {"quantization": {}}}),
}


def _save_model(folder: Path, workload: str, device: str) -> Path:
    if folder.exists():
        return folder
    width = _WIDTH[device]
    sizes = {"hidden_size": width, "intermediate_size": 7 * width // 2, "vocab_size": 32 * width}
    sizes |= {"num_hidden_layers": _LAYERS[device], "num_attention_heads": 8, "num_key_value_heads": 2}
    if workload == MOE:
        sizes |= {"num_local_experts": 8, "intermediate_size": width // 2}
    if workload == LONG_ROWS:  # A real row of this kind is many chunks of logits, and the layers make the peak.
        sizes["vocab_size"] = 2 * width
    family = "mixtral" if workload == MOE else "llama"
    tiny.model(family, initializer_range=0.02, **sizes).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def compare(folder: Path, workload: str, sections: Sections, device: str) -> tuple[int, int]:
    """Returns a job's planned and measured peak, in bytes. Each of its micro-batches has one row."""
    model = _save_model(folder / workload, workload, device)
    batch_size = 2 * RANKS
    row_tokens = _ROW_TOKENS[device]
    if workload == LONG_ROWS:
        batch_size = 1
        row_tokens *= 8
    data = peak_memory.save_rows(folder / "rows.jsonl", _STEPS[device] * batch_size, row_tokens)
    spec: dict[str, Any] = {
        "training": {"maxSteps": _STEPS[device], "globalBatchSize": batch_size, "microBatchTokens": row_tokens},
        "parallel": {"processesPerNode": RANKS},
    }
    for name, section in sections.items():
        spec[name] = spec[name] | section if name in spec else section
    with tempfile.TemporaryDirectory(dir=folder) as root:
        work = gang.staged(Path(root), model, data, **spec)
        measured = peak_memory.on_gpus(work) if device == "cuda" else peak_memory.on_cpus(work)
        return peak_memory.planned(work, device), measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("pattern", nargs="?", default="")
    arguments = parser.parse_args()
    jobs = JOBS | CPU_JOBS
    if arguments.device == "cuda":
        gpus.set_up()
        jobs = JOBS | GPU_JOBS
    print("| job | planned | measured | error |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (workload, sections) in jobs.items():
            if re.search(arguments.pattern, name):
                planned, measured = compare(Path(folder), workload, sections, arguments.device)
                sizes = f"{planned / 2**20:,.0f} MiB | {measured / 2**20:,.0f} MiB"
                print(f"| {name} | {sizes} | {planned / measured - 1:+.0%} |", flush=True)
    programs.stop()


if __name__ == "__main__":
    main()
