"""Round a matrix so that the errors cancel where the model looks, along its columns and its rows.

With H = U D U' and G = V E V' (U and V unit upper triangular), the loss trace(X' G X H) of an error X is a
weighted sum of the squares of V' X U. Rounding each weight after adding the errors that U and V carry to it
makes each of those terms one plain rounding error. With V = I this is GPTQ.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from olivepress.graph.nbits import Blocks, Format
from olivepress.quantize.grid import choose_scales, grid_of, snap, to_blocks
from olivepress.quantize.statistics import Sensitivity

_COLUMN_DAMPING = 0.1
_ROW_DAMPING = 0.6
_ROW_BANDS = 12
_TILE = 32
_PROBES = 8
_UNCOUPLED_ROWS_AT_ONCE = 4096


@dataclass
class Feedback:
    """One side's factorization. Errors pass between runs of `size`, and each run is rounded at once."""

    size: int
    order: Tensor
    carry: Tensor
    cost: Tensor
    """Of a rounding error at each place, in the original order."""
    measured_share: float
    """How much of that cost comes from the samples and not from damping."""


def column_feedback(covariance: Tensor, group: int = 1) -> Feedback:
    """The busiest columns go first, while most others can still absorb their errors."""
    groups = covariance.diagonal().view(-1, group).sum(1).argsort(descending=True, stable=True)
    order = (groups[:, None] * group + torch.arange(group, device=groups.device)).flatten()
    return _factorize(covariance, order, group, _COLUMN_DAMPING)


