"""The sections of the model card that say how to load and serve the folder."""

import json
import shlex
from typing import Any, NamedTuple

from tunelet_api.spec import Lora, Quantization, Spec
from tunelet_data.chat.defaults import default_system_prompt
from tunelet_data.chat.tokenizer import context_length
from tunelet_pod.workdir import Staged
from tunelet_sidecar.storage import is_path

# The values that vLLM accepts for --max-lora-rank.
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def quantization_options(settings: Quantization, dtype: str | None) -> dict[str, object]:
    """Returns the `BitsAndBytesConfig` arguments that quantize the base model as training did."""
    if settings.bits == 8:
        return {"load_in_8bit": True, "llm_int8_threshold": 0.0}
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": settings.type,
        "bnb_4bit_use_double_quant": settings.double_quant,
        "bnb_4bit_compute_dtype": settings.compute_dtype or dtype or "bfloat16",
    }


def _needs_download(staged: Staged) -> bool:
    """Returns whether the base model's name is a URI, which neither transformers nor vLLM can open."""
    return not is_path(staged.model_name)


class _Base(NamedTuple):
    """How transformers loads the base model."""

    loader: str
    """The name of the class to call `from_pretrained` on."""
    arguments: list[str]
    is_quantized: bool
    overrides: dict[str, Any]
    """What `model.ropeScaling` changes in its config.json."""


def _base_of(spec: Spec, staged: Staged) -> _Base:
    from tunelet_model.architecture import auto_class, built_in_class, load_config  # They import torch.
    from tunelet_model.rope_scaling import overrides_for

    stored = json.loads((staged.model_dir / "config.json").read_bytes())
    config = load_config(staged.model_dir)
    is_quantized = bool(stored.get("quantization_config"))
    overrides = overrides_for(config, spec.model.rope_scaling) if spec.model.rope_scaling else {}
    for name in config.sub_configs:
        if overrides and getattr(config, name) is config.get_text_config():
            overrides = {name: overrides}
    if config.model_type == stored.get("model_type") or "auto_map" not in stored:
        return _Base(auto_class(config).__name__, [], is_quantized, overrides)
    # An auto class would ask to run the model's own code. Without the type, transformers converts no weight's layout.
    arguments = [f"model_type={config.model_type!r}"]
    return _Base(built_in_class(config.architectures).__name__, arguments, is_quantized, overrides)


def _base_model_code(spec: Spec, staged: Staged, base: _Base, dtype: str | None) -> list[str]:
    """Returns the lines of Python that load an adapter's base model as `base`."""
    lines = []
    arguments = [repr(staged.model_name), *base.arguments]
    if staged.provenance.model_revision:
        arguments.append(f"revision={staged.provenance.model_revision!r}")
    if dtype:
        arguments.append(f"dtype={dtype!r}")
    if base.overrides:
        lines.append(f"rope_scaling = {base.overrides!r}  # The adapter was trained with it.")
        arguments.append("**rope_scaling")
    if spec.model.quantization:
        options = quantization_options(spec.model.quantization, dtype)
        keywords = ", ".join(f"{name}={value!r}" for name, value in options.items())
        lines.append(f"quantization = BitsAndBytesConfig({keywords})")
        arguments.append("quantization_config=quantization")
    load = f"base = {base.loader}.from_pretrained({', '.join(arguments)})"
    if _needs_download(staged):
        load += "  # Download it, and name its folder."
    return [*lines, load]


def _example_messages(spec: Spec) -> list[dict[str, str]]:
    messages = [{"role": "user", "content": "..."}]
    system_prompt = default_system_prompt(spec.data)
    if system_prompt:
        messages.insert(0, {"role": "system", "content": system_prompt})
    return messages


def _generate_options(staged: Staged) -> str:
    if staged.stop_token is None:
        return "max_new_tokens=128"
    stop_tokens = staged.stop_tokens if staged.other_stop_tokens else staged.stop_token
    return f"max_new_tokens=128, eos_token_id={stop_tokens}"


def _graph_prefix_code(spec: Spec, staged: Staged, base: _Base, is_adapter: bool, dtype: str | None) -> list[str]:
    """Returns the lines of Python that load a model with a graph prefix and generate an answer."""
    lines = ["from tunelet_trainer.prefix import load_with_prefix", ""]
    if is_adapter:
        classes = f"{base.loader}, BitsAndBytesConfig" if spec.model.quantization else base.loader
        lines.insert(0, f"from transformers import {classes}")
        lines += _base_model_code(spec, staged, base, dtype)
        lines.append('model = load_with_prefix(".", base)')
    else:
        lines.append('model = load_with_prefix(".")')
    return [
        *lines,
        "",
        f"vector = [0.0] * {staged.prefix_width}  # A row of the table of embeddings.",
        f"print(model.generate(vector, {_example_messages(spec)!r}, {_generate_options(staged)}))",
    ]


