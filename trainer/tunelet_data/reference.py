"""The reference model's log-probabilities of a job's answers, and the file in which every checkpoint keeps them.

The reference of DPO, IPO and KTO is the model as the job begins. That model computes them once, before step 1, so no
second model is ever in memory.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Spec
from tunelet_api.stored import REFERENCE
from tunelet_data.example import Example
from tunelet_data.mismatching import mismatched, partners
from tunelet_data.sampler import epoch_order
from tunelet_data.token_store import Examples

LogProbs = Callable[[list[Example]], NDArray[np.float32]]
"""Returns the present model's log-probability of each of the examples' answers, [answers]. All ranks call it."""

_MAX_ANSWERS = 2


class ReferencedExamples:
    """The examples of one split, each with its `reference` and, for KTO, its `mismatched` example."""

    def __init__(self, examples: Examples, order: NDArray[np.int64], used: int, spec: Spec, max_length: int) -> None:
        """The job needs the first `used` examples of `order`, which is a permutation."""
        self._examples = examples
        self._batch_size = spec.training.global_batch_size
        self._partners = partners(order, self._batch_size) if spec.objective_type == "kto" else None
        self._max_length = max_length
        self._order = order
        self._places = np.argsort(order)
        self._kinds = 1 if self._partners is None else 2
        self.log_probs = np.full((min(used, len(order)), self._kinds, _MAX_ANSWERS), np.nan, np.float32)
        """[used examples in `order`, own and mismatched, answers]"""

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        stored = self.log_probs[self._places[index]]
        example = replace(self._examples[index], reference=tuple(stored[0].tolist()))
        if self._partners is None:
            return example
        other = mismatched(example, self._examples[self._partners[index]], self._max_length)
        return replace(example, mismatched=replace(other, reference=tuple(stored[1].tolist())))

    @property
    def checksum(self) -> str:
        """Changes if the examples' lengths do."""
        return str(zlib.crc32(self._examples.lengths.tobytes()))

    def compute(self, log_probs_of: LogProbs) -> Iterator[int]:
        """Fills `log_probs`, in the batches of the first epoch. Yields the size of each batch that is done."""
        for start in range(0, len(self.log_probs), self._batch_size):
            examples = [self[index] for index in self._order[start : start + self._batch_size]]
            mismatched_examples = [example.mismatched for example in examples if example.mismatched]
            for kind, batch in enumerate((examples, mismatched_examples)[: self._kinds]):
                counts = np.array([len(example.answers()) for example in batch])
                is_answer = np.arange(_MAX_ANSWERS) < counts[:, None]
                self.log_probs[start : start + len(batch), kind][is_answer] = log_probs_of(batch)
            yield len(examples)


class Reference:
    """The reference's log-probabilities for the training data and the validation data."""

    def __init__(self, train: Examples, validation: Examples | None, steps: int, spec: Spec, max_length: int) -> None:
        """`max_length` is the most tokens that a sequence may have."""
        seed = spec.training.seed
        self._batch_size = spec.training.global_batch_size
        order = epoch_order(len(train), seed, 0, spec.data.shuffle)
        self.train = ReferencedExamples(train, order, steps * self._batch_size, spec, max_length)
        self._splits = {"train": self.train}
        self.validation = None
        if validation:  # Shuffled, since neighbours in a file often have the same prompt.
            order = np.random.RandomState(seed).permutation(len(validation))
            self.validation = ReferencedExamples(validation, order, len(validation), spec, max_length)
            self._splits["validation"] = self.validation
        self._checksums = {name: split.checksum for name, split in self._splits.items()}

    def compute(self, log_probs_of: LogProbs) -> Iterator[int]:
        """Computes all log-probabilities. Yields the percentage that is done, after each batch."""
        total = sum(len(split.log_probs) for split in self._splits.values())
        done = 0
        for split in self._splits.values():
            for count in split.compute(log_probs_of):
                done += count
                yield 100 * done // total

    def save(self, checkpoint: Path) -> None:
        """Writes the file into a checkpoint's folder."""
        metadata = dict(self._checksums)
        if len(self.train.log_probs) < len(self.train):
            metadata["steps"] = str(len(self.train.log_probs) // self._batch_size)
        save_file({name: split.log_probs for name, split in self._splits.items()}, checkpoint / REFERENCE, metadata)

    def load(self, checkpoint: Path) -> None:
        """Reads the file in a checkpoint's folder. Raises if it was made for other tokens."""
        with safe_open(checkpoint / REFERENCE, "numpy") as file:
            if not self._checksums.items() <= file.metadata().items():
                raise JobError(
                    Reason.RESUME_REFUSED,
                    "This release tokenizes the data differently, so the checkpoint's reference log-probabilities do "
                    "not fit it. Finish the job with the release that began it",
                )
            for name, split in self._splits.items():
                split.log_probs = file.get_tensor(name)


def covered_steps(checkpoint: Path) -> int | None:
    """Returns for how many steps a checkpoint has the reference's log-probabilities, unless it has all it needs."""
    if not (checkpoint / REFERENCE).exists():
        return None
    with safe_open(checkpoint / REFERENCE, "numpy") as file:
        steps = file.metadata().get("steps")
    return int(steps) if steps else None