def row_feedback(covariance: Tensor) -> Feedback:
    order = covariance.diagonal().argsort(descending=True, stable=True)
    return _factorize(covariance, order, -(-len(order) // _ROW_BANDS), _ROW_DAMPING)


def _factorize(covariance: Tensor, order: Tensor, size: int, damping: float) -> Feedback:
    """Damping stands for the directions that the samples missed."""
    scale = covariance.diagonal().mean()
    backwards = order.flip(0)
    flipped = covariance[backwards][:, backwards].div_(scale)
    ridge = damping * (flipped.diagonal() + flipped.diagonal().median().clamp(min=0.01)) / 2
    if not flipped.isfinite().all():
        raise FloatingPointError("the model's activations or gradients are not finite")
    measured = flipped.diagonal().clone()
    while True:
        flipped.diagonal().copy_(measured + ridge)
        lower, failed = torch.linalg.cholesky_ex(flipped)
        if not failed:
            break
        ridge *= 4
    # Hutchinson's estimate of trace(ridge (covariance + ridge)^-1).
    probes = torch.randn(len(order), _PROBES, generator=torch.Generator().manual_seed(0)).sign().to(lower)
    damped = torch.linalg.solve_triangular(lower, probes * ridge.sqrt()[:, None], upper=False).square().mean()
    runs = -(-len(order) // size)
    factor = torch.block_diag(lower.flip(0, 1), torch.eye(runs * size - len(order)).to(lower))
    diagonal_blocks = factor.view(runs, size, runs, size).diagonal(0, 0, 2).permute(2, 0, 1)
    carry = torch.einsum("irj,rjk->irk", factor.view(-1, runs, size), diagonal_blocks.inverse()).flatten(1)
    cost = diagonal_blocks.square().sum(2).flatten()[: len(order)][order.argsort()] * scale
    return Feedback(size, order, carry, cost, max(0.05, 1 - float(damped)))


def round_matrix(weight: Tensor, fmt: Format, sensitivity: Sensitivity) -> Blocks:
    across = column_feedback(sensitivity.columns, fmt.group or 1)
    down = row_feedback(sensitivity.rows) if sensitivity.rows.ndim == 2 and fmt.bits < 8 else None
    weight = weight.contiguous()
    scales, zeros = choose_scales(weight, fmt, across.cost)
    row_order = torch.arange(len(weight), device=weight.device) if down is None else down.order
    codes = []
    for rows in row_order.split(_UNCOUPLED_ROWS_AT_ONCE) if down is None else [row_order]:
        grid = grid_of(scales[rows], zeros[rows], fmt, weight.shape[1])[:, across.order]
        codes.append(_round_with_feedback(weight[rows].T[across.order], grid, 2**fmt.bits - 1, across, down).byte())
    restored = torch.cat(codes, -1)[:, across.order.argsort()][..., row_order.argsort()]
    return to_blocks(restored, scales, zeros, fmt)


def round_on_scales(weight: Tensor, scales: Tensor, covariance: Tensor) -> Tensor:
    """Signed 8-bit codes, for a given scale in each row."""
    across = column_feedback(covariance)
    grid = grid_of(scales[:, None], torch.full_like(scales[:, None], 128), Format(8, weight.shape[1]), weight.shape[1])
    codes = _round_with_feedback(weight.T[across.order], grid, 255, across, None)[0]
    return (codes[across.order.argsort()].T - 128).to(torch.int8)


def _round_with_feedback(weight: Tensor, grid: Tensor, top: int, across: Feedback, down: Feedback | None) -> Tensor:
    """Weights are [columns, rows], both already in order.

    A tile needs only the tiles before and above it. So each pass takes a whole diagonal of tiles, and coupling
    the rows costs few more steps than leaving them apart.
    """
    columns, rows = weight.shape
    width = round(_TILE / across.size) * across.size
    height = rows if down is None else down.size
    tiles, bands = -(-columns // width), -(-rows // height)
    extra = tiles * width - columns

    def tiled(x: Tensor, filler: float) -> Tensor:
        padded = functional.pad(x, (0, bands * height - rows, 0, extra), value=filler)
        return padded.unflatten(-1, (bands, height)).unflatten(-3, (tiles, width)).movedim((-4, -2), (0, 1))

    weight, grid = tiled(weight, 0), tiled(grid, 1)
    carry = functional.pad(across.carry, (0, extra, 0, extra))
    within = carry.view(tiles, width, tiles, width).diagonal(0, 0, 2).permute(2, 1, 0)
    costs = functional.pad(across.cost[across.order] / across.cost.max(), (0, extra), value=1).view(tiles, width, 1)
    codes = weight.new_zeros(tiles, bands, 2, width, height)
    # `passed` is a band's error with what it inherited from the bands above; `error` is without.
    error = weight.new_zeros(tiles, width, bands, height)
    passed = weight.new_zeros(bands, tiles, width, height)
    for diagonal in range(bands + tiles - 1):
        band = torch.arange(max(0, diagonal - tiles + 1), min(bands, diagonal + 1), device=weight.device)
        tile = diagonal - band
        wanted = weight[tile, band]
        target = torch.empty_like(wanted)
        for slot, (t, b) in enumerate(zip(tile.tolist(), band.tolist(), strict=True)):
            if down is not None:
                wanted[slot].addmm_(error[t, :, :b].flatten(1), down.carry[: b * height, b * height : (b + 1) * height])
            earlier = carry[: t * width, t * width : (t + 1) * width]
            torch.addmm(wanted[slot], earlier.T, passed[b, :t].flatten(0, 1), out=target[slot])
        chosen, left = _round_tiles(wanted, target, grid[tile, band], costs[tile], within[tile], across.size, top)
        codes[tile, band] = chosen
        passed[band, tile] = left
        error[tile, :, band] = weight[tile, band] - wanted + left
    return codes.permute(2, 0, 3, 1, 4).reshape(2, tiles * width, -1)[:, :columns, :rows]


def _round_tiles(
    wanted: Tensor, target: Tensor, grid: Tensor, costs: Tensor, carry: Tensor, size: int, top: int
) -> tuple[Tensor, Tensor]:
    """Group by group through a stack of tiles, each [column, row]. Returns the codes and the errors."""
    left = wanted.clone()
    codes = torch.zeros_like(grid[:, :2])
    views = [tensor.movedim(0, -2).split(size, -3) for tensor in (target, grid, costs, codes, left)]
    for group, (goal, points, cost, chosen, miss) in enumerate(zip(*views, strict=True)):
        miss -= snap(goal, points, cost, top, chosen)
        start, end = group * size, (group + 1) * size
        shares = carry[:, end:, start:end]
        if size == 1:
            target[:, end:].addcmul_(shares, left[:, start:end])
        else:
            target[:, end:] += shares @ left[:, start:end]
    return codes, left
