"""Holds a user's own DeepSpeed configuration against the spec.

DeepSpeed passes over keys that it does not know, and many that it knows change the result or the partitions that a
checkpoint is made from. So a key is let through only if it is listed as harmless.
"""

import json
from collections.abc import Iterator
from typing import Any

_TUNING = (
    "allgather_bucket_size",
    "allgather_partitions",
    "contiguous_gradients",
    "memory_efficient_linear",
    "offload_optimizer.pin_memory",
    "offload_param.pin_memory",
    "overlap_comm",
    "reduce_bucket_size",
    "reduce_scatter",
    "round_robin_gradients",
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
    "stage3_model_persistence_threshold",
    "stage3_param_persistence_threshold",
    "stage3_prefetch_bucket_size",
    "sub_group_size",
    "use_multi_rank_bucket_allreduce",
)
HARMLESS = (
    *(f"zero_optimization.{key}" for key in _TUNING),
    "comms_logger",
    "dump_state",
    "memory_breakdown",
    "steps_per_print",
    "wall_clock_breakdown",
)
# These stand in most configurations, and ask for what every job does anyway.
_MOOT = (
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "zero_optimization.stage3_gather_16bit_weights_on_model_save",
)
_OURS = {
    "comet": "training.reportTo sends the metrics",
    "csv_monitor": "training.reportTo sends the metrics",
    "fp16": "model.dtype sets the precision",
    "gradient_accumulation_steps": "training.globalBatchSize and microBatchTokens decide it",
    "scheduler": "training.schedule and the warm-up set the rate",
    "tensorboard": "training.reportTo sends the metrics",
    "train_micro_batch_size_per_gpu": "training.microBatchTokens sets it",
    "wandb": "training.reportTo sends the metrics",
}


def _leaves(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        elif value not in ("auto", None):  # As with transformers' Trainer, `auto` leaves a value to us.
            yield f"{prefix}{key}", value


def _decided(spec: Any) -> dict[str, tuple[str, list[Any]]]:
    """For each key that the spec decides: by which field, and the values that agree."""
    deepspeed, training, dtype = spec.parallel.deepspeed, spec.training, spec.model.dtype
    return {
        "bf16.enabled": ("model.dtype (set that instead)", [dtype == "bfloat16"] if dtype != "auto" else []),
        "communication_data_type": ("the gradients' type", ["fp32"]),
        "gradient_clipping": ("training.maxGradNorm", [training.max_grad_norm]),
        "optimizer.type": ("the optimizer", ["AdamW", "adamw"]),
        "optimizer.params.betas": ("the optimizer", [[0.9, 0.999]]),
        "optimizer.params.eps": ("the optimizer", [1e-8]),
        "optimizer.params.lr": ("training.learningRate", [spec.resolved_learning_rate]),
        "optimizer.params.weight_decay": ("training.weightDecay", [training.weight_decay]),
        "train_batch_size": ("training.globalBatchSize", [training.global_batch_size]),
        "zero_optimization.stage": ("parallel.deepspeed.stage", [deepspeed.stage]),
        "zero_optimization.offload_optimizer.device": (
            "parallel.deepspeed.offloadOptimizer",
            ["cpu" if deepspeed.offload_optimizer else "none"],
        ),
        "zero_optimization.offload_param.device": (
            "parallel.deepspeed.offloadParams",
            ["cpu" if deepspeed.offload_params else "none"],
        ),
    }


def users_part(spec: Any) -> dict[str, Any]:
    """The values, by dotted key, that go to DeepSpeed. Raises ValueError with every key that cannot."""
    if spec.parallel.deepspeed is None:
        return {}
    config, decided = dict(spec.parallel.deepspeed.config), _decided(spec)
    if isinstance(fp16 := config.get("fp16"), dict) and fp16.get("enabled") in (False, "auto", None):
        del config["fp16"]  # It is off, whatever else it holds.
    passed, faults = {}, []
    for key, value in _leaves(config):
        top = key.partition(".")[0]
        if key in decided:
            field, agreeing = decided[key]
            if value not in agreeing:
                faults.append(
                    f"{key} contradicts {field}" + "".join(f", by which it is {json.dumps(v)}" for v in agreeing[:1])
                )
        elif key in HARMLESS or top in HARMLESS:
            passed[key] = value
            if top != "comms_logger" and not isinstance(value, int | float):
                faults.append(f"{key} must be a number, true or false")
        elif top in _OURS:
            faults.append(f"{top} contradicts the spec, where {_OURS[top]}: remove it")
        elif key not in _MOOT:
            faults.append(f"{key} is not supported")
    if faults:
        raise ValueError(f"in parallel.deepspeed.config, {'; '.join(dict.fromkeys(faults))}")
    return passed
