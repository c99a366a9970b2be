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
    """A chunk of tokens at a time: their updates of the state depend on one another through a triangular system."""
    heads = attrs["kv_num_heads"]
    size = q.shape[-1] // attrs["q_num_heads"]
    q, k = (x.unflatten(-1, (-1, size)).repeat_interleave(heads * size // x.shape[-1], 2) for x in (q, k))
    sequences = (
        q * (attrs.get("scale") or size**-0.5),
        k,
        v.unflatten(-1, (heads, -1)),
        decay[..., None],
        beta[..., None],
    )
    chunks = (x.float().transpose(1, 2).split(_CHUNK, 2) for x in sequences)
    state = torch.zeros(len(v), heads, size, v.shape[-1] // heads, device=v.device)
    outputs = []
    for queries, keys, values, decays, rates in zip(*chunks, strict=True):
        faded = decays.cumsum(2)
        between = (faded - faded.mT).tril().exp().tril()
        wanted = rates * (values - faded.exp() * keys @ state)
        coupling = rates * keys @ keys.mT * between
        updates = torch.linalg.solve_triangular(coupling, wanted, upper=False, unitriangular=True)
        outputs.append(faded.exp() * queries @ state + (queries @ keys.mT * between) @ updates)
        last = faded[:, :, -1:]
        state = last.exp() * state + (keys * (last - faded).exp()).mT @ updates
    return torch.cat(outputs, 2).transpose(1, 2).flatten(2)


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
