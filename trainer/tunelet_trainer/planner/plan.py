"""Whether a job fits its devices and, if not, the smallest change with which it would."""

import itertools
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError

from tunelet_api.spec import Spec
from tunelet_data.example import common_length
from tunelet_data.sampler import MICRO_BATCH_TOKENS, search_micro_batch_tokens, step_examples, total_steps
from tunelet_data.token_store import Examples
from tunelet_pod.space import gibibytes
from tunelet_trainer.memory_usage import USABLE
from tunelet_trainer.planner.estimate import Estimate, Step, estimate
from tunelet_trainer.planner.long_rows import NEITHER, LongRows, choose_long_rows
from tunelet_trainer.planner.sharding import choose_sharding
from tunelet_trainer.planner.sizes import Sizes

_SAMPLED_EXAMPLES = 4096
# A GPU also holds its context, NCCL's buffers, and the gaps between allocations. A pod also runs torchrun.
_USABLE_SHARE = 0.9
_MOST_NODES = 1024
# Sharing a row further than this would save next to nothing.
_FEWEST_TOKENS_OF_RANK = 256

Changes = dict[str, Any]
"""New values by their field, such as `parallel.nodes`."""


@dataclass(frozen=True)
class Node:
    """The devices and the memory of one pod."""

    device: str
    processes: int
    memory: int | None
    gpu_memory: int | None = None
    has_bfloat16: bool = True
    is_local: bool = False
    """More nodes would only split this machine further."""

    @property
    def usable_memory(self) -> int | None:
        """The memory that one rank can use, if it is known."""
        if self.device == "cuda":
            return round(self.gpu_memory * _USABLE_SHARE) if self.gpu_memory else None
        return round(self.memory * _USABLE_SHARE / self.processes) if self.memory else None

    def fits(self, need: Estimate) -> bool:
        """Returns whether a rank fits its device, and all that the pod offloads fits the host."""
        if self.usable_memory and need.peak > self.usable_memory:
            return False
        return not self.memory or need.host * self.processes <= self.memory


def format_changes(changes: Changes) -> str:
    """Formats changes as a user would write them in the job manifest."""
    return ", ".join(
        f"no {field}" if value is None else f"{field}: {str(value).lower()}" for field, value in changes.items()
    )


def _changed(spec: Spec, changes: Changes) -> Spec | None:
    """Returns the spec with the changes, or None if they make it invalid."""
    plain = spec.plain()
    for field, value in changes.items():
        *sections, name = field.split(".")
        section = plain
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    try:
        return Spec.model_validate(plain)
    except ValidationError:  # Such as fsdp with 8 bits.
        return None


