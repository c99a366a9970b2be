"""Compare a bundle's logits with the source's."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from olivepress.basics.checks import Check
from olivepress.basics.divergence import mean_kl

# The largest logit difference that float32 rounding explains, in standard deviations of the logits.
_PARITY = 2e-3


@dataclass
class Distance:
    """One entry for each position."""

    kl: np.ndarray
    same_top: np.ndarray
    largest_gap: np.ndarray

    def figures(self) -> dict[str, float | None]:
        return {
            "kl": round(float(self.kl.mean()), 5) if np.isfinite(self.kl).all() else None,
            "same_top_token": round(float(self.same_top.mean()), 4),
            "tokens_compared": len(self.kl),
        }


def teacher_forced(
    steps: Generator[np.ndarray, Sequence[int]], tokens: Sequence[int], wanted: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each of the source's logits with the model's, when that is made to write `tokens`."""
    for position, want in enumerate(wanted):
        yield want, (steps.send([tokens[position - 1]]) if position else next(steps))[0]


def distance_of(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> Distance:
    """From the source's logits and the bundle's, a position at a time."""
    rows = []
    for want, padded in pairs:
        got = padded[: len(want)]
        if len(got) < len(want) or not np.isfinite(got).all():
            rows.append((np.inf, False, np.inf))
        else:
            rows.append((mean_kl(want, got), want.argmax() == got.argmax(), np.abs(want - got).max() / want.std()))
    return Distance(*np.array(rows, float).T)


def parity_check(name: str, distance: Distance, provider: str) -> Check:
    gap = distance.largest_gap.max()
    detail = f"logits differ from PyTorch's by up to {gap:.1e} of their spread (limit {_PARITY:.0e})"
    return Check(name, bool(gap <= _PARITY), detail, provider)


def kl_check(name: str, distance: Distance, max_kl: float, provider: str) -> Check:
    kl = distance.kl.mean()
    if not np.isfinite(kl):
        return Check(name, False, "the logits are missing, infinite or NaN; does float16 overflow?", provider)
    same_top = distance.same_top.mean()
    detail = f"KL {kl:.4f} (limit {max_kl:g}), same top token {same_top:.0%}, over {len(distance.kl)} tokens"
    return Check(name, bool(kl <= max_kl), detail, provider)


def parity_or_kl_check(distance: Distance, max_kl: float | None, provider: str, place: str = "") -> Check:
    """Without `max_kl`, the bundle must match to within rounding."""
    if max_kl is None:
        return parity_check(f"export parity{place}", distance, provider)
    return kl_check(f"fidelity{place}", distance, max_kl, provider)
