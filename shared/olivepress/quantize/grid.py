"""The values that a weight can take in a format, and the nearest of them."""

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
        blocks = _in_blocks(rows, fmt)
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
            losses = []
            for clip in clips:
                exact = blocks / (scales * clip)
                error = exact.round().clamp_(-zeros, top - zeros).sub_(exact)
                losses.append(error.square_().mul_(cost).sum(-1, keepdim=True) * clip**2)
            scales = scales * clips[torch.stack(losses, -1).argmin(-1)]
        chosen.append((scales[..., 0].half().float(), zeros[..., 0]))
    scales, zeros = map(torch.cat, zip(*chosen, strict=True))
    return scales, zeros


def grid_of(scales: Tensor, zeros: Tensor, fmt: Format, columns: int) -> Tensor:
    """For each weight, as [field, columns, rows]: its step and zero, and its helper's shift (in steps) and zero."""
    column = torch.arange(columns, device=scales.device)
    scales, zeros = scales.T.contiguous(), zeros.T.contiguous()
    if not fmt.group:
        return torch.stack([scales[column // fmt.block], zeros[column // fmt.block]])
    group = column // fmt.group
    block = (column + group) // fmt.block
    helper_block = (group * (fmt.group + 1) + fmt.group) // fmt.block
    shifts = torch.tensor(HELPER_SHIFTS[fmt.group]).to(scales)[column % fmt.group, None]
    steps = scales[block]
    return torch.stack([steps, zeros[block], shifts * scales[helper_block] / steps, zeros[helper_block]])


def snap(target: Tensor, grid: Tensor, cost: Tensor, top: int, codes: Tensor) -> Tensor:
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
        codes[1] = misses.sum(1).min(0).indices
        moved = (codes[1] - helper_zero) * shift
        exact, zero = exact - moved, zero - moved
    torch.clamp(exact.round_(), 0, top, out=codes[0])
    return (codes[0] - zero).mul_(step)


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

    def by_group(x: Tensor) -> Tensor:
        return x.unflatten(-2, (-1, fmt.group or 1)).transpose(-3, -2)

    weights = by_group(cost[:, None])
    pieces = (tensor.split(rows_at_once(weight)) for tensor in (weight, scales, zeros))
    all_codes, errors = [], []
    for rows, row_scales, row_zeros in zip(*pieces, strict=True):
        grid = grid_of(row_scales, row_zeros, fmt, weight.shape[1])
        target = by_group(rows.T.contiguous())
        codes = torch.empty_like(grid[:2])
        values = snap(target, by_group(grid), weights / cost.max(), 2**fmt.bits - 1, by_group(codes))
        errors.append(values.sub_(target).square_().mul_(weights).sum((0, 1)))
        all_codes.append(codes[: 2 if fmt.group else 1].byte())
    return to_blocks(torch.cat(all_codes, -1), scales, zeros, fmt), torch.cat(errors)


def dequantize(codes: Tensor, scales: Tensor, zeros: Tensor, fmt: Format, columns: int) -> Tensor:
    stored = ((codes.to(scales.dtype) - zeros[..., None]) * scales[..., None]).flatten(1)[:, : fmt.stored(columns)]
    if not fmt.group:
        return stored
    return (stored.unflatten(1, (-1, fmt.group + 1)) @ torch.from_numpy(fmt.spread()).to(stored).T).flatten(1)
