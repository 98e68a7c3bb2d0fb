"""`tunelet plan`: what a job will do and need, from its data and its model's configuration. No weight is fetched."""

import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tunelet_api.report import DataCounts
from tunelet_api.spec import FineTuneJob, Spec
from tunelet_api.spec.values import amount
from tunelet_api.stored import ModelSize
from tunelet_cli.local.run import placements
from tunelet_cli.manifest import UserError
from tunelet_data.sampler import step_examples, steps_per_epoch, total_steps, trained_examples
from tunelet_data.shares import share_table
from tunelet_data.token_store import Examples, open_examples
from tunelet_pod.space import folder_bytes, gibibytes, quantity_for
from tunelet_pod.workdir import WorkDir
from tunelet_sidecar.stage.dataset import DatasetPipeline, PreparedDataset
from tunelet_sidecar.stage.footprint import TRANSFER_RATE, Footprint
from tunelet_sidecar.stage.preflight import cpu_processes, make_plan, preflight, size_of, this_node
from tunelet_sidecar.storage import is_bucket, is_hub
from tunelet_trainer.kernels import liger
from tunelet_trainer.planner.plan import Node, Plan, format_changes


def _size(quantity: str | float, name: str) -> int:
    """Parses a Kubernetes quantity into bytes. `name` is the field or flag, for messages."""
    try:
        size = amount(quantity)
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None
    if size < 2**20:
        raise UserError(f"{name}: {quantity} is in bytes; add a unit, as in 80Gi")
    return size


def _node(work: WorkDir, gpu_memory: str | None) -> Node:
    """Describes the pod that the job requests or, if it requests no resources, this machine."""
    spec = work.job.spec
    resources = spec.resources
    limit = resources.limits.get("memory")
    memory = _size(limit, "resources.limits.memory") if limit else None
    processes = spec.parallel.processes_per_node or resources.gpus or 1
    if gpu_memory or resources.gpus:
        request = resources.requests.get("memory")
        if request and not memory:  # Without a limit, offloading can count only on the request.
            memory = _size(request, "resources.requests.memory")
        return Node("cuda", processes, memory, _size(gpu_memory, "--gpu-memory") if gpu_memory else None)
    if memory:
        return Node("cpu", processes, memory)
    return this_node(work)


def _total_tokens(examples: Examples, spec: Spec, steps: int) -> int:
    """Counts the tokens of the whole epochs, and of the steps after the last of them."""
    lengths = examples.lengths
    epochs, remaining_steps = divmod(steps, steps_per_epoch(len(examples), spec.training))
    tokens = epochs * int(lengths.sum())
    for step in range(steps - remaining_steps + 1, steps + 1):
        tokens += int(lengths[step_examples(step, len(examples), spec)].sum())
    return tokens


def _describe_objective(spec: Spec, examples: Examples, steps: int) -> str:
    """Says which forward passes a preference objective adds to the steps."""
    if not spec.needs_reference:
        return f"{spec.objective_type}, without a reference model"
    tokens = examples.lengths[trained_examples(len(examples), steps, spec)].sum()
    text = f"{spec.objective_type}; before step 1, the reference takes a forward pass over {tokens:,} tokens"
    return f"{text}, and the KL term adds one to it and to each step" if spec.objective_type == "kto" else text


def _host_memory(of_process: float, node: Node) -> str:
    if node.processes == 1:
        return gibibytes(of_process)
    return f"{gibibytes(of_process)} ({gibibytes(of_process * node.processes)} in a pod)"


def _verdict(plan: Plan) -> str:
    """Says whether the job fits in memory and, if it does not, which settings would make it fit."""
    node = plan.node
    need = plan.need
    if node.fits(need):
        if node.usable_memory is None:
            return "Give --gpu-memory, such as 80Gi, to see whether it fits."
        return f"It fits: a process has {gibibytes(node.usable_memory)} to use."
    remedy = plan.remedy()
    if remedy is None:
        can_quantize = plan.spec.method == "lora" and not plan.spec.model.quantization
        fix = "add memory, or set model.quantization" if can_quantize and need.weights > need.runtime else "add memory"
        return f"It does not fit. {plan.shortfall()}. No layout helps: {fix}."
    changes, reduced_need = remedy
    memory = gibibytes(reduced_need.peak)
    if reduced_need.host:
        memory += f" and {_host_memory(reduced_need.host, plan.node)} of host memory"
    settings = "".join(f"\n  {format_changes({field: value})}" for field, value in changes.items())
    return f"It does not fit. {plan.shortfall()}.\nA process would fit, in {memory}, with:{settings}"


def _transfer_lines(footprint: Footprint) -> Iterator[str]:
    rate = f"{TRANSFER_RATE / 1e9:g} GB/s"
    restart = f"{footprint.restart / TRANSFER_RATE:,.0f} s at {rate}"
    eviction = f"{footprint.eviction_seconds:,.0f} s with writing it, of {footprint.spec.run.grace_period_seconds} s"
    yield f"Restart     {gibibytes(footprint.restart)} for each pod to read: {restart}"
    yield f"Eviction    {gibibytes(footprint.checkpoint_share)} for each pod to upload: {eviction} allowed"


