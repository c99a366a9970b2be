"""Covariances at about half the work and a quarter of the bytes: one triangle, in strips, stored in float16."""

import torch
from torch import Tensor

_STRIP = 256
_EXACT_SHARE = 32
_NEVER_ZERO = 1e-30


def _strips(matrix: Tensor) -> list[Tensor]:
    """Views that together cover the lower triangle."""
    return [matrix[start : start + _STRIP, : start + _STRIP] for start in range(0, len(matrix), _STRIP)]


def add_tokens(total: Tensor, x: Tensor, weights: Tensor, stakes: Tensor) -> None:
    """Add the weighted tokens' products to the lower triangle of `total`, or their squares if it is a vector."""
    if total.ndim == 1:
        total += weights.square() @ x.square().float()
        return
    if x.dtype != total.dtype:
        # In bfloat16, the rounding error of the tokens with the highest stakes would bury all the others.
        heavy = stakes.topk(min(len(x), max(1, len(x) // _EXACT_SHARE))).indices
        add_tokens(total, x[heavy].float(), weights[heavy], stakes)
        weights = weights.index_fill(0, heavy, 0)
    weighted = x * weights[:, None].to(x.dtype)
    for strip, columns in zip(_strips(total), weighted.split(_STRIP, 1), strict=True):
        strip += columns.T @ weighted[:, : strip.shape[1]]


def diagonal_of(covariance: Tensor) -> Tensor:
    """A view. A vector stands for a diagonal matrix."""
    return covariance.diagonal() if covariance.ndim == 2 else covariance


def divided(covariance: Tensor, factors: Tensor | None) -> Tensor:
    """In place: that of the values divided by `factors`."""
    if factors is None:
        return covariance
    return covariance.div_(factors).div_(factors[:, None] if covariance.ndim == 2 else factors)


def packed(total: Tensor) -> Tensor:
    """Correlations, which always fit float16. The diagonal is not in it."""
    spread = total.diagonal().sqrt().clamp(min=_NEVER_ZERO**0.5)
    return torch.cat([strip.half().flatten() for strip in _strips((total / spread).div_(spread[:, None]))])


def unpacked(correlations: Tensor, diagonal: Tensor) -> Tensor:
    whole = diagonal.new_empty(len(diagonal), len(diagonal))
    strips = _strips(whole)
    pieces = correlations.split([strip.numel() for strip in strips])
    for strip, mirrored, piece in zip(strips, _strips(whole.T), pieces, strict=True):
        mirrored.copy_(strip.copy_(piece.view(strip.shape)).clone())
    spread = diagonal.sqrt()
    whole.mul_(spread).mul_(spread[:, None]).diagonal().copy_(diagonal)
    return whole
