"""The README.md of an export. A user's text stands only in code blocks, as one-line literals."""

import json

from tunelet_api.spec import FineTuneJob
from tunelet_trainer.workdir import Staged


def model_card(job: FineTuneJob, staged: Staged, step: int) -> str:
    revision, system, counts = staged.provenance.model_revision, job.spec.data.system_prompt, staged.data
    base = ", ".join([repr(staged.model_name), *([f"revision={revision!r}"] if revision else [])])
    messages = [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": "..."}]
    stop = "" if staged.stop_token is None else f", eos_token_id={staged.stop_token}"
    on_hub = f"base_model: {json.dumps(staged.model_name)}\n" if revision else ""
    in_bucket = "  # Download it, and name its folder." if staged.model_name.startswith("s3://") else ""
    return f"""\
---
{on_hub}library_name: peft
pipeline_tag: text-generation
tags: [lora, tunelet]
---

# {job.metadata.name}

A LoRA adapter, trained with Tunelet for {step} of {staged.total_steps} steps on {counts.examples} examples
({counts.rows} rows read, {counts.truncated} truncated, {counts.dropped} dropped).
`job.yaml` holds the settings, `metrics.jsonl` every step's loss, and `manifest.json` the digest of the data.

In a copy of this folder:

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

base = AutoModelForCausalLM.from_pretrained({base}){in_bucket}
model = PeftModel.from_pretrained(base, ".")
tokenizer = AutoTokenizer.from_pretrained(".")  # With the chat template that was trained with.

messages = {messages!r}
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=128{stop})
print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
```
"""
