"""`tunelet preview`: the examples exactly as `stage` makes them."""

import json
import re
import tempfile
from datetime import date
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from tunelet_api.spec import Spec
from tunelet_sidecar.dataset import prepare
from tunelet_sidecar.inputs import fetch_inputs, fetch_model
from tunelet_trainer.data.chat import ChatEncoder, Example, load_tokenizer

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _marked(example: Example, tokenizer: Any) -> Text:
    text = Text()
    for trained, run in groupby(zip(example.ids, example.trained, strict=True), key=lambda token: token[1]):
        # A row must not be able to drive the terminal.
        part = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], tokenizer.decode([index for index, _ in run]))
        text.append(f"⟦{part}⟧" if trained else part, style="bold green" if trained else "dim")
    return text


def show(spec: Spec, limit: int | None, as_json: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="tunelet-") as downloads:
        inputs = fetch_inputs(spec, Path(downloads))
        tokenizer = load_tokenizer(fetch_model(spec, Path(downloads), None, weights=False).folder, spec.model.uri)
        encoder = ChatEncoder(tokenizer, spec.data, date.today())
        preparation = prepare(inputs.train, inputs.table, spec, encoder)
        if as_json:
            for example in islice(preparation, limit):
                labels = np.where(example.trained, example.ids, -100)
                print(json.dumps({"inputIds": example.ids.tolist(), "labels": labels.tolist()}))
            return
        console, tokens, trained = Console(soft_wrap=True, highlight=False), 0, 0
        for number, example in enumerate(preparation, 1):
            tokens, trained = tokens + len(example), trained + int(example.trained.sum())
            if number <= (limit or 5):
                console.rule(f"example {number}: {example.trained.sum()} of {len(example)} tokens trained, in ⟦ ⟧")
                console.print(_marked(example, tokenizer))
        counts = preparation.counts
        console.print(
            f"{counts.rows} rows: {counts.examples} examples, {counts.truncated} truncated, {counts.dropped} dropped; "
            f"{tokens} tokens, {trained / tokens:.0%} of them trained"
        )
