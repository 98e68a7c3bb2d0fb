"""`gguf/`: the tuned model as one file for llama.cpp, with a Modelfile for Ollama."""

import shlex
from datetime import date
from pathlib import Path
from typing import Any

from tunelet_api.spec import Gguf, Spec
from tunelet_api.stored import FINAL, GGUF, GGUF_MODEL, MODELFILE, ModelSize
from tunelet_sidecar.export.format import FinalExport, Format

# q8_0 stores 32 weights as one byte each, and a scale of two.
_BYTES_PER_PARAMETER = {"f16": 2, "q8_0": 34 / 32}


def _quantization(spec: Spec) -> str:
    return (spec.output.gguf or Gguf()).quantization


class GgufFormat(Format):
    """The output format of `output.gguf`."""

    name = GGUF
    description = "A model in GGUF"
    file_patterns = (GGUF_MODEL, MODELFILE)
    hint_if_missing = f"`tunelet convert --gguf f16` makes it from {FINAL}/"
    extra_memory_bytes = 2**29  # The largest vocabularies, as Python's objects.

    def is_wanted(self, spec: Spec) -> bool:
        return spec.output.gguf is not None

    def options(self, spec: Spec) -> dict[str, Any]:
        return {"quantization": _quantization(spec)}

    def size(self, spec: Spec, model: ModelSize) -> int:
        if model.parameters is None:
            return model.exported_bytes
        return int(model.parameters * _BYTES_PER_PARAMETER[_quantization(spec)])

    def size_on_disk(self, spec: Spec, model: ModelSize) -> int:
        return self.size(spec, model)  # It is a single file.

    def check_base_model(self, model: Any, spec: Spec) -> None:
        from tunelet_sidecar.export.gguf.architecture import Architecture

        architecture = Architecture(model)
        ends = [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]
        adapter_unties = spec.method == "lora" and any(parameter.requires_grad for parameter in ends)
        if adapter_unties or not model.config.tie_word_embeddings:
            architecture.check_untied_head()

    def check_tokenizer(self, folder: Path, spec: Spec) -> None:
        from tunelet_sidecar.export.gguf.writer import Prompting

        Prompting(folder, spec.data, date.today())

    def convert(self, source: FinalExport, target: Path) -> None:
        source.exporter.write_gguf(source.folder, target, _quantization(source.spec), source.started_on)

    def usage(self, job_name: str, spec: Spec) -> str:
        name = shlex.quote(job_name)
        return f"""\
## Serve

Its weights are in `{_quantization(spec)}`. In a copy of this folder, with llama.cpp or with Ollama:

```sh
llama-server --model {GGUF_MODEL} --jinja
ollama create {name} && ollama run {name}
```
"""


FORMAT = GgufFormat()
