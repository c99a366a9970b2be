"""One side of a matrix, its columns or its rows: the order to round it in, and how errors pass along it."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Damping stands for the directions that the tokens missed. It has a fixed part, and one that grows with `scarcity`.
_COLUMN_DAMPING = 0.02
_ROW_DAMPING = 0.5
_DAMPING_BY_SCARCITY = 2.0
_MOST_DAMPING = 3.0
_DIAGONAL_DAMPING = 0.5
# A run takes this share of what is left. Runs shrink, because the last places have the fewest to pass errors to.
_COLUMN_SHARE = 1 / 14
_ROW_SHARE = 1 / 6
_LONGEST_COLUMN_RUN = 96
_SHORTEST_ROW_RUN = 24
_LONGEST_ROW_RUN = 1024
_PROBES = 8


@dataclass
class Feedback:
    """Each run is rounded at once, and errors pass from earlier runs to later ones."""

    order: Tensor
    runs: list[slice]
    factor: Tensor | None
    """Upper triangular, in that order. None where only the diagonal was measured."""
    cost: Tensor
    """Of a rounding error at each place, in the original order."""
    measured_share: float
    """How much of that cost comes from the tokens and not from damping."""

    def carries(self) -> list[Tensor | None]:
        """For each run, [its places, earlier places]: the shares of earlier errors that it takes on."""
        if (factor := self.factor) is None:
            return [None] * len(self.runs)
        solve = torch.linalg.solve_triangular
        return [solve(factor[run, run].T, factor[: run.start, run].T, upper=False) for run in self.runs]


def column_feedback(covariance: Tensor, scarcity: float, group: int = 1) -> Feedback:
    """`scarcity` is the width for each token measured. A run holds whole groups."""
    width = len(covariance)
    if covariance.ndim == 1:
        cost = covariance + _DIAGONAL_DAMPING * covariance.median()
        runs = _runs(width, 1, group, _LONGEST_COLUMN_RUN, group)
        return Feedback(torch.arange(width).to(cost.device), runs, None, cost, float(covariance.sum() / cost.sum()))
    # The busiest columns go first, while most others can still absorb their errors.
    groups = covariance.diagonal().view(-1, group).sum(1).argsort(descending=True, stable=True)
    order = (groups[:, None] * group + torch.arange(group, device=groups.device)).flatten()
    runs = _runs(width, _COLUMN_SHARE, group, _LONGEST_COLUMN_RUN, group)
    return _factorize(covariance, order, runs, _COLUMN_DAMPING + _DAMPING_BY_SCARCITY * scarcity)


def row_feedback(covariance: Tensor, scarcity: float) -> Feedback:
    height = len(covariance)
    if covariance.ndim == 1:
        runs = _runs(height, 1, 1, _LONGEST_ROW_RUN)
        return Feedback(torch.arange(height).to(covariance.device), runs, None, covariance, 1)
    order = covariance.diagonal().argsort(descending=True, stable=True)
    runs = _runs(height, _ROW_SHARE, _SHORTEST_ROW_RUN, _LONGEST_ROW_RUN)
    return _factorize(covariance, order, runs, _ROW_DAMPING + _DAMPING_BY_SCARCITY * scarcity)


def _runs(length: int, share: float, shortest: int, longest: int, group: int = 1) -> list[slice]:
    runs = []
    start = 0
    while start < length:
        size = max(shortest, min(longest, int((length - start) * share)) // group * group)
        runs.append(slice(start, min(length, start + size)))
        start += size
    return runs


def _factorize(covariance: Tensor, order: Tensor, runs: list[slice], damping: float) -> Feedback:
    scale = covariance.diagonal().mean()
    backwards = order.flip(0)
    flipped = covariance.index_select(0, backwards).gather(1, backwards.expand_as(covariance)).div_(scale)
    measured = flipped.diagonal().clone()
    ridge = min(damping, _MOST_DAMPING) * (measured + measured.median().clamp(min=0.01)) / 2
    if not flipped.sum().isfinite():
        raise FloatingPointError("the model's activations or gradients are not finite")
    while True:
        flipped.diagonal().copy_(measured + ridge)
        lower, failed = torch.linalg.cholesky_ex(flipped.T)
        if not failed:
            break
        ridge *= 4
    # Hutchinson's estimate of trace(ridge (covariance + ridge)^-1).
    probes = torch.randn(len(order), _PROBES, generator=torch.Generator().manual_seed(0)).sign().to(lower)
    damped = torch.linalg.solve_triangular(lower, probes * ridge.sqrt()[:, None], upper=False).square().mean()
    factor = lower.flip(0, 1)
    cost = torch.cat([factor[run, run].square().sum(1) for run in runs])[order.argsort()] * scale
    return Feedback(order, runs, factor, cost, max(0.05, 1 - float(damped)))