def _disk_lines(footprint: Footprint) -> Iterator[str]:
    yield f"Disk        {gibibytes(footprint.disk)} for each pod: ephemeral-storage {quantity_for(footprint.disk)}"
    parts = {
        "data and tokens": footprint.data,
        "checkpoints that wait for upload": footprint.checkpoints_on_disk,
        "an export, in pod 0": footprint.exports_on_disk,
    }
    for name, size in parts.items():
        yield f"  {gibibytes(size):>14}  {name}"


def _footprint(work: WorkDir, dataset: PreparedDataset, size: ModelSize) -> Footprint:
    """Returns the job's footprint on a cluster, where inputs that are not on a volume are downloaded."""
    remote = [
        file for file in (*dataset.inputs.files(), *dataset.inputs.test) if is_bucket(file.name) or is_hub(file.name)
    ]
    data = folder_bytes(work.prepared) + sum(file.path.stat().st_size for file in remote)
    return Footprint(work.job.spec, size, data, work.job.spec.export_pod_choice)


def _lines(plan: Plan, examples: Examples, counts: DataCounts, footprint: Footprint) -> Iterator[str]:
    spec = plan.spec
    need = plan.need
    weights = plan.sizes.weights
    lengths = examples.lengths
    longest = f"{examples.longest.max():,} at most"
    if (examples.longest < lengths).any():
        longest += " in one sequence"
    steps = total_steps(len(examples), spec.training)
    epochs = steps / steps_per_epoch(len(examples), spec.training)
    device = "GPU" if plan.node.device == "cuda" else "CPU"
    yield f"Model       {weights.total:,} parameters, {weights.trainable:,} of them trained"
    yield f"Data        {len(lengths):,} examples; {lengths.mean():,.0f} tokens on average, {longest}"
    if spec.data.sources:
        yield from (f"            {line}" for line in share_table(spec.data, counts))
    yield f"Steps       {steps:,}, of {spec.training.global_batch_size:,} examples; epochs: {epochs:.3g}"
    yield f"Tokens      {_total_tokens(examples, spec, steps):,}"
    if spec.objective_type != "sft":
        yield f"Objective   {_describe_objective(spec, examples, steps)}"
    yield f"Layout      {spec.parallel.name}, {spec.parallel.nodes} x {plan.node.processes} processes, on the {device}"
    if plan.sharding:
        yield f"Sharding    {plan.sharding.describe()}"
    yield f"Checkpoint  {gibibytes(footprint.checkpoint)}"
    yield from _transfer_lines(footprint)
    yield from _disk_lines(footprint)
    yield f"Memory      {gibibytes(need.peak)} for each process"
    parts = {
        "weights": need.weights,
        "gradients and optimizer": need.optimizer,
        "buffers": need.communication,
        "activations": need.activations,
        "runtime": need.runtime,
    }
    for name, size in parts.items():
        yield f"  {gibibytes(size):>14}  {name}"
    if any(need.long_rows):
        yield f"Long rows   {need.long_rows.describe()}"
    if need.host:
        yield f"Host memory {_host_memory(need.host, plan.node)} more for each process"
    yield f"\n{_verdict(plan)}"


def _with_local_model(spec: Spec, model_uri: str | None) -> Spec:
    """Returns the spec by which to fetch the model on this machine, which lacks the volume of `model.cache`."""
    model = spec.model.model_copy(update={"cache": None, "uri": model_uri or spec.model.uri})
    return spec.model_copy(update={"model": model})


def show(job: FineTuneJob, gpu_memory: str | None, elsewhere: str | None = None) -> int:
    """Prints the plan, and returns the exit code: 1 if the job does not fit. `elsewhere` replaces `model.uri`."""
    with tempfile.TemporaryDirectory(prefix="tunelet-") as root:
        work = WorkDir(placements(job, Path(root))[0])
        spec = work.job.spec
        node = _node(work, gpu_memory)
        liger.require_gpu(spec.training, node.device)
        dataset = DatasetPipeline(spec, work.inputs, fetch_model_as=_with_local_model(spec, elsewhere)).write(work)
        model, model_notices = preflight(work, dataset.inputs, dataset.model.folder, dataset.prefix_width)
        if node.is_local:
            node = replace(node, processes=cpu_processes(work, model, dataset.counts) or node.processes)
        plan = make_plan(work, model, dataset.counts, node)
        footprint = _footprint(work, dataset, size_of(model, dataset.model.folder, node))
        for notice in (*dataset.notices, *dataset.scoring_notices, *model_notices, *footprint.eviction_notices()):
            logging.warning("%s", notice)
        train_examples, _ = open_examples(work, dataset.counts)
        print(*_lines(plan, train_examples, dataset.counts, footprint), sep="\n")
    return 0 if node.fits(plan.need) else 1
