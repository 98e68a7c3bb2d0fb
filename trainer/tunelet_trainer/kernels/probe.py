"""Patches a model with the kernels that suit it. That is tested on the model itself: there is no table of families."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from tunelet_data.example import Example
from tunelet_model import onednn
from tunelet_model.attention import set_text_attention, unsupported_attention
from tunelet_model.base import embedding_width
from tunelet_model.compat.transformers import attention_implementation
from tunelet_model.grouped_matmul import leaves_idle_gradients_unwritten, matmul_by_expert
from tunelet_model.moe import fused_experts, plain_experts
from tunelet_model.train_model import TrainModel
from tunelet_trainer.batch import MicroBatch, collate
from tunelet_trainer.kernels import (
    blockwise_attention,
    experts,
    fused_rope,
    liger,
    linear,
    lora,
    norm,
    rope,
    self_check,
)
from tunelet_trainer.kernels.attention import VARLEN, PackedBatch
from tunelet_trainer.kernels.cross_entropy import LogitTransform, detect_logit_transform
from tunelet_trainer.kernels.installed import has_liger, has_triton
from tunelet_trainer.kernels.plan import (
    KernelPlan,
    check_context_parallel,
    expected_plan,
    why_no_shared_prefixes,
    why_no_varlen,
    why_position_matters,
)

# Only the second example is supervised, so its gradient must be exactly 0 at the tokens that only the first has.
_TRIAL_EXAMPLES = [
    Example(np.array([3, 4, 5, 6, 7], np.int32), np.zeros(5, np.bool_)),
    Example(np.array([3, 9, 10, 11, 12], np.int32), np.arange(5) > 0),
]
_ONLY_IN_FIRST = slice(1, 4)


@dataclass(frozen=True)
class _Trial:
    """What a forward and backward pass over two examples has shown."""

    leaks: bool
    """One packed example reaches the next, as through a convolution or a state-space layer."""
    packed_batch: PackedBatch
    logit_transform: LogitTransform | None
    shared_inputs: dict[nn.Module, list[list[nn.Module]]]
    rotary_dims: dict[nn.Module, int]


class _Probe:
    def __init__(
        self,
        train_model: TrainModel,
        forward_backward: Callable[[MicroBatch], object],
        any_rank: Callable[[bool], bool],
    ) -> None:
        self._train_model = train_model
        self._model = train_model.model
        self._spec = train_model.spec
        self._packing = expected_plan(train_model).packing
        self._forward_backward = forward_backward
        self._any_rank = any_rank
        config = self._model.config.get_text_config()
        # Where layers differ, as in Gemma 4's head size, the model's own config refuses to give one value.
        self._layer_configs = list(config.per_layer_config) if config.is_heterogeneous else [config]
        self._widths = self_check.Widths.of(self._layer_configs[0], embedding_width(self._model), self._spec.lora.rank)
        self.has_liger = train_model.device.type == "cuda" and self._spec.training.kernels != "none" and has_liger()
        self.notices: list[str] = []

    def passes(self, kernel: str) -> bool:
        """Runs the kernel's self-check, and returns whether it is right on every rank's device."""
        device = self._train_model.device
        fault = self_check.fault(kernel, self._widths, device, self._train_model.dtype)
        fails_anywhere = self._any_rank(fault is not None)
        if not fails_anywhere:
            return True
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else "this CPU"
        cause = f"on {where} it {fault}" if fault else "it fails the self-check on another rank"
        self.notices.append(f"Turned off {kernel}: {cause}")
        return False

    def passes_on_cpus(self, kernel: str, is_faster: bool) -> bool:
        """Returns whether a CPU's kernel is faster and right on every rank. The nodes' CPUs may differ."""
        return self._train_model.device.type == "cpu" and not self._any_rank(not is_faster) and self.passes(kernel)

    def _trial(self, share: bool = False) -> _Trial:
        gradients: list[Tensor] = []

        def record_gradient(_module: object, _inputs: object, embeddings: Tensor) -> Tensor:
            watched = embeddings.clone().requires_grad_()
            watched.register_hook(gradients.append)
            return watched.clone()

        train_model = self._train_model
        batch = collate(_TRIAL_EXAMPLES, self._packing, train_model.prefix_width, train_model.device, share)
        detecting_rope: AbstractContextManager[dict[nn.Module, int]] = nullcontext({})
        if self.has_liger:
            detecting_rope = fused_rope.detect_rotary_dims(self._model)
        with (
            self._model.get_input_embeddings().register_forward_hook(record_gradient),
            detect_logit_transform(self._model) as transforms,
            lora.detect_shared_inputs(self._model) as shared_inputs,
            detecting_rope as rotary_dims,
        ):
            self._forward_backward(batch)
        leaks = self._any_rank(bool(gradients[-1][0, _ONLY_IN_FIRST].any()))
        has_other_head = self._any_rank(not transforms)
        return _Trial(leaks, batch.packed_batch, None if has_other_head else transforms[0], shared_inputs, rotary_dims)

    def varlen_fault(self, trial: _Trial) -> str | None:
        config = self._model.config.get_text_config()
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
        windows = [getattr(layer, "sliding_window", None) for layer in self._layer_configs]
        has_window = "sliding_attention" in layer_types and any(windows)
        if has_window and not any(trial.packed_batch.windows):
            return "the model's sliding window is only in its attention mask"
        if trial.packed_batch.unsupported:
            return f"the model's attention has {min(trial.packed_batch.unsupported)}"
        return "the model mixes tokens outside attention" if trial.leaks else None

    def patch_attention(self, share: bool) -> tuple[_Trial, bool, str | None]:
        """Switches to variable-length attention if it works.

        Returns the trial of what was chosen, whether prefixes are shared, and why it is not variable-length attention.
        """
        cause = why_no_varlen(self._train_model)
        if cause:
            return self._trial(), False, cause
        if not self.passes(self_check.ATTENTION):
            return self._trial(), False, "ours fails the self-check"
        original = attention_implementation(self._model)
        set_text_attention(self._model, VARLEN)
        trial = self._trial(share)
        cause = self.varlen_fault(trial)
        if not cause:
            return trial, share, None
        if self._spec.model.attention != "flash":
            set_text_attention(self._model, original)
            return self._trial(), False, cause
        if trial.packed_batch.unsupported:
            raise unsupported_attention("flash", f"{cause}; use auto")
        return self._trial(), False, None

    def patch_layers(self, trial: _Trial) -> Iterator[str]:
        """Patches in the fused kernels, and yields the name of each."""
        model = self._model
        device = self._train_model.device
        dtype = self._train_model.dtype
        uses_liger = self._spec.training.kernels == "liger"
        # ZeRO-3 gathers a weight only for the module that is called.
        is_zero_3 = self._spec.parallel.zero_stage == 3
        if uses_liger:
            liger.require()
        if norm.rms_norms(model):
            if uses_liger and self.passes(self_check.LIGER_NORMS):
                liger.patch_norms(model)
                yield self_check.LIGER_NORMS
            elif not is_zero_3 and self.passes(self_check.NORMS):
                norm.patch_norms(model, device)
                yield self_check.NORMS
        if self.has_liger:
            yield from self._patch_liger(trial)
        if is_zero_3:
            return
        if lora.fusable(model) and self.passes(self_check.LORA):
            lora.patch_lora(model, trial.shared_inputs)
            yield self_check.LORA
        if self.passes_on_cpus(self_check.ONEDNN, onednn.replaces_mkl(device, dtype)):
            linear.patch_onednn(model)
            experts.patch_onednn(model)
            yield self_check.ONEDNN

    def _patch_liger(self, trial: _Trial) -> Iterator[str]:
        """Patches in Liger's kernels where torch has no fused one, and yields the name of each."""
        model = self._model
        # Under ZeRO-3, a weight has no shape outside its module's call.
        norms = [] if self._spec.parallel.zero_stage == 3 else norm.float32_norms(model)
        if norms and self.passes(self_check.LIGER_FLOAT32_NORMS):
            liger.patch_float32_norms(norms)
            yield self_check.LIGER_FLOAT32_NORMS
        if liger.gated_mlps(model) and self.passes(self_check.LIGER_SWIGLU):
            liger.patch_mlps(model)
            yield self_check.LIGER_SWIGLU
        # Ranks may have seen different positions.
        lacks_rope = self._any_rank(not trial.rotary_dims)
        if not lacks_rope and self.passes(self_check.LIGER_ROPE):
            fused_rope.patch_attention_modules(trial.rotary_dims)
            yield self_check.LIGER_ROPE

    def patch_experts(self) -> Iterator[str]:
        """Patches in the routed experts' GPU kernels, and yields the name of each."""
        model = self._model
        device = self._train_model.device
        if not (device.type == "cuda" and has_triton() and plain_experts(model)):
            return
        if self.passes(self_check.ROUTING):
            experts.patch_routing(model)
            yield self_check.ROUTING
        if self._spec.parallel.experts_on_cpu:
            return
        if has_liger() and experts.swiglu_experts(model) and self.passes(self_check.EXPERT_SWIGLU):
            experts.patch_swiglu(model)
            yield self_check.EXPERT_SWIGLU
        # The self-check is a collective, and the ranks' GPUs may differ.
        needs_matmul = self._any_rank(experts.needs_triton_matmul(device, self._train_model.dtype))
        if needs_matmul and self.passes(self_check.TRITON_MATMUL):
            experts.patch_triton_matmul(model)
            yield self_check.TRITON_MATMUL

    def check_experts(self) -> None:
        """Falls back from grouped matmul if it is wrong here. Every MoE job uses it, also with `kernels: none`."""
        routed = fused_experts(self._model)
        if not routed or self._spec.parallel.experts_on_cpu:
            return
        passes = self.passes(self_check.GROUPED_MATMUL)
        if not passes:
            for module in routed.values():
                module.matmul = matmul_by_expert  # type: ignore[assignment]
        # Experts that `patch_experts` does not fit stay with transformers, which calls the kernel without our guard.
        needs_guard = self._spec.method == "full" and leaves_idle_gradients_unwritten(self._train_model.device)
        if not passes or needs_guard:
            self._model.set_experts_implementation("eager")


