"""The loop that anyone would write with transformers and peft: one process, one padded batch, the model's own loss."""

import numpy as np
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup

from tests.kit import tiny


def batches(count, size, seed):
    """Yields each step's indices, in the order that docs/training.md gives."""
    for epoch in range(1000):
        order = np.random.RandomState([seed, epoch]).permutation(count)
        yield from (order[start : start + size] for start in range(0, count, size))


def base(model_dir, **options):
    """Loads a model with transformers' eager attention and experts."""
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(model_dir, **plain | options)


def adapted(model, folder=None, **options):
    """Adds a peft adapter, and saves it in `folder`. Its B is not 0, so every parameter has a gradient at once."""
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(**{"r": 8, "lora_alpha": 32, "target_modules": "all-linear"} | options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    if folder:
        model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def inputs(model, chats, soft_tokens=None):
    """Returns a padded batch with labels. `soft_tokens`, [chats, hidden], go before each chat's first token."""
    batch = tiny.tokenizer().apply_chat_template(
        chats, padding=True, return_tensors="pt", return_assistant_tokens_mask=True
    )
    batch["labels"] = batch["input_ids"].masked_fill(~batch.pop("assistant_masks").bool(), -100)
    if soft_tokens is None:
        return batch.to(model.device)
    return {
        "inputs_embeds": torch.cat([soft_tokens[:, None], model.get_input_embeddings()(batch["input_ids"])], dim=1),
        "attention_mask": torch.nn.functional.pad(batch["attention_mask"], (1, 0), value=1),
        "labels": torch.nn.functional.pad(batch["labels"], (1, 0), value=-100),
    }


def fit(model, conversations, training, projection=None, vectors=None):
    """Trains `model` in place, and returns each step's metrics."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if projection:
        parameters += projection.parameters()
    stacked_biases = {p for name, p in model.named_parameters() if name.endswith("_bias")}
    decayed = {p for p in parameters if p.ndim > 1} - stacked_biases
    groups = [
        {"params": [p for p in parameters if p in decayed], "weight_decay": training["weightDecay"]},
        {"params": [p for p in parameters if p not in decayed], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=training["learningRate"])
    schedule = get_cosine_schedule_with_warmup(optimizer, 0, training["maxSteps"])

    limit = training.get("maxGradNorm", 1.0) or torch.inf
    steps = []
    order = batches(len(conversations), training["globalBatchSize"], training["seed"])
    for _ in range(training["maxSteps"]):
        chosen = next(order)
        soft_tokens = projection(vectors[chosen]) if projection else None
        batch = inputs(model, [conversations[index] for index in chosen], soft_tokens)
        loss = model(**batch).loss
        loss.backward()
        steps.append(
            {
                "loss": loss.item(),
                "gradNorm": torch.nn.utils.clip_grad_norm_(parameters, limit).item(),
                "learningRate": schedule.get_last_lr()[0],
                "tokens": batch["attention_mask"].sum().item() - (len(chosen) if projection else 0),
                "supervisedTokens": (batch["labels"] != -100).sum().item(),
            }
        )
        optimizer.step()
        schedule.step()
        optimizer.zero_grad(set_to_none=False)
    return steps


def adapter_of(model):
    return {name: t.clone() for name, t in get_peft_model_state_dict(model, save_embedding_layers=False).items()}


def train(model_dir, conversations, initial, training):
    """Trains the default LoRA from the `initial` adapter. Returns each step's metrics, and the trained adapter."""
    model = adapted(base(model_dir))
    set_peft_model_state_dict(model, initial)
    return fit(model, conversations, training), adapter_of(model)
