"""A task that a tiny model learns in a few steps, and its answers as plain transformers gives them."""

import json

import torch

from tests.kit import tiny

MAX_NEW_TOKENS = 6
TRAINING = {"maxSteps": 24, "globalBatchSize": 6, "learningRate": 1e-2, "schedule": "constant"}


def chat(question, answer):
    turns = [("system", "Repeat."), ("user", question), ("assistant", answer)]
    return [{"role": role, "content": content} for role, content in turns]


# Answers of two lengths, so that one rank finishes before another. The last three test rows cannot be learned.
TRAIN = [chat(letter, letter * (1 + 2 * (letter > "c"))) for letter in "abcdef"] * 2
TEST = [*TRAIN[:6], chat("what of a long one", "no"), chat("zz", "z"), chat("a", "b")]


def save(path, chats):
    path.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in chats))
    return str(path)


@torch.no_grad()
def answers(model, chats=TEST, stop_tokens=(1, 2)):
    """Returns the greedy answer to each conversation, generated alone."""
    tokenizer = tiny.tokenizer()
    texts = []
    for *turns, _ in chats:
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(
            **prompt, max_new_tokens=MAX_NEW_TOKENS, eos_token_id=list(stop_tokens), do_sample=False
        )
        new = tokens[0, prompt["input_ids"].shape[1] :].tolist()
        texts.append(tokenizer.decode([token for token in new if token not in stop_tokens]))
    return texts


def accuracy(texts, chats=TEST):
    return sum(text == turns[-1]["content"] for text, turns in zip(texts, chats, strict=True)) / len(chats)


def scores(folder):
    return json.loads((folder / "scores.json").read_text())


def predictions(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]
