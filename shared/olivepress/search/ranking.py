"""Rank units by the error that each causes alone, testing groups first, and choose which to spare."""

import bisect
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from olivepress.basics.progress import say
from olivepress.graph.lowering import Unit
from olivepress.search.loss import RUINED
from olivepress.search.options import Limits

Measure = Callable[[Sequence[Sequence[int]]], list[float]]
"""The loss of each set of lowered units."""
Sparing = Callable[..., list[float]]
"""The loss with all units lowered but those of each argument."""
Groups = dict[tuple[int, ...], float]
_PAYBACK = 2
_PIECES = 4
_CURVE_POINTS = 6
_MOST_PRUNED = 48
_NEGLIGIBLE = 1e-7
# A unit stands out if it has this share of the whole error, or this share of what worse units leave.
_SHARE_OF_ALL = 0.01
_SHARE_OF_REST = 0.25


@dataclass
class Ranking:
    spared: list[int]
    alone: dict[int, float] = field(default_factory=dict)
    """The loss of each unit that was tested by itself, worst first."""
    curve: list[tuple[list[int], float]] = field(default_factory=list)
    """Spared units and the loss, from none upwards."""
    loss: float = 0.0
    ran_out_of_time: bool = False


def _standing_out(groups: Groups) -> list[tuple[int, ...]]:
    ranked = sorted(groups, key=lambda group: -groups[group])
    # Against a ruinous unit, everything else would look harmless.
    total = sum(loss for loss in groups.values() if loss < RUINED / 100)
    for place, group in enumerate(ranked):
        rest = sum(groups[other] for other in ranked[place:])
        if groups[group] < max(_NEGLIGIBLE, min(_SHARE_OF_ALL * total, _SHARE_OF_REST * rest)):
            return ranked[:place]
    return ranked


def _test_groups(free: Sequence[int], screen: Measure, limits: Limits) -> tuple[Groups, bool]:
    """Errors add up, so a group that does little harm holds no unit that does much."""

    def pieces(group: Sequence[int], count: int) -> list[tuple[int, ...]]:
        return [tuple(piece.tolist()) for piece in np.array_split(group, min(count, len(group)))]

    groups: Groups = {}
    new = pieces(free, max(_PIECES, math.ceil(len(free) / _PIECES**2)))
    while new and time.monotonic() < limits.deadline:
        say(f"Testing {len(new)} groups of up to {max(map(len, new))}")
        groups |= zip(new, screen(new), strict=True)
        suspects = [group for group in _standing_out(groups) if len(group) > 1]
        # What is already small beside the goal need not be taken apart.
        suspects = [group for group in suspects if groups[group] > limits.enough / _PIECES**2]
        new = [piece for group in suspects for piece in pieces(group, _PIECES)]
        groups = {group: loss for group, loss in groups.items() if group not in suspects}
    return groups, bool(new)


def rank(
    units: Sequence[Unit], free: Sequence[int], size: int, screen: Measure, sparing: Sparing, limits: Limits
) -> Ranking:
    """Only `free` units may be spared. `size` is in bytes, with all of them lowered."""
    (start,) = sparing([])
    may_not_grow = limits.max_growth == 0 or limits.max_nodes == 0
    if start <= limits.enough or not free or may_not_grow:
        return Ranking([], curve=[([], start)], loss=start)
    groups, ran_out_of_time = _test_groups(free, screen, limits)
    alone = {group[0]: groups[group] for group in sorted(groups, key=lambda group: -groups[group]) if len(group) == 1}
    order = fitting(_worth_their_bytes(groups, units, size), units, limits.room(size), limits.max_nodes)
    goal = limits.enough
    if sparing(order)[0] > limits.max_loss:
        # Then whatever it takes, within the limits that the user set.
        worst = [unit for group in sorted(groups, key=lambda group: -groups[group] / len(group)) for unit in group]
        room = math.inf if limits.max_growth is None else limits.room(size)
        goal = limits.max_loss
        orders = [fitting(wanted, units, room, limits.max_nodes) for wanted in (order + worst, worst)]
        order = min(orders, key=lambda spared: max(goal, sparing(spared)[0]))
    spared = _fewest(order, goal, sparing) if goal and sparing(order)[0] <= goal else order
    prefixes = [spared[:count] for count in np.unique(np.linspace(0, len(spared), _CURVE_POINTS).round().astype(int))]
    curve = list(zip(prefixes, sparing(*prefixes), strict=True))
    spared, loss = min(curve, key=lambda point: point[1])
    return Ranking(spared, alone, curve, loss, ran_out_of_time)


def _worth_their_bytes(groups: Groups, units: Sequence[Unit], size: int) -> list[int]:
    """Best first. A share of the bytes has to remove twice that share of the error that worse units leave."""
    worth = {}
    for unit in [group[0] for group in _standing_out(groups) if len(group) == 1]:
        loss, cost = groups[unit,], units[unit].cost
        if loss / sum(other for other in groups.values() if other <= loss) >= _PAYBACK * cost / size:
            worth[unit] = loss / (cost + 1)
    return sorted(worth, key=lambda unit: -worth[unit])


def fitting(order: Sequence[int], units: Sequence[Unit], room: float, most: int | None) -> list[int]:
    taken = []
    nodes = math.inf if most is None else most
    for unit in dict.fromkeys(order):
        if units[unit].cost <= room and len(units[unit].names) <= nodes:
            room -= units[unit].cost
            nodes -= len(units[unit].names)
            taken.append(unit)
    return taken


def _fewest(order: list[int], goal: float, sparing: Sparing) -> list[int]:
    """The shortest start of the order that reaches the goal, less any unit that it can do without."""
    spared = order[: bisect.bisect_left(range(len(order)), True, key=lambda n: sparing(order[:n])[0] <= goal)]
    for unit in reversed(spared[-_MOST_PRUNED:-1]):
        if sparing(without(spared, unit))[0] <= goal:
            spared = without(spared, unit)
    return spared


def without(units: Sequence[int], dropped: int) -> list[int]:
    return [unit for unit in units if unit != dropped]
