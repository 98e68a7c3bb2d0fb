"""Three small sources in different file types and formats, and the conversations that they stand for."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.kit.manifests import mixed

SIZES = {"chats": 6, "tickets": 4, "tasks": 10}
_SYSTEM_PROMPTS = {"chats": "Be kind.", "tickets": "Route it.", "tasks": ""}

# As a template that drops old reasoning does, it shows an earlier answer otherwise than it was generated.
REWRITING_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>\n"
    "{{ 'gone' if message.role == 'assistant' and not loop.last else message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def pairs(name, count=None):
    """Returns a source's questions and answers. Each question begins with the source's name."""
    return [(f"{name} {number}?", "yes " * (number % 5) + name) for number in range(count or SIZES[name])]


def chats(name):
    """Returns a source's rows as the messages that the model should see."""
    system = [{"role": "system", "content": _SYSTEM_PROMPTS[name]}] if _SYSTEM_PROMPTS[name] else []
    return [[*system, *exchange(question, answer)] for question, answer in pairs(name)]


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_pairs(path, questions_and_answers):
    return write_jsonl(path, [{"prompt": question, "completion": answer} for question, answer in questions_and_answers])


def three_sources(folder, repeats=(1, 1, 1), **settings):
    """Writes the sources into the folder, and returns the section `data` that mixes them."""
    write_jsonl(folder / "chats.jsonl", [{"messages": exchange(*pair)} for pair in pairs("chats")])
    with (folder / "tickets.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("subject", "team"), *pairs("tickets")])
    tasks = [{"instruction": question, "output": answer} for question, answer in pairs("tasks")]
    pq.write_table(pa.Table.from_pylist(tasks), folder / "tasks.parquet")
    sources = [
        {"uri": str(folder / "chats.jsonl")},
        {
            "uri": str(folder / "tickets.csv"),
            "columns": {"prompt": "subject", "completion": "team"},
            "systemPrompt": _SYSTEM_PROMPTS["tickets"],
        },
        {"uri": str(folder / "tasks.parquet"), "format": "alpaca", "systemPrompt": ""},
    ]
    for source, name, repeat in zip(sources, SIZES, repeats, strict=True):
        source |= {"name": name, "repeat": repeat}
    return mixed(*sources, systemPrompt=_SYSTEM_PROMPTS["chats"], **settings)
