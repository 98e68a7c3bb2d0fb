"""The kernels that only CUDA has, or that behave differently there, on host tensors.

Each refuses what the real one refuses. They compute in float32 and round where the real one does.
"""

from itertools import pairwise

import torch

from simulated_cuda import device, host

aten = torch.ops.aten


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_flash(query, key, value, cu_q, cu_k, max_q, max_k):
    _require(device.capability() >= (8, 0), "FlashAttention only supports Ampere GPUs or newer")
    dtypes = {query.dtype, key.dtype, value.dtype}
    _require(dtypes in ({torch.bfloat16}, {torch.float16}), "FlashAttention only supports fp16 and bf16")
    _require(query.shape[-1] == key.shape[-1] == value.shape[-1], "FlashAttention needs one head dimension")
    _require(query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "FlashAttention does not have this head dimension")
    _require(all(t.stride(-1) == 1 for t in (query, key, value)), "The last dimension must be contiguous")
    _require(cu_q.dtype == cu_k.dtype == torch.int32, "cu_seqlens must have dtype int32")
    # The real kernel would read or write out of bounds instead.
    _require((cu_q[-1], cu_k[-1]) == (len(query), len(key)), "cu_seqlens does not end at the last token")
    _require(cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k, "max_seqlen is too small")


def _sequences(cu_q, cu_k):
    for own, attended in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        yield slice(*own), slice(*attended)


def _by_head(tensor, heads):
    """From (tokens, key heads, head dim) to float32 (heads, tokens, head dim)."""
    return tensor.float().transpose(0, 1).repeat_interleave(heads // tensor.shape[1], 0)


def _scores(query, key, causal, scale, left, right):
    """Returns (heads, queries, keys). FlashAttention aligns the last query with the last key."""
    queries, keys = query.shape[1], key.shape[1]
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    right = 0 if causal else right
    hidden = torch.zeros(queries, keys, dtype=torch.bool)
    if left is not None and left >= 0:
        hidden |= behind > left
    if right is not None and right >= 0:
        hidden |= -behind > right
    return (query @ key.mT * scale).masked_fill(hidden, -torch.inf)


def _flash_options(query, causal, scale=None, window_size_left=None, window_size_right=None):
    return causal, scale or query.shape[-1] ** -0.5, window_size_left, window_size_right


def _flash_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, _debug, **options):
    _check_flash(query, key, value, cu_q, cu_k, max_q, max_k)
    _require(not dropout, "Dropout in FlashAttention is not simulated")
    heads = query.shape[1]
    output = torch.empty(query.shape, dtype=query.dtype)
    logsumexp = torch.empty(heads, len(query))
    for own, attended in _sequences(cu_q, cu_k):
        q, k, v = (_by_head(t, heads) for t in (query[own], key[attended], value[attended]))
        scores = _scores(q, k, *_flash_options(query, causal, **options))
        output[own] = (scores.softmax(-1).to(query.dtype).float() @ v).transpose(0, 1)
        logsumexp[:, own] = scores.logsumexp(-1)
    return output, logsumexp, torch.zeros(2, dtype=torch.uint64), torch.zeros(()), torch.zeros(0)


def _flash_backward(grad, query, key, value, output, _lse, cu_q, cu_k, _max_q, _max_k, _dropout, causal, *_, **options):
    heads = query.shape[1]
    causal, scale, *window = _flash_options(query, causal, **options)
    grad_query, grad_key, grad_value = (torch.empty_like(tensor) for tensor in (query, key, value))

    def summed_over_group(tensor):
        return tensor.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    for own, attended in _sequences(cu_q, cu_k):
        parts = query[own], key[attended], value[attended], output[own], grad[own]
        q, k, v, o, grad_o = (_by_head(part, heads) for part in parts)
        probabilities = _scores(q, k, causal, scale, *window).softmax(-1)
        grad_scores = probabilities * (grad_o @ v.mT - (grad_o * o).sum(-1, keepdim=True))
        grad_scores = grad_scores.to(query.dtype).float() * scale
        grad_query[own] = (grad_scores @ k).transpose(0, 1)
        grad_key[attended] = summed_over_group(grad_scores.mT @ q)
        grad_value[attended] = summed_over_group(probabilities.to(query.dtype).float().mT @ grad_o)
    return grad_query, grad_key, grad_value


