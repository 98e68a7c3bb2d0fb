"""How many processes `tunelet run` starts on a CPU, where the job leaves that open.

Threads share only the large operations, and wait for each other after every one. Processes share all the work, and
wait once in a step. But each holds a copy of the model, takes seconds to start, and needs its own examples.
"""

from dataclasses import replace

from tunelet_api.spec import Spec
from tunelet_data.sampler import assign_to_ranks, step_examples, total_steps
from tunelet_data.token_store import Examples
from tunelet_trainer.planner.plan import Node, Plan
from tunelet_trainer.planner.sizes import Sizes

_SAMPLED_STEPS = 32
# Parameters times tokens, for each core: about a minute. A shorter job does not earn back the slower start.
_MIN_WORK = 1e12
# With fewer tokens in a step, a process's matmuls are bound by reading the weights.
_MIN_TOKENS = 256
# So many more if all weights are trained, since every process sums all gradients and updates all weights.
_MIN_TOKENS_OF_FULL = 2048
# The share of the cores' time that is not spent waiting for the process with the most tokens.
_MIN_BUSY = 0.85
# The rest is for the sidecar, and for whatever else runs on the machine.
_SHARE_OF_MEMORY = 0.5


def _busy_share(steps: list[list[int]], processes: int, cores: int) -> float:
    """Returns the share of the cores' time in which they work. `steps` has the length of each example."""
    slowest = 0
    for lengths in steps:
        ranks = assign_to_ranks(lengths, processes, sum(lengths), packed=True)
        slowest += max(sum(lengths[index] for batch in rank for index in batch) for rank in ranks)
    threads = cores // processes
    return sum(map(sum, steps)) * threads / (slowest * cores)


def choose_processes(spec: Spec, sizes: Sizes, examples: Examples, node: Node, cores: int) -> int:
    """Returns the most processes, up to one for each core, that a step keeps busy and that the memory holds."""
    step_count = total_steps(len(examples), spec.training)
    sampled = range(1, min(step_count, _SAMPLED_STEPS) + 1)
    steps = [examples.lengths[step_examples(step, len(examples), spec)].tolist() for step in sampled]
    step_tokens = sum(map(sum, steps)) / len(steps)
    weights = sizes.weights
    if not node.memory or weights.total * step_tokens * step_count < _MIN_WORK * cores:
        return 1
    min_tokens = _MIN_TOKENS + _MIN_TOKENS_OF_FULL * weights.trainable / weights.total
    for processes in range(min(cores, int(step_tokens / min_tokens)), 1, -1):
        if _busy_share(steps, processes, cores) < _MIN_BUSY:
            continue
        shared = replace(node, processes=processes, memory=int(node.memory * _SHARE_OF_MEMORY))
        if shared.fits(Plan(spec, sizes, examples, shared).need):
            return processes
    return 1
