"""How far a graph's outputs are from those of its float32 source."""

from collections.abc import Sequence

import numpy as np

from olivepress.basics.divergence import kl, log_softmax
from olivepress.graph.feeds import Feeds

RUINED = 1000.0
"""The loss of outputs that are infinite or NaN."""
_QUIETEST = 1e-9


class Reference:
    """Logits are compared by KL. Anything else by relative squared error, in which every channel counts alike, so
    that scores of 0 to 1 are not lost beside coordinates of 0 to 640.
    """

    def __init__(self, outputs: Sequence[Feeds]) -> None:
        self.names = [name for name, x in outputs[0].items() if x.dtype.kind == "f"]
        self.names = [name for name in self.names if "logits" in name][:1] or self.names
        self.is_logits = any("logits" in name for name in self.names)
        self._outputs = [[log_softmax(o[n]) if self.is_logits else o[n] for n in self.names] for o in outputs]
        self._energies = [] if self.is_logits else [_energies([own[name] for own in outputs]) for name in self.names]

    def loss(self, case: int, outputs: Feeds) -> float:
        pairs = [(want, outputs[name]) for name, want in zip(self.names, self._outputs[case], strict=True)]
        if any(want.shape != got.shape or (np.isfinite(want) & ~np.isfinite(got)).any() for want, got in pairs):
            return RUINED
        if self.is_logits:
            return min(float(np.nanmean(kl(pairs[0][0], log_softmax(pairs[0][1])))), RUINED)
        errors = [np.square(got.astype(np.float64) - want) for want, got in pairs]
        found = [
            max(np.mean(error / energy) for energy in own)
            for error, own in zip(errors, self._energies, strict=True)
            if error.size
        ]
        return min(float(np.mean(found or 0)), RUINED)


def _energies(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The mean square of everything, and of each slice along each axis whose size is fixed."""
    squares = [np.square(x, dtype=np.float64) for x in arrays if x.size] or [np.ones(1)]
    whole, axes = np.mean([x.mean() for x in squares]) + np.finfo(np.float32).tiny, range(squares[0].ndim)
    # A slice needs enough numbers for its mean to say anything.
    steady = [
        a
        for a in axes
        if len({x.shape[a] for x in squares}) == 1 and sum(x.size for x in squares) >= 8 * squares[0].shape[a]
    ]
    slices = [np.mean([x.mean(tuple(set(axes) - {a}), keepdims=True) for x in squares], 0) for a in steady]
    return [whole, *(np.where(own > _QUIETEST * whole, own, whole) for own in slices)]
