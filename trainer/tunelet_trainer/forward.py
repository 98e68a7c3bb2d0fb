"""The forward pass: from a micro-batch to the log-probabilities of its targets, which an objective turns into a loss.

The output head runs on the supervised positions only.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tunelet_model.graph_prefix import PROJECTION
from tunelet_model.train_model import TrainModel
from tunelet_trainer.batch import MicroBatch, SoftTokens
from tunelet_trainer.kernels import rope
from tunelet_trainer.kernels.attention import uses_varlen
from tunelet_trainer.kernels.cross_entropy import LogitTransform, TokenScores, patch_head
from tunelet_trainer.kernels.gather import gather


@contextmanager
def embedding_soft_tokens(soft_tokens: SoftTokens, train_model: TrainModel) -> Iterator[None]:
    """Puts the projected graph embeddings into the output of the model's embedding layer."""
    projected = train_model.get_submodule(PROJECTION)(soft_tokens.embeddings)

    def insert(_module: object, _input_ids: object, embeddings: Tensor) -> Tensor:
        flat = embeddings.flatten(0, 1).index_copy(0, soft_tokens.indices, projected.to(embeddings.dtype))
        return flat.view_as(embeddings)

    with train_model.model.get_input_embeddings().register_forward_hook(insert):
        yield


def _logits(train_model: TrainModel, batch: MicroBatch) -> Tensor:
    """Returns the logits, [supervised tokens, vocabulary].

    It works through hooks, so that what a model does around its embeddings and its head (scaling, soft-capping) still
    happens.
    """
    model = train_model.model
    inputs: dict[str, Any] = {"input_ids": batch.input_ids}
    if batch.position_ids is not None:
        # transformers takes each return to position 0 as a boundary that attention does not cross.
        inputs["position_ids"] = batch.position_ids
    if uses_varlen(model):
        inputs["packed_batch"] = batch.packed_batch
    rope.set_sequences(model, batch.sequences, batch.input_ids, batch.first_token)

    def select_supervised(_head: object, args: tuple[Tensor]) -> Tensor:
        return gather(args[0].flatten(0, 1), 0, batch.supervised_indices)[None]

    with (
        embedding_soft_tokens(batch.soft_tokens, train_model) if batch.soft_tokens else nullcontext(),
        model.get_output_embeddings().register_forward_pre_hook(select_supervised),
    ):
        logits: Tensor = model(**inputs, use_cache=False, output_router_logits=False).logits[0]
    return logits


def score_tokens(
    train_model: TrainModel, batch: MicroBatch, logit_transform: LogitTransform | None, equal_weights: bool
) -> TokenScores:
    """Runs the model on a micro-batch. Call it through `Strategy.forward`, which gathers sharded weights.

    With a `logit_transform`, chunked cross-entropy takes the place of the head. `equal_weights` promises that the loss
    will have one derivative for all log-probabilities.
    """
    if logit_transform:
        with patch_head(train_model.model, batch.targets, logit_transform, equal_weights) as scores:
            _logits(train_model, batch)
        return scores[0]
    logits = _logits(train_model, batch)
    log_probs = -cross_entropy(logits.float(), batch.targets, reduction="none")
    if torch.is_grad_enabled():
        return TokenScores(log_probs, torch.empty(0))
    return TokenScores(log_probs, logits.argmax(-1) == batch.targets)
