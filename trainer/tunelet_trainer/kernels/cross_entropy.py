"""Chunked cross-entropy: the output head and the log-softmax as one operation, on a few hundred tokens at a time.

The full [tokens, vocabulary] logits never exist. A chunk's gradient is computed in the forward pass, while its logits
are at hand, and the backward pass only scales it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunelet_model.compat.peft import active_module
from tunelet_model.compat.torch import patch_forward
from tunelet_model.onednn import matmul
from tunelet_trainer.kernels import liger
from tunelet_trainer.kernels.linear import working_dtype

_CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**28}
# A CPU's thread takes the softmax of so many logits at a time, which stay in its cache from one pass to the next.
_CACHED_LOGITS = 2**18


def chunk_rows(vocabulary: int, device: str) -> int:
    """Returns how many tokens a chunk has."""
    return max(64, _CHUNK_LOGITS[device] // vocabulary)


class TokenScores(NamedTuple):
    """What the model says of the supervised tokens of a micro-batch."""

    log_probs: Tensor
    """float32 [supervised tokens]"""
    is_top1: Tensor
    """bool [supervised tokens]: whether the target is the likeliest token. Empty while gradients are enabled."""


@dataclass(frozen=True)
class LogitTransform:
    """The scaling and soft-capping that a model applies to its head's output."""

    scale: float
    cap: float | None
    uses_liger: bool = False
    """Liger's kernel does the soft-capping, the softmax and its gradient, in the logits' own memory."""

    @classmethod
    def from_config(cls, model: PreTrainedModel) -> Self:
        config = vars(model.config.get_text_config())
        scale = (config.get("logit_scale") or 1) / (config.get("logits_scaling") or 1)
        return cls(scale, config.get("final_logit_softcapping"))

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = torch.tanh(logits / self.cap) * self.cap
        return logits


def _head_linear(model: PreTrainedModel) -> Any:
    return active_module(model.get_output_embeddings())


@contextmanager
def detect_logit_transform(model: PreTrainedModel) -> Iterator[list[LogitTransform]]:
    """Watches a forward pass. The list receives the configured transform, if the model applies exactly that."""
    transform = LogitTransform.from_config(model)
    head_outputs: list[Tensor] = []
    detected: list[LogitTransform] = []

    def spread(_head: object, _inputs: object, logits: Tensor) -> Tensor:
        """Makes the logits large enough that soft-capping changes them."""
        logits = logits + torch.linspace(-100, 100, logits.shape[-1], device=logits.device, dtype=logits.dtype)
        head_outputs.append(logits.detach().clone())
        return logits

    def compare(_model: object, _inputs: object, output: Any) -> None:
        expected = transform(head_outputs[-1]).float()
        actual = output.logits.float()
        rounding = 4 * torch.finfo(head_outputs[-1].dtype).eps
        matches = expected.shape == actual.shape and torch.allclose(expected, actual, rtol=rounding, atol=0)
        detected.clear()
        if matches and type(_head_linear(model)) is nn.Linear:
            detected.append(transform)

    with model.get_output_embeddings().register_forward_hook(spread), model.register_forward_hook(compare):
        yield detected


