"""The loop that anyone would write with transformers and peft: one process, one padded batch, the model's own loss."""

import numpy as np
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup


def batches(count, size, seed):
    """In the order that docs/training.md gives."""
    for epoch in range(1000):
        order = np.random.RandomState([seed, epoch]).permutation(count)
        yield from (order[start : start + size] for start in range(0, count, size))


def train(model_dir, conversations, first_values, training):
    """Gives each step's figures, and the adapter."""
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    base = AutoModelForCausalLM.from_pretrained(model_dir, attn_implementation="eager")
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")).eval()
    set_peft_model_state_dict(model, first_values)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=training["learningRate"], weight_decay=training["weightDecay"])
    schedule = get_cosine_schedule_with_warmup(optimizer, 0, training["maxSteps"])

    steps, order = [], batches(len(conversations), training["globalBatchSize"], training["seed"])
    for _ in range(training["maxSteps"]):
        chats = [conversations[index] for index in next(order)]
        batch = tokenizer.apply_chat_template(
            chats, padding=True, return_tensors="pt", return_assistant_tokens_mask=True
        )
        trained = batch.pop("assistant_masks").bool()
        loss = model(**batch, labels=batch["input_ids"].masked_fill(~trained, -100)).loss
        loss.backward()
        steps.append(
            {
                "loss": loss.item(),
                "gradNorm": torch.nn.utils.clip_grad_norm_(parameters, 1.0).item(),
                "learningRate": schedule.get_last_lr()[0],
                "tokens": batch["attention_mask"].sum().item(),
                "supervisedTokens": trained.sum().item(),
            }
        )
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return steps, get_peft_model_state_dict(model)
