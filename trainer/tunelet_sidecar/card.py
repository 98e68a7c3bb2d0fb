"""The README.md of an export. A user's text stands only in code blocks, as one-line literals."""

import json

from tunelet_api.spec import FineTuneJob, Spec
from tunelet_trainer.workdir import Staged


def _base(spec: Spec, staged: Staged) -> list[str]:
    revision, arguments = staged.provenance.model_revision, [repr(staged.model_name)]
    arguments += [f"revision={revision!r}"] if revision else []
    lines = []
    if settings := spec.model.quantization:
        options: dict[str, object] = {"load_in_8bit": True, "llm_int8_threshold": 0.0}
        if settings.bits == 4:
            options = {
                "load_in_4bit": True,
                "bnb_4bit_quant_type": settings.type,
                "bnb_4bit_use_double_quant": settings.double_quant,
                "bnb_4bit_compute_dtype": settings.compute_dtype or spec.model.dtype.replace("auto", "bfloat16"),
            }
        lines = [f"quantization = BitsAndBytesConfig({', '.join(f'{k}={v!r}' for k, v in options.items())})"]
        arguments.append("quantization_config=quantization")
    in_bucket = "  # Download it, and name its folder." if staged.model_name.startswith("s3://") else ""
    return [*lines, f"base = AutoModelForCausalLM.from_pretrained({', '.join(arguments)}){in_bucket}"]


def _usage(spec: Spec, staged: Staged) -> list[str]:
    lora, system = spec.method == "lora", spec.data.system_prompt
    messages = [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": "..."}]
    options = "max_new_tokens=128" + ("" if staged.stop_token is None else f", eos_token_id={staged.stop_token}")
    classes = "AutoModelForCausalLM, AutoTokenizer" + (", BitsAndBytesConfig" if spec.model.quantization else "")
    base = _base(spec, staged) if lora else []
    if staged.prefix_width:
        return [
            *([f"from transformers import {classes.replace(', AutoTokenizer', '')}"] if lora else []),
            "from tunelet_trainer.prefix import load_with_prefix",
            "",
            *base,
            f'model = load_with_prefix("."{", base" if lora else ""})',
            "",
            f"vector = [0.0] * {staged.prefix_width}  # A row of the table of embeddings.",
            f"print(model.generate(vector, {messages!r}, {options}))",
        ]
    return [
        *(["from peft import PeftModel"] if lora else []),
        f"from transformers import {classes}",
        "",
        *base,
        'model = PeftModel.from_pretrained(base, ".")' if lora else 'model = AutoModelForCausalLM.from_pretrained(".")',
        'tokenizer = AutoTokenizer.from_pretrained(".")  # With the chat template that was trained with.',
        "",
        f"messages = {messages!r}",
        'prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
        f"tokens = model.generate(**prompt.to(model.device), {options})",
        'print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]


def model_card(job: FineTuneJob, staged: Staged, step: int) -> str:
    spec, counts, lora = job.spec.resolved(), staged.data, job.spec.method == "lora"
    on_hub = f"base_model: {json.dumps(staged.model_name)}\n" if staged.provenance.model_revision else ""
    kind = ("A LoRA adapter" if lora else "A fully fine-tuned model") + (
        " with a graph prefix" * bool(spec.graph_prefix)
    )
    best = "\nThe job's `final/` is the step with the lowest `evalLoss`." * spec.evaluation.keep_best
    usage = "\n".join(_usage(spec, staged))
    return f"""\
---
{on_hub}library_name: {"peft" if lora else "transformers"}
pipeline_tag: text-generation
tags: [{"lora, " * lora}tunelet]
---

# {job.metadata.name}

{kind}, trained with Tunelet for {step} of {staged.total_steps} steps on {counts.examples} examples
({counts.rows} rows read, {counts.truncated} truncated, {counts.dropped} dropped).{best}
`job.yaml` holds the settings, `metrics.jsonl` every step's loss, and `manifest.json` the digest of the data.

In a copy of this folder:

```python
{usage}
```
"""
