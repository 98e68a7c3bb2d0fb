"""`Format`, a folder-to-folder conversion of the final export, and the discovery of the formats in `formats/`.

A format only converts. The publisher adds the model card, the metrics and the folder manifest, uploads the folder
before `final/`, and skips a folder that is already stored.
"""

import pkgutil
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunelet_api.spec import Spec
from tunelet_api.stored import (
    CHECKPOINTS,
    EXPORTS,
    FINAL,
    PREPARED,
    RECEIPTS,
    REJECTED,
    SCORES,
    STACKS,
    TENSORBOARD,
    ModelSize,
)
from tunelet_pod.process import log
from tunelet_sidecar.export import formats
from tunelet_sidecar.export.shards import PushShard, shard_on_disk

if TYPE_CHECKING:
    from tunelet_sidecar.export.exporter import Exporter

_RESERVED_NAMES = (CHECKPOINTS, EXPORTS, FINAL, PREPARED, RECEIPTS, REJECTED, SCORES, STACKS, TENSORBOARD)


class Format(ABC):
    """An output format: a folder beside `final/` that is converted from the final export."""

    name: str
    """The folder's name under `output.uri`."""
    description: str
    """What the folder holds, as the first words of its model card."""
    file_patterns: tuple[str, ...]
    """Globs for what `convert` writes beyond the names of `final/`. `stage` refuses a user's file at such a name."""
    is_transformers_model = False
    """Whether transformers loads the folder as a whole model. Only then does its card show how to load and serve it."""
    hint_if_missing = "the job has not written this format"
    """What `tunelet pull` says if the output has no such folder."""
    extra_memory_bytes = 0
    """What `convert` needs in memory beyond a few copies of the largest layer."""

    @abstractmethod
    def is_wanted(self, spec: Spec) -> bool:
        """Returns whether a job with this spec publishes the format."""

    def options(self, spec: Spec) -> dict[str, Any] | None:
        """Returns the job's settings for this format. A folder that was made with others is converted again."""
        return None

    def size(self, spec: Spec, model: ModelSize) -> int:
        """Estimates the folder's bytes."""
        return model.exported_bytes

    def size_on_disk(self, spec: Spec, model: ModelSize) -> int:
        """Estimates the most of the folder that is on the disk. By default, `convert` pushes each full shard."""
        return shard_on_disk(model)

    def usage(self, job_name: str, spec: Spec) -> str | None:
        """Returns the model card's Markdown on how to use the folder, unless it is a transformers model."""
        return None

    def check_tokenizer(self, folder: Path, spec: Spec) -> None:  # noqa: B027
        """Raises `JobError` before training if the tokenizer that will be exported cannot be converted."""

    def check_base_model(self, model: Any, spec: Spec) -> None:  # noqa: B027
        """Raises `JobError` before training if the base model, given on the meta device, cannot be converted."""

    @abstractmethod
    def convert(self, source: "FinalExport", target: Path) -> None:
        """Writes the format's files into the empty folder `target`. It must not change `source.folder`."""


@dataclass
class FinalExport:
    """The input of every format: a local copy of the export that becomes `final/`."""

    folder: Path
    """A PEFT adapter or a whole model, with its tokenizer."""
    step: int
    spec: Spec
    exporter: "Exporter"
    scratch: Path
    """Where the converted folders are kept."""
    started_on: date
    """The date that the chat template saw in training."""
    push_shard: Callable[[str], PushShard | None] = lambda _name: None
    """Given a format's name, returns the means to keep its full shards off the disk."""
    _converted: set[str] = field(default_factory=set, init=False)

    def converted(self, output_format: Format) -> Path:
        """Returns a local folder with the export in this format, converting only on the first call.

        So a retried upload converts nothing again, and a format can start from another format's files.
        """
        target = self.scratch / output_format.name
        if output_format.name not in self._converted:
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir(parents=True)
            log.info("Converting step %d to %s/", self.step, output_format.name)
            output_format.convert(self, target)
            self._converted.add(output_format.name)
        return target

    def delete_converted(self) -> None:
        """Frees the disk space of the converted folders."""
        self._converted.clear()
        shutil.rmtree(self.scratch, ignore_errors=True)


def all_formats() -> dict[str, Format]:
    """Returns the `FORMAT` of every public module in `formats/`, by the format's name."""
    found: dict[str, Format] = {}
    for module in pkgutil.iter_modules(formats.__path__, f"{formats.__name__}."):
        if module.name.rpartition(".")[2].startswith("_"):
            continue
        output_format: Format = import_module(module.name).FORMAT
        if output_format.name in found or output_format.name in _RESERVED_NAMES:
            raise ValueError(f"{module.name} names the folder {output_format.name}/, which is already in use")
        found[output_format.name] = output_format
    return found


def wanted_formats(spec: Spec) -> list[Format]:
    """Returns the formats that a job with this spec publishes."""
    return [output_format for output_format in all_formats().values() if output_format.is_wanted(spec)]
