"""The summed loss of a micro-batch, with the output head run on supervised positions only."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from tunelet_trainer.data.chat import Example
from tunelet_trainer.model.attention import PER_EXAMPLE

MicroBatch = dict[str, Any]


def collate(examples: Sequence[Example], packed: bool, prefix_width: int | None, device: torch.device) -> MicroBatch:
    """Without examples, the loss is 0 and still reaches every parameter."""
    examples = examples or [Example(np.zeros(2, dtype=np.int32), np.zeros(2, dtype=np.bool_))]

    def join(rows: Sequence[np.ndarray]) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        # Padding on the right needs no mask: in a causal model no real token sees it.
        return (torch.cat(tensors)[None] if packed else pad_sequence(tensors, batch_first=True)).to(device)

    # The soft token takes the place of a token 0 in front. Neither it nor the token after it is trained.
    front = (1 if prefix_width else 0, 0)
    ids, trained = [np.pad(e.ids, front) for e in examples], [np.pad(e.trained, front) for e in examples]
    # A position predicts the next token, so an example's last token is a target but no input.
    positions = [np.arange(len(row) - 1) for row in ids]
    batch: MicroBatch = {"ids": join([row[:-1] for row in ids]).long(), "supervised": join([r[1:] for r in trained])}
    batch["targets"] = join([row[1:] for row in ids]).long()[batch["supervised"]]
    if packed:
        batch |= {"positions": join(positions), "lengths": list(map(len, positions))}
    if prefix_width:
        vectors = [np.zeros(prefix_width, np.float32) if e.prefix is None else e.prefix for e in examples]
        batch |= {"vectors": torch.tensor(np.stack(vectors), device=device), "first": join([p == 0 for p in positions])}
    return batch


def score(model: PreTrainedModel, batch: MicroBatch, soft_tokens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The summed loss and, when no gradient is kept, for each supervised token whether it was the likeliest."""
    inputs = {"input_ids": batch["ids"]}
    if "positions" in batch:
        # transformers takes each return to position 0 as a border that attention does not cross.
        inputs["position_ids"] = batch["positions"]
        if model.config._attn_implementation == PER_EXAMPLE:
            inputs["example_lengths"] = batch["lengths"]
    # Hooks, so that what a model does before and after these layers (scaling, soft-capping) still happens.
    with ExitStack() as hooks:
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        hooks.enter_context(head.register_forward_pre_hook(lambda _, hidden: hidden[0][batch["supervised"]][None]))
        if soft_tokens is not None:
            place = embeddings.register_forward_hook(
                lambda _, __, tokens: tokens.index_put((batch["first"],), soft_tokens.to(tokens.dtype))
            )
            hooks.enter_context(place)
        logits = model(**inputs, use_cache=False, output_router_logits=False).logits[0]
    hits = torch.empty(0) if torch.is_grad_enabled() else logits.argmax(-1) == batch["targets"]
    return cross_entropy(logits.float(), batch["targets"], reduction="sum"), hits


def packing_is_safe(model: PreTrainedModel, run_backward: Callable[[list[Example]], object]) -> bool:
    """Whether the model keeps packed examples apart. Convolutions and state-space layers, among others, do not.

    The second of two examples is scored; its gradient must be exactly 0 at the first one's tokens.
    """
    gradients: list[Tensor] = []

    def watch(_module: object, _inputs: object, output: Tensor) -> Tensor:
        watched = output.clone().requires_grad_()
        watched.register_hook(gradients.append)
        return watched.clone()

    ids = np.arange(3, 8, dtype=np.int32)
    with model.get_input_embeddings().register_forward_hook(watch):
        run_backward([Example(ids, np.zeros(5, dtype=np.bool_)), Example(ids + 5, np.arange(5) > 0)])
    return not gradients[-1][0, : len(ids) - 1].any()
