"""A slice of Banking77, a tiny model that has begun to learn it, and its score by plain transformers."""

import csv
import json
import random
from pathlib import Path
from typing import NamedTuple

import torch
from peft import PeftModel
from transformers import AutoTokenizer, LlamaForCausalLM

from tests.kit import programs, tiny
from tests.kit.parts import real_data

INTENTS = ("card_arrival", "exchange_rate", "change_pin", "terminate_account")
REPEATS = 8
"""A job without `training` makes one pass in batches of 32, so the file repeats its rows."""


class Task(NamedTuple):
    model: Path
    train: Path
    test: Path


def _rows(split):
    with real_data(f"banking77/{split}.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["category"] in INTENTS]
    return [{"prompt": row["text"].strip(), "completion": row["category"]} for row in rows]


def _pretrain(model, tokenizer, rows):
    """Teaches the model the form of an answer and a few examples, as a real base knows something of a task."""
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        for row in rows
    ]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_assistant_tokens_mask=True)
    labels = batch["input_ids"].masked_fill(batch.pop("assistant_masks") == 0, -100)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(40):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def save_task(folder):
    train = _rows("train")
    tokenizer = tiny.tokenizer().train_new_from_iterator([" ".join(row.values()) for row in train], vocab_size=700)
    model = tiny.model(vocab_size=len(tokenizer), hidden_size=64, initializer_range=0.05)
    _pretrain(model, tokenizer, random.Random(0).sample(train, 16))
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    for name, rows in (("train", train * REPEATS), ("test", _rows("test"))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Task(folder / "model", folder / "train.jsonl", folder / "test.jsonl")


def _exact_match(model, tokenizer, test_file):
    """Returns the share of rows whose greedy answer is their label, generating for one row at a time."""
    rows = [json.loads(line) for line in test_file.read_text().splitlines()]
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<|end|>"])
    correct = 0
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=256, do_sample=False, eos_token_id=stops)
        answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        correct += answer.strip() == row["completion"]
    return correct / len(rows)


def _scores(task, final):
    tokenizer = AutoTokenizer.from_pretrained(final)
    model = LlamaForCausalLM.from_pretrained(task.model)
    base = _exact_match(model, tokenizer, task.test)
    return [base, _exact_match(PeftModel.from_pretrained(model, final), tokenizer, task.test)]


def scores(task, final):
    """Returns the base's score and the result's. It takes a process, as loading a model is not thread-safe."""
    return programs.call("reference", False, _scores, task, final)
