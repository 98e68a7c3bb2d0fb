"""`spec.output`: where a job's results go."""

from typing import Annotated, Literal

from pydantic import Field

from tunelet_api.schema import Rule, Section
from tunelet_api.spec.publish import Publish
from tunelet_api.spec.values import STORES, Uri, readable


class Gguf(Section):
    """The model as one file for llama.cpp and Ollama."""

    quantization: Literal["f16", "q8_0"] = "f16"
    """How the matrices are stored. `q8_0` takes 53% of the space of `f16`."""


class Output(Section):
    """Where the results are written, and in which forms."""

    uri: Uri = Field(default_factory=str, exclude_if=lambda uri: not uri)  # Empty until a default fills it in.
    """Where checkpoints, exports and `final/` go: `s3://bucket/prefix` (or `gs://`, `az://`), `pvc://claim/path` or,
    with `tunelet run`, a directory. Default, on a cluster: a new folder under the chart's
    `jobDefaults.outputPrefix`."""
    merged: bool = False
    """Also write `merged/`: the base model with the adapter merged in, which any server loads."""
    gguf: Gguf | None = None
    """Also write `gguf/`: the tuned model for llama.cpp, and a Modelfile for Ollama. A model that it does not support
    is refused before training."""
    overwrite: bool = False
    """Delete the checkpoints and results that a job with other settings or other data left there. This job's
    checkpoints are always resumed."""
    publish: Annotated[list[Publish], Field(max_length=8)] | None = None
    """The registries and Hub repositories that the export pod pushes the result to, before the job succeeds."""

    rules = (
        readable("uri", STORES),
        Rule(
            "!has(self.publish) || self.publish.all(a, self.publish.exists_one(b, a.uri == b.uri))",
            lambda output: len({publish.uri for publish in output.publish or ()}) == len(output.publish or ()),
            "each item of publish needs a uri of its own",
        ),
        Rule(
            "!has(self.publish) || self.merged || self.publish.all(item, item.from != 'merged')",
            lambda output: output.merged or all(publish.folder != "merged" for publish in output.publish or ()),
            "to publish from merged, set output.merged",
        ),
        Rule(
            "!has(self.publish) || has(self.gguf) || self.publish.all(item, item.from != 'gguf')",
            lambda output: bool(output.gguf) or all(publish.folder != "gguf" for publish in output.publish or ()),
            "to publish from gguf, set output.gguf",
        ),
    )
