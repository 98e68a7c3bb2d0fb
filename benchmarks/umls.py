"""Knowledge-graph completion on UMLS: the same job with the graph prefix and without it.

Usage: python -m benchmarks.umls FOLDER, which holds train.txt, valid.txt and test.txt as published.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.local import run
from tunelet_trainer.prefix import load_with_prefix

MODEL = "distilbert/distilgpt2"
WIDTH = 64

Triple = tuple[str, ...]


class Graph:
    """ComplEx, trained on the given triples. A query's vector is its head's times its relation's."""

    def __init__(self, triples: list[Triple]) -> None:
        self.entities = sorted({entity for head, _, tail in triples for entity in (head, tail)})
        self.relations = sorted({relation for _, relation, _ in triples})
        torch.manual_seed(0)
        tables = [torch.randn(len(names), WIDTH, dtype=torch.cfloat) * 0.1 for names in (self.entities, self.relations)]
        self._entities, self._relations = (table.requires_grad_() for table in tables)
        optimizer, tails = torch.optim.Adam(tables, lr=0.05), torch.tensor([self.entities.index(t[2]) for t in triples])
        ids = self.ids(triples)
        for _ in range(300):
            cubes = sum(table.abs().pow(3).sum(1).mean() for table in tables)
            loss = torch.nn.functional.cross_entropy(self.scores(ids), tails) + 0.005 * cubes
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def ids(self, triples: list[Triple]) -> Tensor:
        width = len(self.relations)
        return torch.tensor([self.entities.index(t[0]) * width + self.relations.index(t[1]) for t in triples])

    def table(self) -> Tensor:
        return torch.view_as_real(self._entities[:, None] * self._relations).reshape(-1, 2 * WIDTH)

    def scores(self, ids: Tensor) -> Tensor:
        return self.table()[ids] @ torch.view_as_real(self._entities).flatten(1).T


def words(*names: str) -> str:
    return " | ".join(name.replace("_", " ") for name in names)


@torch.no_grad()
def hits_at_1(
    model: Any,
    tokenizer: Any,
    embed: Callable[[list[int], Tensor], Tensor],
    test: list[Triple],
    choices: list[set[str]],
) -> float:
    """Greedy generation, held to the names in each query's `choices`."""
    end = tokenizer.eos_token_id
    spelled = {name: [*tokenizer(words(name)).input_ids, end] for name in set().union(*choices)}
    chats = [[{"role": "user", "content": words(*triple[:2])}] for triple in test]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    right = 0
    for _, group in groupby(sorted(range(len(test)), key=lambda n: len(prompts[n])), key=lambda n: len(prompts[n])):
        rows = list(group)

        def allowed(row: int, so_far: Tensor, rows: list[int] = rows) -> list[int]:
            start, names = so_far.tolist(), (spelled[name] for name in choices[rows[row]])
            return [name[len(start)] for name in names if name[:-1][: len(start)] == start] or [end]

        inputs = embed(rows, torch.tensor([prompts[row] for row in rows]))
        mask = torch.ones(inputs.shape[:2], dtype=torch.long)
        options = {"prefix_allowed_tokens_fn": allowed, "max_new_tokens": 20, "pad_token_id": end}
        answers = model.generate(inputs_embeds=inputs, attention_mask=mask, **options)
        texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
        right += sum(text == words(test[row][2]) for row, text in zip(rows, texts, strict=True))
    return right / len(test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=float, default=1)
    arguments = parser.parse_args()
    train, valid, test = (
        [tuple(line.split("\t")) for line in (arguments.folder / f"{part}.txt").read_text().splitlines()]
        for part in ("train", "valid", "test")
    )
    graph, true_tails = Graph(train), defaultdict(set)
    for head, relation, tail in (*train, *valid, *test):
        true_tails[head, relation].add(tail)
    # The filtered setting: a query's other true tails are no candidates.
    choices = [set(graph.entities) - true_tails[head, relation] | {tail} for head, relation, tail in test]
    table, test_ids = graph.table().detach(), graph.ids(test)
    table /= table.norm(dim=1).mean()
    excluded = torch.tensor([[entity not in names for entity in graph.entities] for names in choices])
    best = graph.scores(test_ids).masked_fill(excluded, -torch.inf).argmax(1).tolist()
    result = {"ComplEx": sum(graph.entities[n] == triple[2] for n, triple in zip(best, test, strict=True)) / len(test)}
    print(json.dumps(result), flush=True)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_file({"queries": table}, folder / "table.safetensors")
        rows = [
            {"prompt": words(*triple[:2]), "completion": words(triple[2]), "graph_id": graph_id}
            for triple, graph_id in zip(train, graph.ids(train).tolist(), strict=True)
        ]
        (folder / "train.json").write_text(json.dumps(rows), encoding="utf-8")
        spec = {
            "model": {"uri": f"hf://{MODEL}"},
            "data": {"train": ["train.json"]},
            "training": {"epochs": arguments.epochs, "globalBatchSize": 16, "learningRate": 2e-3},
            "checkpoint": {"export": "final"},
        }
        final = run(folder, "with", spec | {"graphPrefix": {"embeddings": "table.safetensors"}})[0]
        loaded = load_with_prefix(final)
        result["withPrefix"] = hits_at_1(
            loaded.model, loaded.tokenizer, lambda rows, ids: loaded.embed(table[test_ids[rows]], ids), test, choices
        )
        final = run(folder, "without", spec)[0]
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL), final)
        tokenizer = AutoTokenizer.from_pretrained(final)
        result["withoutPrefix"] = hits_at_1(
            model, tokenizer, lambda _, ids: model.get_input_embeddings()(ids), test, choices
        )
    print(json.dumps(result))


if __name__ == "__main__":
    main()
