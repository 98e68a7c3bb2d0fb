"""The summed loss of a micro-batch, with the output head run on supervised positions only."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from tunelet_trainer.data.chat import Example

_FILLER = Example(np.zeros(2, dtype=np.int32), np.zeros(2, dtype=np.bool_))


def summed_loss(model: PreTrainedModel, examples: Sequence[Example], packed: bool) -> Tensor:
    """Without examples it is 0, and still reaches every parameter."""
    examples = examples or [_FILLER]

    def join(rows: Sequence[np.ndarray]) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        # Padding on the right needs no mask: in a causal model no real token sees it.
        return (torch.cat(tensors)[None] if packed else pad_sequence(tensors, batch_first=True)).to(model.device)

    # A position predicts the next token, so an example's last token is a target but no input.
    inputs = {"input_ids": join([example.ids[:-1] for example in examples]).long()}
    supervised = join([example.trained[1:] for example in examples])
    targets = join([example.ids[1:] for example in examples]).long()[supervised]
    if packed:
        # transformers takes each return to position 0 as a border that attention does not cross.
        inputs["position_ids"] = join([np.arange(len(example) - 1) for example in examples])

    # A hook, so that what a model does to its logits afterwards (scaling, soft-capping) still happens.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0][supervised][None]):
        logits = model(**inputs, use_cache=False, output_router_logits=False).logits[0]
    return cross_entropy(logits.float(), targets, reduction="sum")


def packing_is_safe(model: PreTrainedModel) -> bool:
    """Whether the model keeps packed examples apart. Convolutions and state-space layers, among others, do not.

    The second of two examples is scored; its gradient must be exactly 0 at the first one's tokens.
    """
    embedded: list[Tensor] = []

    def capture(_module: object, _inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    ids = np.arange(3, 8, dtype=np.int32)
    pair = [Example(ids, np.zeros(5, dtype=np.bool_)), Example(ids + 5, np.ones(5, dtype=np.bool_))]
    with model.get_input_embeddings().register_forward_hook(capture):
        loss = summed_loss(model, pair, packed=True)
    (gradient,) = torch.autograd.grad(loss, embedded[0])
    return not gradient[0, : len(ids) - 1].any()
