"""Choose a format for each part of each matrix, by measured loss per byte."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from olivepress.graph import edit, experts
from olivepress.graph.embeddings import IMAGE_ENTRY, PROJECT, RESTORE
from olivepress.graph.nbits import HELPER_SHIFTS, PER_CHANNEL_BITS, Format
from olivepress.quantize.feedback import column_feedback, row_feedback
from olivepress.quantize.grid import round_to_nearest
from olivepress.quantize.matrices import Matrix
from olivepress.quantize.options import QuantizeOptions
from olivepress.quantize.statistics import WHOLE_TENSOR, Sensitivity

# Decoding is bound by memory, so time is counted in bytes: what could be read while handling a block or a node.
_BLOCK_TIME = 20
_NODE_TIME = 75_000
# In an encoder, for each weight: its arithmetic for one clip, shared among the clip's tokens.
_PER_CHANNEL_TIME = 1.0
_BLOCKWISE_TIME = 2.5
# The graph's own bytes for one product or lookup, and for its helper nodes.
_NODE_BYTES = 900
_HELPER_BYTES = 1500
_TIE_BREAK = 0.1
_HEADROOM_STEPS = 20
# Only calibration can tell where outliers make longer blocks unsafe.
_UNCALIBRATED_BLOCK = 64
_WEIGHTS_SAMPLED = 16384


def formats_for(matrix: Matrix, options: QuantizeOptions) -> list[Format]:
    """Of those with equal size and block, only the most precise: padding that is there anyway may as well help."""
    columns = matrix.columns
    blocks = sorted(options.block_sizes)
    if options.effort == "quick":
        blocks = [block for block in blocks if block <= _UNCALIBRATED_BLOCK] or blocks
    if matrix.mixture:
        # QMoE has neither padding nor helper codes, and one format for both its weights.
        sides = [edit.shape_of(edit.operand(matrix.mixture, index))[-1] for index in (experts.UP, experts.DOWN)]
        dividing = [block for block in blocks if math.gcd(*sides) % block == 0]
        return [Format(bits, block, 0, options.symmetric) for bits in options.bits for block in dividing]
    groups = [group for group in HELPER_SHIFTS if options.helper_codes and columns % group == 0]
    formats = [Format(bits, block, 0, options.symmetric) for bits in (4, 8) for block in blocks]
    for block in [block for block in blocks if block <= max(columns, blocks[0])][-2:]:
        finest_last = [Format(4, block, group, options.symmetric) for group in sorted(groups, reverse=True)]
        formats += {fmt.blocks(columns): fmt for fmt in finest_last}.values()
    # These are small, and everything passes through them.
    widths = [8] if matrix.name in (RESTORE, PROJECT, IMAGE_ENTRY) else options.bits
    formats = [fmt for fmt in formats if fmt.bits in widths]
    if matrix.is_in_encoder and options.per_channel and options.effort != "quick":
        formats.append(Format(PER_CHANNEL_BITS, columns))
    return [fmt for fmt in formats if options.pad_blocks or fmt.stored(columns) % fmt.block == 0]


@torch.inference_mode()
def measure_losses(weight: Tensor, formats: Sequence[Format], sensitivity: Sensitivity | None) -> Tensor:
    """The KL that each format would add, from really rounding a sample of the rows."""
    energy = weight.square().sum(1).clamp(min=1e-20)
    if sensitivity is None:
        # With nothing measured, the same relative error is taken to cost the same in every part.
        column_cost = torch.ones_like(weight[0])
        stakes = energy / energy.sum()
    else:
        across = column_feedback(sensitivity.columns, weight.shape[1] / sensitivity.tokens)
        column_cost = across.cost * across.measured_share
        down = row_feedback(sensitivity.rows, len(weight) / sensitivity.tokens)
        # The coupling of rows carries over to other text only in part.
        row_cost = down.cost * down.measured_share**0.5
        stakes = energy * row_cost / 2
    count = max(8, _WEIGHTS_SAMPLED // weight.shape[1])
    marks = (torch.arange(count).to(stakes) + 0.5) / count * stakes.sum()
    sample = torch.searchsorted(stakes.cumsum(0), marks).clamp(max=len(weight) - 1)
    errors = torch.stack([round_to_nearest(weight[sample], fmt, column_cost)[1] for fmt in formats])
    blocks = [WHOLE_TENSOR if fmt.is_per_channel else fmt.block for fmt in formats]
    inputs = [sensitivity.input_rounding.get(block, 0) if sensitivity else 0 for block in blocks]
    return (errors / energy[sample]).mean(1) * stakes.sum() + torch.tensor(inputs).to(errors)


@dataclass
class Menu:
    """The ways to store one matrix: its first parts in one format, and the rest in another or the same."""

    formats: list[Format]
    plans: np.ndarray
    """[plan, part]: indices of formats."""
    size: np.ndarray
    time: np.ndarray
    """Beyond that of reading `size` bytes."""

    def losses(self, by_part: np.ndarray) -> np.ndarray:
        return by_part[np.arange(len(by_part)), self.plans].sum(1)


def menu_for(matrix: Matrix, options: QuantizeOptions) -> Menu:
    formats = formats_for(matrix, options)
    parts = len(matrix.parts)
    pairs = itertools.product(range(len(formats)), repeat=2)
    cuts = range(1 if matrix.mixture else parts)
    plans = np.array(sorted({(head,) * cut + (tail,) * (parts - cut) for head, tail in pairs for cut in cuts}))
    rows = np.array(list(map(len, matrix.parts)))
    layouts = [(fmt.row_bytes(matrix.columns), fmt.blocks(matrix.columns), fmt.group) for fmt in formats]
    row_bytes, blocks, groups = np.array(layouts).T
    first, last = plans[:, 0], plans[:, -1]
    split = first != last
    helpers = (groups[first] > 0).astype(int) + ((groups[last] > 0) & (groups[last] != groups[first]))
    uses = 2 if matrix.product and matrix.lookup else 1
    size = row_bytes[plans] @ rows + uses * (_NODE_BYTES * (1 + split) + _HELPER_BYTES * (helpers + split))
    if matrix.mixture:
        # A token reads few experts, so their bytes weigh more than their time.
        used_share = edit.attributes(matrix.mixture)["k"] / parts
        return Menu(formats, plans, size, _BLOCK_TIME * blocks[plans] @ rows * used_share)
    if not matrix.product:
        return Menu(formats, plans, size, np.zeros_like(size))
    time = _BLOCK_TIME * blocks[plans] @ rows + _NODE_TIME * (3 * split + 2 * helpers)
    if matrix.is_in_encoder and options.per_channel:
        block_work = [fmt.block * (_PER_CHANNEL_TIME if fmt.is_per_channel else _BLOCKWISE_TIME) for fmt in formats]
        time = time + (blocks * block_work)[plans] @ rows
    return Menu(formats, plans, size, time)


def tie_experts(matrices: Sequence[Matrix], menus: list[Menu], losses: list[np.ndarray]) -> None:
    """The first weight of a mixture is chosen for both, so it takes over the figures of the second."""
    for second in (index for index, matrix in enumerate(matrices) if matrix.is_second_of_mixture):
        up, down = menus[second - 1 : second + 1]
        up.size, down.size = up.size + down.size, 0 * down.size
        up.time, down.time = up.time + down.time, 0 * down.time
        losses[second - 1 : second + 1] = losses[second - 1] + losses[second], 0 * losses[second]


def total(by_plan: Sequence[np.ndarray], chosen: Sequence[int | np.intp]) -> float:
    """A figure, such as size or loss, summed over the chosen plan of each matrix."""
    return sum(figures[plan] for figures, plan in zip(by_plan, chosen, strict=True))


def smallest_size(menus: Sequence[Menu]) -> int:
    return sum(int(menu.size.min()) for menu in menus)


def within_size(menus: Sequence[Menu], losses: Sequence[np.ndarray], size: float) -> list[int]:
    """The plan for each matrix that is best for the bytes. Speed only decides between near equals."""
    sizes = [menu.size for menu in menus]
    costs = [menu.size + _TIE_BREAK * menu.time for menu in menus]
    affordable = total(sizes, [cost.argmin() for cost in costs]) <= size
    return _allocate(losses, costs if affordable else sizes, sizes, size)


def within_headroom(menus: Sequence[Menu], losses: Sequence[np.ndarray], headroom: float, enough: float) -> list[int]:
    """The best plans that cost, in bytes and time together, up to a given share more than the cheapest."""
    costs = [menu.size + menu.time for menu in menus]
    for share in np.linspace(0, headroom, _HEADROOM_STEPS + 1)[1:] if enough else [headroom]:
        chosen = _allocate(losses, costs, costs, (1 + share) * sum(cost.min() for cost in costs))
        if total(losses, chosen) <= enough:
            break
    return chosen


def _allocate(
    losses: Sequence[np.ndarray], costs: Sequence[np.ndarray], charges: Sequence[np.ndarray], budget: float
) -> list[int]:
    """Upgrade all matrices until one more unit of cost buys the same in each, and their charges fill the budget."""

    def choose(price: float) -> list[int]:
        return [int((loss + price * cost).argmin()) for loss, cost in zip(losses, costs, strict=True)]

    low, high = 1e-30, 1e10
    for _ in range(40):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if total(charges, choose(middle)) <= budget else (middle, high)
    chosen = choose(high)
    # The next upgrade was too large to fit, but smaller ones that are nearly as good may.
    for price in high * np.geomspace(1, 0.25, 24):
        for index, (charge, plan) in enumerate(zip(charges, choose(price), strict=True)):
            if plan != chosen[index] and charge[plan] - charge[chosen[index]] <= budget - total(charges, chosen):
                chosen[index] = plan
    return chosen