def probe_kernels(
    train_model: TrainModel, forward_backward: Callable[[MicroBatch], object], any_rank: Callable[[bool], bool]
) -> KernelPlan:
    """Tests the optimizations, patches the model with those that work, and returns the plan. All ranks call it.

    `forward_backward` runs a micro-batch through the model's own head, and changes no weight.
    """
    spec = train_model.spec
    liger.require_gpu(spec.training, train_model.device.type)
    # cuDNN's attention builds a plan for each new shape, and hardly two micro-batches have the same.
    torch.backends.cuda.enable_cudnn_sdp(False)
    probe = _Probe(train_model, forward_backward, any_rank)
    rope.patch_rope(train_model)
    probe.check_experts()
    expected = expected_plan(train_model)
    trial, shares, no_varlen = probe.patch_attention(expected.shared_prefixes)
    plan = KernelPlan(expected.packing and not trial.leaks, varlen_attention=not no_varlen, shared_prefixes=shares)
    check_context_parallel(train_model, no_varlen or probe.varlen_fault(trial))

    lines = []
    if spec.data.packing and trial.leaks:
        lines.append("This model would mix packed examples, so they are padded instead")
    elif spec.data.packing and not expected.packing:
        lines.append(f"Examples are padded, not packed: {why_position_matters(train_model.model)}")
    if spec.training.kernels == "none":
        summary = "No optimizations: training.kernels is none"
        return replace(plan, log_lines=(summary, *lines), notices=(*probe.notices,))

    used = [] if no_varlen else [self_check.ATTENTION]
    if no_varlen:
        lines.append(f"Attention is transformers' own, and no prefix is shared: {no_varlen}")
    elif shares:
        used.append("shared prefixes")
    else:
        cause = why_no_shared_prefixes(train_model, plan.packing) or "the model fails the trial with one"
        lines.append(f"No prefix is shared: {cause}")
    if not trial.logit_transform:
        lines.append("The head is the model's own: it does more to its logits than scaling and soft-capping")
    elif probe.passes(self_check.HEAD):
        uses_liger = probe.has_liger and probe.passes(self_check.LIGER_HEAD)
        plan = replace(plan, logit_transform=replace(trial.logit_transform, uses_liger=uses_liger))
        used += [self_check.HEAD, self_check.LIGER_HEAD] if uses_liger else [self_check.HEAD]
    used += probe.patch_layers(trial)
    used += probe.patch_experts()
    if not no_varlen and probe.passes_on_cpus(self_check.BLOCKWISE, blockwise_attention.is_faster(train_model.device)):
        plan = replace(plan, blockwise_attention=True)
        used.append(self_check.BLOCKWISE)
    if train_model.device.type == "cuda" and not probe.has_liger:
        lines.append("SwiGLU, RoPE and the head's softmax are not fused: install tunelet[liger]")
    summary = f"Optimizations: {', '.join(used) or 'none'}"
    return replace(plan, log_lines=(summary, *lines), notices=(*probe.notices,))