def _rms_norm(hidden, shape, weight, eps):
    _require(len(shape) == 1, "An RMS norm over several dimensions is not simulated")
    _require(weight is None or weight.dtype == hidden.dtype, "The weight must have the input's dtype")
    rstd = torch.rsqrt(hidden.float().pow(2).mean(-1, keepdim=True) + eps)
    normed = hidden * rstd
    return (normed if weight is None else normed * weight).to(hidden.dtype), rstd


def _rms_norm_backward(grad, hidden, _shape, rstd, weight, output_mask):
    normed = hidden * rstd
    grad_normed = grad.float() if weight is None else grad.float() * weight
    grad_hidden = rstd * (grad_normed - normed * (grad_normed * normed).mean(-1, keepdim=True))
    grad_weight = (grad * normed).sum_to_size(weight.shape).to(weight.dtype) if output_mask[1] else None
    return grad_hidden.to(hidden.dtype), grad_weight


def _grouped_mm(left, right, offs=None, *others):
    """It is one kernel only for bfloat16 on sm90 and sm100. Elsewhere the host reads the offsets, and loops."""
    _require(left.data_ptr() % 16 == 0 and right.data_ptr() % 16 == 0, "expected data_ptr to be aligned to 16 bytes")
    major = device.capability()[0]
    is_fused = major in (9, 10) and left.dtype == torch.bfloat16
    if not is_fused:
        host.synchronize("_grouped_mm")
        host.launches["mm"] += len(offs)
    result = aten._grouped_mm(left, right, offs, *others)
    if right.ndim == 3:
        result[int(offs[-1]) :] = torch.nan  # Rows beyond the last group are never written.
    elif is_fused and major == 10:
        # Nor, on Blackwell, is the weight gradient of a group without rows: pytorch/pytorch#172439.
        result[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
    return result


def _mm(left, right, out_dtype=None, **out):
    """CUDA's can read 16 bits and write float32."""
    if out_dtype is None:
        return aten.mm(left, right, **out)
    _require(left.dtype == right.dtype, "input dtypes must be the same")
    _require(out_dtype in (left.dtype, torch.float32), "out_dtype must be the same as input dtype or fp32")
    return aten.mm(left.to(out_dtype), right.to(out_dtype), **out)


def _depthwise(inputs, weight, _kernel_size, bias, stride, padding, dilation):
    return torch.conv2d(inputs, weight, bias, stride, padding, dilation, groups=inputs.shape[1])


def _histc(values, *bins):
    """CUDA's also counts integers."""
    return torch.histc(values.double(), *bins).to(values.dtype)


def _widening(softmax):
    """CUDA's softmax kernels can read float16 and write float32, and the CPU's cannot."""
    return lambda logits, dim, half_to_float: softmax(logits.float() if half_to_float else logits, dim, False)


def _narrowing(backward):
    return lambda grad, output, dim, input_dtype: backward(grad, output, dim, grad.dtype).to(input_dtype)


OWN = {
    "histc": _histc,
    "mm": _mm,
    "_conv_depthwise2d": _depthwise,
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_grouped_mm": _grouped_mm,
    "_softmax": _widening(aten._softmax),
    "_log_softmax": _widening(aten._log_softmax),
    "_softmax_backward_data": _narrowing(aten._softmax_backward_data),
    "_log_softmax_backward_data": _narrowing(aten._log_softmax_backward_data),
}
"""By operator. A test may replace one with a wrong one."""