class Plan:
    """A job's memory on a node, estimated from its first steps and its longest sequence."""

    def __init__(self, spec: Spec, sizes: Sizes, examples: Examples, node: Node) -> None:
        self.spec = spec
        self.sizes = sizes
        self.node = node
        count = min(total_steps(len(examples), spec.training), 1 + _SAMPLED_EXAMPLES // spec.training.global_batch_size)
        indices = [step_examples(step, len(examples), spec) for step in range(1, count + 1)]
        is_sft = spec.objective_type == "sft"
        indices.append([int((examples.longest if is_sft else examples.lengths).argmax())])
        self._steps: list[Step] = []
        common = examples[indices[0][0]].ids
        for batch in indices:
            sequences = [sequence for index in batch for sequence in examples[index].sequences()]
            samples = sequences if is_sft else [examples[index] for index in batch]  # A row's answers stay together.
            self._steps.append([(len(sample), int(sample.loss_mask.sum())) for sample in samples])
            for sequence in sequences:
                common = common[: common_length(common, sequence.ids[:-2])]
        self._shared = len(common)
        usable = node.usable_memory
        self.sharding, self.need = choose_sharding(spec, sizes, node.device, node.processes, usable, self._need)

    def _long_rows(self, spec: Spec, world_size: int) -> LongRows:
        node = self.node
        if node.device != "cuda" or not node.usable_memory or not spec.training.gradient_checkpointing:
            return NEITHER
        longest = [[max(self._steps[-1])]]
        need_of = partial(estimate, self.sizes, spec, node.device, world_size, longest, 0)
        return choose_long_rows(need_of, node.usable_memory, node.memory and node.memory / node.processes)

    def _need(self, spec: Spec) -> Estimate:
        if spec.model.dtype == "auto" and not self.node.has_bfloat16:
            spec = _changed(spec, {"model.dtype": "float32"}) or spec
        world_size = spec.parallel.nodes * self.node.processes
        usable = self.node.usable_memory
        long_rows = self._long_rows(spec, world_size)

        def need(tokens: int | None) -> Estimate:
            training = spec.training.model_copy(update={"micro_batch_tokens": tokens})
            sized = spec.model_copy(update={"training": training})
            return estimate(self.sizes, sized, self.node.device, world_size, self._steps, self._shared, long_rows)

        if spec.training.micro_batch_tokens or self.node.device == "cpu" or not usable:
            return need(spec.training.micro_batch_tokens)
        if long_rows.offloading:
            longest, _ = max(self._steps[-1])
            return need(math.ceil(longest / spec.parallel.context_parallel_size))

        def fits_twice(tokens: int) -> bool:
            """Predicts what the trainer's search will measure."""
            needed = need(tokens)
            fixed = needed.peak - needed.activations
            return 2 * needed.activations < USABLE * (usable - fixed)

        masked = self.sizes.kernels.packing and not self.sizes.kernels.varlen_attention
        return need(search_micro_batch_tokens(fits_twice, masked, spec.parallel.experts_on_cpu))

    def _context_parallel_sizes(self, world_size: int) -> list[int]:
        """Returns the numbers of ranks, above the job's own, that could share the longest row."""
        if not self.sizes.allows_context_parallel:
            return []
        longest, _ = max(self._steps[-1])
        most = min(world_size, longest // _FEWEST_TOKENS_OF_RANK)
        return [cp for cp in range(self.spec.parallel.context_parallel_size + 1, most + 1) if world_size % cp == 0]

    def _layouts(self, nodes: int) -> Iterator[Changes]:
        """Yields the ways to parallelize the job on that many nodes, fastest first."""
        processes = self.node.processes
        world_size = nodes * processes
        fsdp = {"parallel.deepspeed": None, "parallel.expertsOnCpu": None, "parallel.strategy": "fsdp"}
        fsdp["parallel.hybridShard"] = None
        layouts: list[Changes] = [{}]
        if world_size > 1:
            layouts.append(fsdp)
        for ep in range(2, self.sizes.experts + 1):
            if self.sizes.experts % ep == 0 and world_size % ep == 0:
                layouts.append(fsdp | {"parallel.expertParallel": ep, "parallel.processesPerNode": processes})
        yield from layouts
        for cp in self._context_parallel_sizes(world_size):
            sharing = {"parallel.contextParallel": cp, "parallel.processesPerNode": processes}
            yield from (layout | sharing for layout in layouts)
        if self.node.device == "cuda" and nodes == self.spec.parallel.nodes:
            if self.sizes.experts:
                yield {"parallel.expertsOnCpu": True}
            offload = {f"parallel.deepspeed.{name}": True for name in ("offloadOptimizer", "offloadParams")}
            yield {"parallel.strategy": "deepspeed", "parallel.deepspeed.stage": 3} | offload

    def _savings(self) -> Iterator[Changes]:
        """Yields the ways to need less memory for activations, fastest first."""
        tokens = self.spec.training.micro_batch_tokens or MICRO_BATCH_TOKENS[self.node.device]
        smaller: list[Changes] = [{}, *({"training.microBatchTokens": max(1, tokens // part)} for part in (2, 4))]
        yield from smaller
        yield from ({"training.gradientCheckpointing": True} | change for change in smaller)

    def remedy(self) -> tuple[Changes, Estimate] | None:
        """Returns the changes with which the job fits, on the fewest nodes. None of them changes what is learned."""
        nodes = self.spec.parallel.nodes
        most_nodes = nodes if self.node.is_local else _MOST_NODES
        while self.node.usable_memory and nodes <= most_nodes:
            for layout, saving in itertools.product(self._layouts(nodes), self._savings()):
                changes = {"parallel.nodes": nodes} | layout | saving
                spec = _changed(self.spec, changes)
                if spec is None:
                    continue
                need = self._need(spec)
                if self.node.fits(need):
                    return _differing(changes, self.spec), need
            nodes *= 2
        return None

    def shortfall(self) -> str:
        """Says which memory is too small, for a job that does not fit."""
        usable = self.node.usable_memory
        if usable and self.need.peak > usable:
            return f"A process needs about {gibibytes(self.need.peak)} of memory, and has {gibibytes(usable)}"
        offloaded = self.need.host * self.node.processes
        return f"A pod keeps about {gibibytes(offloaded)} in host memory, and has {gibibytes(self.node.memory or 0)}"

    def warnings(self) -> list[str]:
        """Returns the notices for a job that does not fit."""
        if self.node.fits(self.need):
            return []
        remedy = self.remedy()
        advice = f"It would fit with {format_changes(remedy[0])}" if remedy else "No layout fits: add memory"
        return [self.shortfall(), *textwrap.wrap(advice, 200)]  # The longest that a notice may be.


def _differing(changes: Changes, spec: Spec) -> Changes:
    """Returns the changes without those that the spec has already."""
    plain = spec.plain()
    differing = {}
    for field, value in changes.items():
        current: Any = plain
        for part in field.split("."):
            current = (current or {}).get(part)
        if (current or None) != value:
            differing[field] = value
    return differing
