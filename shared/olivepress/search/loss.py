"""How far a graph's outputs are from those of its float32 source."""

from collections.abc import Iterable, Sequence

import numpy as np

from olivepress.basics.divergence import kl, log_softmax
from olivepress.graph.feeds import Feeds

RUINED = 1000.0
"""The loss of outputs that are infinite or NaN."""
KL = "KL"
_QUIETEST = 1e-9


def measure_for(outputs: Iterable[str]) -> str:
    return KL if any("logits" in name for name in outputs) else "relative squared error"


class Reference:
    """Logits are compared by KL. Anything else by relative squared error, in which every channel counts alike, so
    that scores of 0 to 1 are not lost beside coordinates of 0 to 640.
    """

    def __init__(self, outputs: Sequence[Feeds]) -> None:
        floats = [name for name, array in outputs[0].items() if array.dtype.kind == "f"]
        self.names = [name for name in floats if "logits" in name][:1] or floats
        self.is_logits = any("logits" in name for name in self.names)
        self.measure = measure_for(self.names)
        self._outputs = [
            [log_softmax(case[name]) if self.is_logits else case[name] for name in self.names] for case in outputs
        ]
        self._energies = [] if self.is_logits else [_energies([case[name] for case in outputs]) for name in self.names]

    def loss(self, case: int, outputs: Feeds) -> float:
        pairs = [(want, outputs[name]) for name, want in zip(self.names, self._outputs[case], strict=True)]
        if any(want.shape != got.shape or (np.isfinite(want) & ~np.isfinite(got)).any() for want, got in pairs):
            return RUINED
        if self.is_logits:
            return min(float(np.nanmean(kl(pairs[0][0], log_softmax(pairs[0][1])))), RUINED)
        errors = []
        for (want, got), energies in zip(pairs, self._energies, strict=True):
            if want.size:
                squares = np.square(got.astype(np.float64) - want)
                errors.append(max(np.mean(squares / energy) for energy in energies))
        return min(float(np.mean(errors or 0)), RUINED)


def _energies(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The mean square of everything, and of each slice along each axis whose size is fixed."""
    squares = [np.square(x, dtype=np.float64) for x in arrays if x.size] or [np.ones(1)]
    whole = np.mean([x.mean() for x in squares]) + np.finfo(np.float32).tiny
    energies = [whole]
    for axis, size in enumerate(squares[0].shape):
        # A slice needs enough numbers for its mean to say anything.
        if {x.shape[axis] for x in squares} == {size} and sum(x.size for x in squares) >= 8 * size:
            others = tuple(set(range(squares[0].ndim)) - {axis})
            slices = np.mean([x.mean(others, keepdims=True) for x in squares], 0)
            energies.append(np.where(slices > _QUIETEST * whole, slices, whole))
    return energies
