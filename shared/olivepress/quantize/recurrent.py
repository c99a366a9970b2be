"""The operators of hybrid models, over whole sequences from an empty state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 64


def _causal_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **attrs: Any) -> Tensor:
    dilation = attrs.get("dilation", 1)
    padded = functional.pad(x.float(), ((weight.shape[-1] - 1) * dilation, 0))
    mixed = functional.conv1d(padded, weight, bias, dilation=dilation, groups=len(weight))
    return mixed if attrs.get("activation", "none") == "none" else functional.silu(mixed)


def _gates(a: Tensor, shift: Tensor, scale: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return scale * functional.softplus(a + shift), b.float().sigmoid()


def _gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, _: Any, decay: Tensor, beta: Tensor, **attrs: Any) -> Tensor:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    heads = attrs["kv_num_heads"]
    size = q.shape[-1] // attrs["q_num_heads"]
    q, k = (x.unflatten(-1, (-1, size)).repeat_interleave(heads * size // x.shape[-1], 2) for x in (q, k))
    # transformers always divides the queries by the root of their size.
    q = q * (attrs["scale"] * size**0.5 if attrs.get("scale") else 1)
    return torch_chunk_gated_delta_rule(q, k, v.unflatten(-1, (heads, -1)), decay, beta, _CHUNK)[0].flatten(2)


def _gated_norm(x: Tensor, gain: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5) -> Tensor:
    normed = functional.rms_norm(x.float().unflatten(-1, (-1, len(gain))), gain.shape, gain, epsilon).view(x.shape)
    return normed * (torch.sigmoid if activation == "sigmoid" else functional.silu)(gate.float())


RECURRENT_OPERATORS: dict[str, Callable[..., Any]] = {
    "CausalConvWithState": _causal_convolution,
    "GatedRMSNorm": _gated_norm,
    "LinearAttention": _gated_delta_rule,
    "LinearAttentionGate": _gates,
    "LpNormalization": lambda x, *, axis=-1, p=2: functional.normalize(x.float(), p, axis),
}
