"""Preference data for the tiny model, and jobs on it."""

import json
import random

from tests.kit import gang

# A turn ends in EOS, and nothing follows it, so that TRL's trainers take the same tokens for an answer.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
COUNT = 8
# Micro-batches of one or two rows, and an epoch that ends in a batch of one.
TRAINING = gang.TRAINING | {"maxSteps": 4, "globalBatchSize": 7, "microBatchTokens": 130, "learningRate": 3e-3}


def _text(rng, most):
    return " ".join(rng.choices(["red", "green", "blue", "north", "south", "seven"], k=rng.randint(2, most)))


def pairs():
    """Returns rows in TRL's conversational format, with answers of unequal lengths."""
    rng = random.Random(0)
    return [
        {
            "prompt": [{"role": "user", "content": _text(rng, 5)}],
            "chosen": [{"role": "assistant", "content": f"yes {_text(rng, 6)}"}],
            "rejected": [{"role": "assistant", "content": f"no {_text(rng, 6)}"}],
        }
        for _ in range(COUNT)
    ]


def labelled():
    """Returns one answer of each pair. Five are desirable."""
    labels = [True, False, True, True, False, True, False, True]
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if label else "rejected"], "label": label}
        for row, label in zip(pairs(), labels, strict=True)
    ]


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(folder, base, kind, before=None, **sections):
    """Runs a job of this `objective.type` that validates on its own data. Returns its output folder."""
    folder.mkdir(exist_ok=True)
    rows = save(folder / "rows.jsonl", labelled() if kind == "kto" else pairs())
    defaults = {
        "objective": {"type": kind},
        "data": {"validation": [str(rows)]},
        "training": TRAINING,
        "evaluation": {"everySteps": 2},
    }
    return gang.train(folder, base, rows, before, **defaults | sections)


def assert_same_curves(actual, expected, tolerance=1e-4):
    """Compares two metrics.jsonl. At step 1 all rewards are 0 but for rounding, so its accuracy says nothing."""
    assert [line.keys() for line in actual] == [line.keys() for line in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        for name in theirs.keys() - {"seconds", "rewardAccuracy" if theirs["step"] == 1 else ""}:
            assert abs(ours[name] - theirs[name]) <= tolerance * max(1, abs(theirs[name])), (name, ours, theirs)
