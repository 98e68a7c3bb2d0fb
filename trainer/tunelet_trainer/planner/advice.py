"""Tells a job that has failed for lack of GPU memory what would fit."""

import os

import torch

from tunelet_api.reasons import JobError
from tunelet_data.token_store import open_examples
from tunelet_model.base import trainable_meta_model
from tunelet_model.train_model import TrainModel
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir
from tunelet_trainer.memory_usage import gpu_capacity
from tunelet_trainer.planner.plan import Node, Plan, format_changes
from tunelet_trainer.planner.sizes import sizes_of


def _remedy(work: WorkDir) -> str | None:
    staged = work.staged
    one_at_a_time = work.job.spec.training.model_copy(update={"micro_batch_tokens": 1})
    spec = work.job.spec.model_copy(update={"training": one_at_a_time})
    sizes = sizes_of(TrainModel(trainable_meta_model(staged.model_dir, spec), spec, staged.prefix_width))
    examples = open_examples(work)[0]

    def plan(gpu_memory: int | None) -> Plan:
        processes = int(os.environ["LOCAL_WORLD_SIZE"])
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        node = Node("cuda", processes, staged.memory, gpu_memory, has_bfloat16, work.placement.shared_host)
        return Plan(spec, sizes, examples, node)

    # If the estimate says that the job fits as it is, the estimate is too low, and a remedy must get below it.
    capacity = gpu_capacity()
    estimated = plan(None).need.peak  # Without the memory that FSDP takes only where there is some to spare.
    remedy = plan(min(capacity, estimated)).remedy()
    return format_changes(remedy[0]) if remedy else None


def with_advice(error: JobError, work: WorkDir) -> JobError:
    """Adds the smallest change of layout with which the job fits, by the estimate of `tunelet plan`."""
    try:
        remedy = _remedy(work)
    except Exception as fault:  # The advice must not hide the failure.
        log.warning("Could not estimate what would fit: %r", fault)
        return error
    advice = f"By estimate it would fit with {remedy}" if remedy else "By estimate no layout fits the job as it is"
    return JobError(error.reason, f"{str(error).rstrip('. ')}. {advice}")
