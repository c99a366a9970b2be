"""Round a matrix so that the errors cancel where the model looks, along its columns and its rows.

With H = U D U' and G = V E V' (U and V unit upper triangular), the loss trace(X' G X H) of an error X is a
weighted sum of the squares of V' X U. Rounding each weight after adding the errors that U and V carry to it
makes each of those terms one plain rounding error. With V = I this is GPTQ.
"""

import torch
from torch import Tensor

from olivepress.graph.nbits import Blocks, Format
from olivepress.quantize.covariance import diagonal_of
from olivepress.quantize.feedback import Feedback, column_feedback, row_feedback
from olivepress.quantize.grid import by_group, choose_scales, grid_of, snap, to_blocks
from olivepress.quantize.statistics import Sensitivity

# A convolution sees many positions of each picture.
_SCARCITY_IN_PICTURES = 0.04


@torch.inference_mode()
def round_matrix(weight: Tensor, fmt: Format, sensitivity: Sensitivity) -> Blocks:
    rows, columns = weight.shape
    across = column_feedback(sensitivity.columns, columns / sensitivity.tokens, fmt.group or 1)
    down = row_feedback(sensitivity.rows if fmt.bits < 8 else diagonal_of(sensitivity.rows), rows / sensitivity.tokens)
    scales, zeros = choose_scales(weight, fmt, across.cost)
    return to_blocks(_round_with_feedback(weight, scales, zeros, fmt, across, down), scales, zeros, fmt)


def round_on_scales(weight: Tensor, scales: Tensor, covariance: Tensor) -> Tensor:
    """Signed 8-bit codes, for a given scale in each row."""
    across = column_feedback(covariance, _SCARCITY_IN_PICTURES)
    zeros = torch.full_like(scales[:, None], 128)
    fmt = Format(8, weight.shape[1])
    codes = _round_with_feedback(weight, scales[:, None], zeros, fmt, across, row_feedback(scales, 0))
    return (codes[0].T.short() - 128).to(torch.int8)


def _round_with_feedback(
    weight: Tensor, scales: Tensor, zeros: Tensor, fmt: Format, across: Feedback, down: Feedback
) -> Tensor:
    """A band of rows at a time, and in it a run of columns at a time. Returns codes as [field, columns, rows]."""
    costs = by_group((across.cost / across.cost.max())[across.order, None], fmt)
    carries = across.carries()
    sizes = [(run.stop - run.start) // (fmt.group or 1) for run in across.runs]
    ordered = weight.T[across.order]
    errors = torch.empty_like(weight.T if down.factor is not None else weight[:0])
    codes = torch.empty(2, *ordered.shape, dtype=torch.uint8, device=weight.device)
    for band, inherited in zip(down.runs, down.carries(), strict=True):
        rows = down.order[band]
        own = ordered[:, band] if inherited is None else ordered.gather(1, rows.expand(len(ordered), -1))
        wanted = own if inherited is None else torch.addmm(own, errors[:, : band.start], inherited.T)
        grid = grid_of(scales[rows].T.contiguous(), zeros[rows].T.contiguous(), fmt, across.order)
        # What is left of `wanted` after rounding, which later runs make up for.
        left = wanted.clone(memory_format=torch.contiguous_format)
        by_run = (
            tensor.split(sizes, -2) for tensor in (costs, by_group(codes[..., band], fmt), by_group(left, fmt), *grid)
        )
        for run, carry, cost, chosen, miss, *points in zip(across.runs, carries, *by_run, strict=True):
            goal = miss if carry is None else by_group(torch.addmm(left[run], carry, left[: run.start]), fmt)
            miss -= snap(goal, points, cost, 2**fmt.bits - 1, chosen)
        if inherited is not None:
            errors[:, band] = left.add_(own).sub_(wanted)
    restored = codes[: 2 if fmt.group else 1, across.order.argsort()]
    return restored if down.factor is None else restored.gather(2, down.order.argsort().expand_as(restored))
