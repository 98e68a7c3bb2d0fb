"""Builds the model on the meta device, to reject settings that do not fit it before any weight is downloaded.

This is the only module of the sidecar that imports the trainer.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tunelet_api.report import DataCounts
from tunelet_api.stored import ModelSize
from tunelet_data.token_store import open_examples
from tunelet_model import dequantization, gpus
from tunelet_model.base import layers_of, trainable_meta_model
from tunelet_model.moe import fused_experts
from tunelet_model.train_model import TrainModel
from tunelet_pod.process import log
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.export.format import wanted_formats
from tunelet_sidecar.stage.init_adapter import adapter_values, check_rope_scaling, projection_values, tower_notices
from tunelet_sidecar.stage.inputs import Inputs
from tunelet_trainer.kernels import liger
from tunelet_trainer.kernels.plan import check_context_parallel
from tunelet_trainer.planner.cpu_processes import choose_processes
from tunelet_trainer.planner.plan import Node, Plan
from tunelet_trainer.planner.sizes import sizes_of


def this_node(work: WorkDir) -> Node:
    """Describes this pod's devices and memory for the planner."""
    spec = work.job.spec
    placement = work.placement
    visible_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if visible_gpus:
        gpu_count = max(1, work.gpu_share(visible_gpus))
        gpu_memory = torch.cuda.get_device_properties(0).total_memory
        has_bfloat16 = gpus.has_bfloat16(torch.device("cuda", 0))
    else:  # On a cluster, the trainer container may get GPUs that this one does not see.
        gpu_count = 0 if placement.shared_host else placement.gpus or spec.resources.gpus
        gpu_memory = None
        has_bfloat16 = True
    device = "cuda" if gpu_count else "cpu"
    processes = spec.parallel.processes_per_node or gpu_count or 1
    return Node(device, processes, placement.memory, gpu_memory, has_bfloat16, placement.shared_host)


def check_kernels(work: WorkDir) -> None:
    """Rejects a choice of kernels that this pod's device cannot run."""
    liger.require_gpu(work.job.spec.training, this_node(work).device)


def make_plan(work: WorkDir, model: TrainModel, counts: DataCounts, node: Node) -> Plan:
    """Estimates the memory that training on the work directory's examples needs on `node`."""
    train_examples, _ = open_examples(work, counts)
    return Plan(work.job.spec, sizes_of(model), train_examples, node)


def size_of(model: TrainModel, model_dir: Path, node: Node) -> ModelSize:
    """Counts the model's parameters, and estimates their bytes in the base model's files and in an export."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.shape.numel() for parameter in model.trainable.values())
    config = json.loads((model_dir / "config.json").read_bytes())
    quantization = config.get("quantization_config")
    if quantization:
        bits = 8 if "fp8" in str(quantization.get("quant_method")) else quantization.get("bits") or 4
    else:
        bits = 32 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 16
    dtype = model.spec.model.dtype
    is_float32 = dtype == "float32" or (dtype == "auto" and not (node.device == "cuda" and node.has_bfloat16))
    itemsize = 4 if is_float32 else 2
    layers = [sum(parameter.numel() for parameter in layer.parameters()) for layer in layers_of(model).values()]
    largest_layer = max([*layers, *(parameter.numel() for parameter in model.parameters())])
    return ModelSize(
        trained_parameters=trained,
        stored_bytes=parameters * bits // 8,
        exported_bytes=parameters * itemsize,
        largest_layer_bytes=largest_layer * itemsize,
        parameters=parameters,
    )


def memory_warnings(work: WorkDir, model: TrainModel, counts: DataCounts) -> list[str]:
    """Returns warnings if the job is not expected to fit in this pod's memory."""
    try:
        return make_plan(work, model, counts, this_node(work)).warnings()
    except Exception as error:  # The estimate is advice, and must not fail a job that would train.
        log.warning("The memory that this model needs cannot be estimated: %r", error)
        return []


def cpu_processes(work: WorkDir, model: TrainModel, counts: DataCounts) -> int | None:
    """Returns how many processes are to train on this machine's CPU, or None if that is not for `stage` to choose."""
    node = this_node(work)
    if node.device != "cpu" or not work.chooses_cpu_processes:
        return None
    train_examples, _ = open_examples(work, counts)
    try:
        return choose_processes(work.job.spec, sizes_of(model), train_examples, node, work.placement.cpus)
    except Exception:  # `memory_warnings` has logged why the memory cannot be estimated.
        return 1


def gpu_notices(work: WorkDir) -> list[str]:
    """Returns a notice about an unused GPU. It describes this node, so no later attempt repeats it."""
    return gpus.check(work)


def preflight(work: WorkDir, inputs: Inputs, model_dir: Path, prefix_width: int | None) -> tuple[TrainModel, list[str]]:
    """Validates the job against the model. Returns the model on the meta device, and notices.

    It also writes the tensors of `initFrom` to `work.initial_weights`.
    """
    spec = work.job.spec
    model = TrainModel(trainable_meta_model(model_dir, spec), spec, prefix_width)
    check_context_parallel(model)
    for output_format in wanted_formats(spec):
        output_format.check_base_model(model.model, spec)
        output_format.check_tokenizer(work.tokenizer, spec)

    initial_weights: dict[str, torch.Tensor] = {}
    if inputs.adapter:
        initial_weights |= adapter_values(model, *inputs.adapter)
    if inputs.projection:
        initial_weights |= projection_values(model, inputs.projection)
    if initial_weights:
        save_file(initial_weights, work.initial_weights)

    notices = dequantization.notices(model.model, spec)
    experts = fused_experts(model.model) if spec.model.quantization else {}
    if experts:
        fraction = sum(map(_frozen_parameters, experts.values())) / _frozen_parameters(model)
        notices.append(f"The routed experts, {fraction:.0%} of the weights, are fused and stay unquantized")
    if model.adapter:
        notices += model.adapter.notices
    if inputs.adapter:
        notices += tower_notices(model, inputs.adapter[1])
    if inputs.adapter_trained_on:
        notices += check_rope_scaling(spec.model.rope_scaling, inputs.adapter_trained_on)
    if inputs.adapter and prefix_width and not inputs.projection:
        notices.append(
            "The adapter is initialized from lora.initFrom, but the projection starts afresh: see graphPrefix.initFrom"
        )
    return model, notices


def _frozen_parameters(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not parameter.requires_grad)