class _Head:
    """The head's computations on one chunk at a time, and the sums of its parameters' gradients."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, transform: LogitTransform, dtype: torch.dtype, needs_grad: list[bool]
    ) -> None:
        """`needs_grad` says for the weight and for the bias whether to accumulate a gradient."""
        self.weight = weight.to(dtype)
        self._bias = None if bias is None else bias.to(dtype)
        self._transform = transform
        self.grads = [
            torch.zeros_like(parameter, dtype=torch.float32) if needed and parameter is not None else None
            for parameter, needed in zip((weight, bias), needs_grad, strict=True)
        ]

    def chunks(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        size = chunk_rows(len(self.weight), self.weight.device.type)
        return zip(*(tensor.split(size) for tensor in tensors), strict=True)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns what `score` takes, [chunk, vocabulary]."""
        transform = replace(self._transform, cap=None) if self._transform.uses_liger else self._transform
        return transform(matmul(hidden, self.weight, self._bias))

    def score(self, logits: Tensor, targets: Tensor, with_grad: bool) -> tuple[Tensor, Tensor | None]:
        """Returns the targets' log-probabilities, [chunk], and the gradient of their negation, [chunk, vocabulary].

        The gradient is with respect to the logits after scaling and before soft-capping, and may overwrite them.
        """
        if self._transform.uses_liger:
            losses = liger.cross_entropy(logits, targets, self._transform.cap, with_grad)
            return -losses, logits if with_grad else None
        if not logits.is_cpu:
            return self._score_rows(logits, targets, with_grad)
        size = max(1, _CACHED_LOGITS // len(self.weight)) * torch.get_num_threads()
        parts = []
        for rows, row_targets in zip(logits.split(size), targets.split(size), strict=True):
            log_probs, grad_rows = self._score_rows(rows, row_targets, with_grad)
            parts.append(log_probs)
            if grad_rows is not None:
                rows.copy_(grad_rows)
        return torch.cat(parts), logits if with_grad else None

    def _score_rows(self, logits: Tensor, targets: Tensor, with_grad: bool) -> tuple[Tensor, Tensor | None]:
        all_log_probs = logits.log_softmax(-1, dtype=torch.float32)
        log_probs = all_log_probs.gather(1, targets[:, None])
        if not with_grad:
            return log_probs[:, 0], None
        grad_logits = all_log_probs.exp_().scatter_(1, targets[:, None], log_probs.expm1())
        if self._transform.cap:
            grad_logits *= 1 - (logits.float() / self._transform.cap).square()
        return log_probs[:, 0], grad_logits

    def accumulate(self, grad_logits: Tensor, hidden: Tensor) -> None:
        grad_weight, grad_bias = self.grads
        if grad_weight is not None:
            grad_weight += matmul(grad_logits.T, hidden.T)
        if grad_bias is not None:
            grad_bias += grad_logits.sum(0)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """The head's gradient is a sum over tokens, so the forward pass can compute it only if all have one weight.

    Otherwise the backward pass computes the logits of a trainable head again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        equal_weights: bool,
        with_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        needs_grad = [with_grad and needed for needed in ctx.needs_input_grad[1:3]]
        ctx.recomputes = any(needs_grad) and not equal_weights
        if ctx.recomputes:
            ctx.save_for_backward(hidden, weight, bias, targets)
            needs_grad = [False, False]
        head = _Head(weight, bias, transform, hidden.dtype, needs_grad)
        log_probs = []
        grad_hidden = []
        is_top1 = [targets.new_zeros(0, dtype=torch.bool)]
        for hidden_chunk, target_chunk in head.chunks(hidden, targets):
            logits = head.logits(hidden_chunk)
            chunk_log_probs, grad_logits = head.score(logits, target_chunk, with_grad)
            log_probs.append(chunk_log_probs)
            if grad_logits is None:
                is_top1.append(logits.argmax(-1) == target_chunk)
                continue
            grad_logits = grad_logits.to(hidden.dtype)
            grad_hidden.append(matmul(grad_logits, head.weight.T))
            head.accumulate(grad_logits, hidden_chunk)
        ctx.transform = transform
        ctx.grads = [torch.cat(grad_hidden) if with_grad else None, *head.grads]
        return torch.cat(log_probs), torch.cat(is_top1)

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor, _grad_is_top1: object) -> tuple[Tensor | None, ...]:
        token_weights = -grad_log_probs * ctx.transform.scale
        grad_hidden, *head_grads = ctx.grads
        ctx.grads = None
        grad_hidden = grad_hidden.float().mul_(token_weights[:, None])
        if ctx.recomputes:
            head_grads = _weighted_head_grads(ctx, token_weights)
        else:
            common_weight = token_weights[:1].sum()  # 0 without tokens.
            head_grads = [None if grad is None else grad.mul_(common_weight) for grad in head_grads]
        return grad_hidden, *head_grads, None, None, None, None


_chunked_cross_entropy: Callable[..., tuple[Tensor, Tensor]] = _ChunkedCrossEntropy.apply


def _weighted_head_grads(ctx: Any, token_weights: Tensor) -> list[Tensor | None]:
    hidden, weight, bias, targets = ctx.saved_tensors
    head = _Head(weight, bias, ctx.transform, hidden.dtype, list(ctx.needs_input_grad[1:3]))
    for hidden_chunk, target_chunk, weight_chunk in head.chunks(hidden, targets, token_weights):
        _, grad_logits = head.score(head.logits(hidden_chunk), target_chunk, with_grad=True)
        assert grad_logits is not None
        head.accumulate(grad_logits.mul_(weight_chunk[:, None]).to(hidden.dtype), hidden_chunk)
    return head.grads


def chunked_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform, equal_weights: bool
) -> TokenScores:
    """Scores `targets`, [tokens], from `hidden`, [tokens, width], and the head's `weight`, [vocabulary, width].

    `equal_weights` promises that the loss will have one derivative for all log-probabilities, as a plain sum has.
    """
    with_grad = torch.is_grad_enabled()
    return TokenScores(*_chunked_cross_entropy(hidden, weight, bias, targets, transform, equal_weights, with_grad))


@contextmanager
def patch_head(
    model: PreTrainedModel, targets: Tensor, transform: LogitTransform, equal_weights: bool
) -> Iterator[list[TokenScores]]:
    """Replaces the head with chunked cross-entropy for one forward pass. The list receives the scores.

    They pass through the head's output, since that is where ZeRO-3 hooks the head's backward pass. The model itself
    sees empty logits.
    """
    linear = _head_linear(model)
    original_forward = linear.forward
    scores: list[TokenScores] = []

    def forward(hidden: Tensor) -> tuple[Tensor, ...]:
        hidden = hidden[0].to(working_dtype(hidden))
        return tuple(chunked_cross_entropy(hidden, linear.weight, linear.bias, targets, transform, equal_weights))

    def capture(_head: object, _inputs: object, output: tuple[Tensor, Tensor]) -> Tensor:
        scores.append(TokenScores(*output))
        return output[0].new_zeros(1, 0, linear.out_features)

    patch_forward(linear, forward)
    try:
        with model.get_output_embeddings().register_forward_hook(capture):
            yield scores
    finally:
        patch_forward(linear, original_forward)
