"""ONNX operators as differentiable PyTorch functions: positional inputs, attributes by keyword."""

import functools
import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor
from torch.nn import functional

from olivepress.graph.experts import is_mixture
from olivepress.quantize.recurrent import RECURRENT_OPERATORS

Optional = Tensor | None
Routed = Tensor | Callable[[Tensor, list[int]], Tensor]
"""The experts' weights, or what multiplies by them."""


def widened(x: Tensor) -> Tensor:
    """A float16 graph is run in float32."""
    return x.float() if x.dtype == torch.float16 else x


def unsupported_operators(graph: ir.Graph) -> list[str]:
    return sorted({node.op_type for node in graph.all_nodes() if not is_mixture(node)} - {*OPERATORS, "Constant", "If"})


def _rms_norm(x: Tensor, gain: Tensor, *, epsilon: float = 1e-5, **_: Any) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * gain


def _layer_norm(x: Tensor, gain: Tensor, shift: Optional = None, *, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return functional.layer_norm(x.float(), gain.shape, gain, shift, epsilon)


def _skip_norm(norm: Callable[..., Tensor], parameters: int) -> Callable[..., tuple[Optional, ...]]:
    def run(x: Tensor, skip: Tensor, *rest: Optional, epsilon: float = 1e-12, **_: Any) -> tuple[Optional, ...]:
        total = sum((bias for bias in rest[parameters:] if bias is not None), start=x.float() + skip)
        return norm(total, *rest[:parameters], epsilon=epsilon), None, None, total

    return run


def _heads(x: Tensor, count: int) -> Tensor:
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    turned, kept = x.split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
    a, b = turned.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else turned.chunk(2, -1)
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), kept], -1) if kept.numel() else pairs.flatten(-2)


def _rotary_embedding(x: Tensor, *tables: Tensor, interleaved: int = 0, num_heads: int = 0, **_: Any) -> Tensor:
    """The standard operator takes positions last and Microsoft's takes them first."""
    cos, sin = (table for table in tables if table.is_floating_point())
    positions = next((table for table in tables if not table.is_floating_point()), None)
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    if x.ndim == 4:
        return _rotate(x, cos[:, None], sin[:, None], interleaved)
    heads = _heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    return _rotate(heads, cos[:, None], sin[:, None], interleaved).transpose(1, 2).flatten(2)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Optional, causal: bool, attrs: dict[str, Any], sinks: Optional = None
) -> Tensor:
    """`sinks` has a score for each head, which takes a share of the attention and gives nothing."""
    window = attrs.get("local_window_size", -1)
    softcap = attrs.get("softcap", 0)
    q, k, v = q.float(), k.float(), v.float()
    length = q.shape[2]
    scale = attrs.get("scale") or q.shape[-1] ** -0.5
    if mask is None and sinks is None and not softcap and not 0 < window < length:
        # PyTorch's lean kernel needs values as wide as the keys.
        wide = functional.pad(v, (0, k.shape[-1] - v.shape[-1])) if k.shape[-1] > v.shape[-1] else v
        mixed = functional.scaled_dot_product_attention(q, k, wide, is_causal=causal, scale=scale, enable_gqa=True)
        return mixed[..., : v.shape[-1]]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
    if causal:
        visible = torch.ones(length, length, dtype=torch.bool, device=q.device).tril()
        scores = scores.masked_fill(~(visible.triu(1 - window) if window > 0 else visible), -math.inf)
    if sinks is not None:
        return (scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks[:, None, None])).exp() @ v
    return scores.softmax(-1) @ v


def _group_query_attention(
    q: Tensor, k: Optional, v: Optional, *rest: Optional, num_heads: int, kv_num_heads: int, **attrs: Any
) -> Tensor:
    """Whole sequences only: calibration has no use for the cache."""
    if k is None or v is None:
        q, k, v = _heads(q, num_heads + 2 * kv_num_heads).split([num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    cos, sin, _, bias, sinks = (*rest, *[None] * 5)[4:9]
    if attrs.get("do_rotary") and cos is not None and sin is not None:
        length = q.shape[2]
        q, k = (_rotate(x, cos[:length], sin[:length], attrs.get("rotary_interleaved", 0)) for x in (q, k))
    return _attend(q, k, v, bias, True, attrs, sinks).transpose(1, 2).flatten(2)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Optional = None, *_: Optional, **attrs: Any) -> Tensor:
    flat = q.ndim == 3
    if flat:
        q, k, v = _heads(q, attrs["q_num_heads"]), _heads(k, attrs["kv_num_heads"]), _heads(v, attrs["kv_num_heads"])
    mixed = _attend(q, k, v, mask, bool(attrs.get("is_causal")), attrs)
    return mixed.transpose(1, 2).flatten(2) if flat else mixed


def _multi_head_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Optional, num_heads: int, **attrs: Any) -> Tensor:
    """Whole sequences only, with the projections' bias already added."""
    bias, _, scores = (*rest, *[None] * 3)[:3]
    assert bias is None
    attrs |= {"q_num_heads": num_heads, "kv_num_heads": num_heads, "is_causal": attrs.get("unidirectional")}
    return _attention(q, k, v, scores, **attrs)


