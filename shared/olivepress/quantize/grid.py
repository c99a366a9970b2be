"""The values that a weight can take in a format, and the nearest of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from olivepress.graph.nbits import HELPER_SHIFTS, Blocks, Format

_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.74)
# With helper codes the grid moves, so there is no lucky scale to search for. Long blocks have rarer extremes.
_HELPER_CLIP = {16: 1.0, 32: 0.95, 64: 0.9, 128: 0.86, 256: 0.83}
_SMALLEST_SCALE = 2.0**-20
_WEIGHTS_IN_CACHE = 1 << 17


def _in_blocks(x: Tensor, fmt: Format) -> Tensor:
    """[..., columns] to [..., blocks, block], with zeros for helper codes and padding."""
    blocks = fmt.blocks(x.shape[-1])
    if fmt.group:
        x = functional.pad(x.unflatten(-1, (-1, fmt.group)), (0, 1)).flatten(-2)
    return functional.pad(x, (0, blocks * fmt.block - x.shape[-1])).unflatten(-1, (blocks, fmt.block))


def rows_at_once(weight: Tensor) -> int:
    return max(1, _WEIGHTS_IN_CACHE // weight.shape[1]) if weight.is_cpu else len(weight)


def choose_scales(weight: Tensor, fmt: Format, cost: Tensor) -> tuple[Tensor, Tensor]:
    """Scales and zero points, [rows, blocks]. Each block is clipped as far as pays, given each column's cost."""
    top, middle = 2**fmt.bits - 1, 2 ** (fmt.bits - 1)
    cost = _in_blocks(cost / cost.max(), fmt)
    chosen = []
    for rows in weight.split(rows_at_once(weight)):
        blocks = _in_blocks(rows.contiguous(), fmt)
        below, above = (-blocks.amin(-1, keepdim=True)).clamp(min=0), blocks.amax(-1, keepdim=True).clamp(min=0)
        if fmt.symmetric:
            # There is one more negative code than positive, and the scale's sign turns it to the longer side.
            size = torch.maximum(torch.maximum(above, below) / middle, torch.minimum(above, below) / (middle - 1))
            scales = size.clamp(min=_SMALLEST_SCALE) * torch.where(above > below, -1, 1)
            zeros = torch.full_like(size, middle)
        else:
            scales = ((above + below) / top).clamp(min=_SMALLEST_SCALE)
            zeros = (below / scales).round()
        if fmt.group:
            scales = scales * _HELPER_CLIP[fmt.block]
        elif fmt.bits < 8:
            clips = torch.tensor(_CLIPS).to(weight)
            # Clamping to numbers is several times as fast as to tensors.
            ends: tuple[Any, Any] = (-middle, middle - 1) if fmt.symmetric else (-zeros, top - zeros)
            losses = []
            for clip in clips:
                exact = blocks / (scales * clip)
                error = exact.round().clamp_(*ends).sub_(exact)
                losses.append(error.square_().mul_(cost).sum(-1, keepdim=True) * clip**2)
            scales = scales * clips[torch.stack(losses, -1).argmin(-1)]
        chosen.append((scales[..., 0].half().float(), zeros[..., 0]))
    scales, zeros = map(torch.cat, zip(*chosen, strict=True))
    return scales, zeros


def by_group(x: Tensor, fmt: Format) -> Tensor:
    """A view of [..., columns, rows] as [..., place in its group, groups, rows]."""
    return x.view(*x.shape[:-2], -1, fmt.group or 1, x.shape[-1]).transpose(-3, -2)