def _loading_code(spec: Spec, staged: Staged, base: _Base, is_adapter: bool, dtype: str | None) -> list[str]:
    """Returns the lines of Python that load the folder and generate an answer."""
    if staged.prefix_width:
        return _graph_prefix_code(spec, staged, base, is_adapter, dtype)

    transformers_import = f"from transformers import {base.loader}, AutoTokenizer"
    if is_adapter:
        if spec.model.quantization:
            transformers_import += ", BitsAndBytesConfig"
        lines = ["from peft import PeftModel", transformers_import, ""]
        lines += _base_model_code(spec, staged, base, dtype)
        lines.append('model = PeftModel.from_pretrained(base, ".")')
    else:
        lines = [transformers_import, "", f'model = {base.loader}.from_pretrained(".")']
    lines += ['tokenizer = AutoTokenizer.from_pretrained(".")  # With the chat template that was trained with.', ""]

    options = _generate_options(staged)
    if staged.has_dialogues:
        lines += [
            f"messages = {_example_messages(spec)!r}",
            'prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
        ]
        if staged.stop_token is None and staged.stop_text:
            options += f", stop_strings={staged.stop_text!r}, tokenizer=tokenizer"
    else:
        lines.append('prompt = tokenizer("...", return_tensors="pt")')
    return [
        *lines,
        f"tokens = model.generate(**prompt.to(model.device), {options})",
        'print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]


def _highest_rank(lora: Lora) -> int:
    return max([lora.rank, *lora.rank_pattern.values()])


def _unsupported_by_vllm(lora: Lora) -> list[str]:
    """Returns the adapter's features that keep vLLM from loading it."""
    features = {
        "`modulesToSave`": lora.modules_to_save,
        "DoRA": lora.dora,
        "trained biases": lora.bias != "none",
        f"a rank above {_VLLM_RANKS[-1]}": _highest_rank(lora) > _VLLM_RANKS[-1],
    }
    return [feature for feature, is_used in features.items() if is_used]


def _vllm_version_remark(lora: Lora) -> str:
    """Returns the oldest release of vLLM whose source is known to apply the adapter correctly, and why."""
    if lora.rank_pattern or lora.alpha_pattern:
        return (
            "It needs vLLM 0.32 or later. Earlier ones ignore `rankPattern` and `alphaPattern`, and scale the adapter "
            "wrongly without a warning."
        )
    if lora.experts and lora.rslora:
        return "It needs vLLM 0.30 or later. Earlier ones may ignore rsLoRA in the experts, without a warning."
    if lora.experts:
        return "It needs vLLM 0.22 or later."
    return "It needs vLLM 0.10 or later."


def _adapter_serve_command(name: str, lora: Lora, staged: Staged) -> list[str]:
    command = ["vllm", "serve", " ".join(staged.model_name.splitlines())]
    if staged.provenance.model_revision:
        command += ["--revision", staged.provenance.model_revision]
    max_rank = next(rank for rank in _VLLM_RANKS if rank >= _highest_rank(lora))
    command += ["--tokenizer", ".", "--generation-config", ".", "--enable-lora"]
    if lora.experts:  # vLLM does not detect that the experts' factors are stacked, as peft stores them.
        module = json.dumps({"name": name, "path": ".", "is_3d_lora_weight": True})
        command += ["--enable-mixed-moe-lora-format", "--lora-modules", module]
    else:
        command += ["--lora-modules", f"{name}=."]
    return [*command, "--max-lora-rank", str(max_rank)]


def _serving_advice(name: str, spec: Spec, staged: Staged, base: _Base, is_adapter: bool) -> str:
    """Returns the Markdown that says how to serve the folder with vLLM, or what to serve instead."""
    if staged.prefix_width:
        return "A server cannot be given the graph prefix: use the code above."
    remarks = [f"Requests name the model `{name}`."]
    if is_adapter:
        merged = "`merged/`, beside `final/`" if spec.output.merged else "the model that `output.merged: true` writes"
        unsupported = _unsupported_by_vllm(spec.lora)
        if unsupported:
            return (
                f"vLLM cannot load this adapter, as it has {' and '.join(unsupported)}. Serve {merged}.\n"
                "`tunelet convert --merged` makes one from this folder."
            )
        command = _adapter_serve_command(name, spec.lora, staged)
        remarks.append(_vllm_version_remark(spec.lora))
        if base.overrides:
            command += ["--hf-overrides", json.dumps(base.overrides)]
            remarks.append(
                "The adapter needs the RoPE scaling in `--hf-overrides`, which applies to the server's other "
                "requests too."
            )
        if spec.lora.experts:
            remarks.append(f"If vLLM has no LoRA for this family's experts, or they have no gate, serve {merged}.")
        if _needs_download(staged):
            remarks.append("Download the base model first, and name its folder.")
        if spec.model.quantization:
            remarks.append(f"The adapter learned on a quantized base; for just that result, serve {merged}.")
        elif base.is_quantized:
            remarks.append(
                f"The adapter learned on the base model's dequantized weights, and a server may quantize activations "
                f"too; for just that result, serve {merged}."
            )
    else:
        command = ["vllm", "serve", ".", "--served-model-name", name]
    if spec.model.rope_scaling:
        command += ["--max-model-len", str(context_length(staged.model_dir, spec.model.rope_scaling))]
    if staged.has_dialogues and staged.stop_token is None:
        remarks.append("No token ends an answer, so requests need a `stop` string, as in the code above.")
    return f"```sh\n{shlex.join(command)}\n```\n\n{' '.join(remarks)}"


def usage_sections(name: str, spec: Spec, staged: Staged, is_adapter: bool, dtype: str | None) -> str:
    """Returns the Markdown that says how to load the folder with transformers, and how to serve it with vLLM."""
    base = _base_of(spec, staged)
    code = "\n".join(_loading_code(spec, staged, base, is_adapter, dtype))
    return f"""\
## Load

In a copy of this folder:

```python
{code}
```

## Serve

{_serving_advice(name, spec, staged, base, is_adapter)}
"""