def mix_experts(
    x: Tensor, scores: Tensor, up: Routed, up_bias: Optional, down: Routed, down_bias: Optional = None, **attrs: Any
) -> Tensor:
    shares, chosen = scores.float().softmax(-1).topk(attrs["k"])
    if attrs.get("normalize_routing_weights"):
        shares = shares / shares.sum(-1, keepdim=True)
    expert, order = chosen.flatten().sort(stable=True)
    counts = expert.bincount(minlength=scores.shape[-1]).tolist()

    def project(tokens: Tensor, weights: Routed, bias: Optional) -> Tensor:
        if isinstance(weights, Tensor):
            product = torch.cat([part @ weight.T for part, weight in zip(tokens.split(counts), weights, strict=True)])
        else:
            product = weights(tokens, counts).float()
        return product if bias is None else product + bias.index_select(0, expert)

    wide = project(x.flatten(0, -2).index_select(0, order // attrs["k"]), up, up_bias)
    limit = attrs.get("swiglu_limit", math.inf)
    gate = wide[:, ::2].clamp(max=limit)
    value = wide[:, 1::2].clamp(-limit, limit) + attrs.get("activation_beta", 0)
    answers = project(gate * torch.sigmoid(attrs.get("activation_alpha", 1) * gate) * value, down, down_bias)
    by_token = answers.index_select(0, order.argsort()).unflatten(0, shares.shape)
    return (by_token * shares[..., None]).sum(1).view(x.shape)


def _convolve(x: Tensor, weight: Tensor, bias: Optional = None, **attrs: Any) -> Tensor:
    padded = _pad(x, torch.tensor(attrs.get("pads", [0] * 4)))
    strides, dilations, groups = (attrs.get(name, 1) for name in ("strides", "dilations", "group"))
    return functional.conv2d(padded, weight, bias, strides, 0, dilations, groups)


def _pad(x: Tensor, pads: Tensor) -> Tensor:
    return functional.pad(x, pads.view(2, -1).T.flip(0).flatten().tolist())


def _gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return data[(slice(None),) * (axis % data.ndim) + (indices,)]


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Optional = None, steps: Optional = None) -> Tensor:
    index = [slice(None)] * x.ndim
    for entry, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = entry if axes is None else int(axes[entry])
        index[axis] = slice(start, end, 1 if steps is None else int(steps[entry]))
    return x[tuple(index)]


def _split(x: Tensor, sizes: Optional = None, *, axis: int = 0, num_outputs: int = 1) -> tuple[Tensor, ...]:
    return x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis)


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + axes.numel()
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in axes.flatten().tolist()), x)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axes: Optional = None, *, keepdims: int = 1, **_: Any) -> Tensor:
        return reduce(x, list(range(x.ndim)) if axes is None else axes.flatten().tolist(), keepdim=bool(keepdims))

    return run


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


OPERATORS: dict[str, Callable[..., Any]] = {
    **RECURRENT_OPERATORS,
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Attention": _attention,
    "Cast": lambda x, *, to, **_: x.float() if to == ir.DataType.FLOAT16 else x.to(to_torch_dtype(ir.DataType(to))),
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Clip": torch.clamp,
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Conv": _convolve,
    "Cos": torch.cos,
    "CumSum": lambda x, axis: x.cumsum(int(axis)),
    "Div": _divide,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "FastGelu": lambda x, bias=None: functional.gelu(x if bias is None else x + bias, approximate="tanh"),
    "GatedAdd": lambda x, y, gate, weight=None: x + y * (gate if weight is None else (gate.float() @ weight).sigmoid()),
    "Gather": _gather,
    "Gelu": functional.gelu,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "GroupQueryAttention": _group_query_attention,
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    # In text, all three positions of a token are equal.
    "MRotaryEmbedding": lambda x, positions, *tables, **attrs: _rotary_embedding(x, positions[0], *tables, **attrs),
    "MatMul": lambda a, b: a.float() @ b.float(),
    "Min": torch.minimum,
    "Mul": torch.mul,
    "MultiHeadAttention": _multi_head_attention,
    "Neg": torch.neg,
    "NonZero": lambda x: x.nonzero().T,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pad": _pad,
    "Pow": torch.pow,
    "QuickGelu": lambda x, *, alpha=1.702: x * torch.sigmoid(alpha * x),
    "RMSNormalization": _rms_norm,
    "Range": lambda start, stop, step: torch.arange(start.item(), stop.item(), step.item(), device=start.device),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "RotaryEmbedding": _rotary_embedding,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], device=x.device),
    "Sigmoid": torch.sigmoid,
    "SimplifiedLayerNormalization": _rms_norm,
    "Sin": torch.sin,
    "SkipLayerNormalization": _skip_norm(_layer_norm, 2),
    "SkipSimplifiedLayerNormalization": _skip_norm(_rms_norm, 1),
    "Slice": _slice,
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Sub": torch.sub,
    "Swish": lambda x, *, alpha=1.0: x * torch.sigmoid(alpha * x),
    "Tanh": torch.tanh,
    "Transpose": lambda x, *, perm: x.permute(*perm),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}