def grid_of(scales: Tensor, zeros: Tensor, fmt: Format, columns: Tensor) -> list[Tensor]:
    """For these columns, by group: each weight's step and zero, and its helper's shift (in steps) and zero.

    Scales and zeros are [blocks, rows].
    """
    column = columns.view(-1, fmt.group or 1).T
    group = column[:1] // (fmt.group or 1)
    block = (column + group * bool(fmt.group)) // fmt.block

    def at(table: Tensor, blocks: Tensor) -> Tensor:
        if table is zeros and fmt.symmetric:
            return zeros[0].expand(*blocks.shape, -1)
        return table.index_select(0, blocks.flatten()).unflatten(0, blocks.shape)

    steps = at(scales, block)
    if not fmt.group:
        return [steps, at(zeros, block)]
    helper_block = (group * (fmt.group + 1) + fmt.group) // fmt.block
    shifts = scales.new_tensor(HELPER_SHIFTS[fmt.group])[:, None, None]
    return [steps, at(zeros, block), (shifts * at(scales, helper_block)).div_(steps), at(zeros, helper_block)]


def snap(target: Tensor, grid: list[Tensor], cost: Tensor, top: int, codes: Tensor) -> Tensor:
    """The nearest values for whole groups, whose weights lie along the first axis.

    Writes each weight's code to `codes[0]`, and its helper's to `codes[1]`.
    """
    step, zero, *helper = grid
    exact = torch.addcdiv(zero, target, step)
    if helper:
        shift, helper_zero = helper
        options = torch.arange(top + 1).to(target).view(-1, *[1] * target.ndim)
        tried = torch.addcmul(exact.addcmul(helper_zero, shift), options, shift, value=-1)
        misses = tried.round().clamp_(0, top).sub_(tried).square_().mul_(cost * step.square())
        best = misses.sum(1).min(0).indices
        codes[1] = best
        moved = (best - helper_zero) * shift
        exact, zero = exact - moved, zero - moved
    codes[0] = exact.round_().clamp_(0, top)
    return exact.sub_(zero).mul_(step)


def to_blocks(codes: Tensor, scales: Tensor, zeros: Tensor, fmt: Format) -> Blocks:
    """From the codes that `snap` wrote, as [field, columns, rows]."""
    by_column = codes[0].byte()
    if fmt.group:
        helpers = codes[1, :: fmt.group, None].byte()
        by_column = torch.cat([by_column.unflatten(0, (-1, fmt.group)), helpers], 1).flatten(0, 1)
    stored = zeros.byte().repeat_interleave(fmt.block, 1)
    stored[:, : len(by_column)] = by_column.T
    fields = stored.view(len(stored), -1, fmt.block), scales.half(), zeros.byte()
    return Blocks(fmt, *(tensor.cpu().numpy() for tensor in fields))


def round_to_nearest(weight: Tensor, fmt: Format, cost: Tensor) -> tuple[Blocks, Tensor]:
    """Each group on its own. Also returns the squared error of each row, weighted by `cost`."""
    scales, zeros = choose_scales(weight, fmt, cost)
    weights = by_group(cost[:, None] / cost.max(), fmt)
    columns = torch.arange(len(cost), device=weight.device)
    codes = torch.empty(2, *weight.T.shape, dtype=torch.uint8, device=weight.device)
    errors = []
    height = rows_at_once(weight)
    for rows in (slice(start, start + height) for start in range(0, len(weight), height)):
        grid = grid_of(scales[rows].T.contiguous(), zeros[rows].T.contiguous(), fmt, columns)
        target = by_group(weight[rows].T.contiguous(), fmt)
        values = snap(target, grid, weights, 2**fmt.bits - 1, by_group(codes[..., rows], fmt))
        errors.append(values.sub_(target).square_().mul_(weights).sum((0, 1)))
    return to_blocks(codes, scales, zeros, fmt), torch.cat(errors) * cost.max()


def dequantize(codes: Tensor, scales: Tensor, zeros: Tensor, fmt: Format, columns: int) -> Tensor:
    stored = ((codes.to(scales.dtype) - zeros[..., None]) * scales[..., None]).flatten(1)[:, : fmt.stored(columns)]
    if not fmt.group:
        return stored
    return (stored.unflatten(1, (-1, fmt.group + 1)) @ torch.from_numpy(fmt.spread()).to(stored).T).flatten(1)
