"""How many answers a bundle gets right, beside its source."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from olivepress.basics.checks import Check

_NORMAL_95 = 1.96


def accuracy_figures(ours: Sequence[bool], theirs: Sequence[bool]) -> dict[str, Any]:
    """The interval is of the bundle's share less the source's: Bonett and Price's, for paired answers."""
    lost = int(np.greater(theirs, ours).sum())
    gained = int(np.greater(ours, theirs).sum())
    padded = len(ours) + 2
    middle = (gained - lost) / padded
    reach = _NORMAL_95 * np.sqrt(lost + gained + 2 - (gained - lost) ** 2 / padded) / padded
    return {
        "accuracy": round(float(np.mean(ours)), 4),
        "source_accuracy": round(float(np.mean(theirs)), 4),
        "answers": len(ours),
        "answers_lost": lost,
        "answers_gained": gained,
        "accuracy_interval": np.clip([middle - reach, middle + reach], -1, 1).round(4).tolist(),
    }


def in_words(figures: Mapping[str, Any]) -> str:
    shares = "{accuracy:.1%} right (source: {source_accuracy:.1%})".format(**figures)
    if "accuracy_interval" not in figures:  # A manifest of 0.1.0.
        return shares
    low, high = (100 * end for end in figures["accuracy_interval"])
    flips = "of {answers}; {answers_lost} lost, {answers_gained} gained".format(**figures)
    return f"{shares} {flips}; 95% interval of the change: {low:+.1f} to {high:+.1f} points"


def drop_check(figures: Mapping[str, Any], max_drop: float, provider: str) -> Check:
    """`max_drop` is in percentage points."""
    drop = 100 * (figures["answers_lost"] - figures["answers_gained"]) / figures["answers"]
    return Check("accuracy", drop <= max_drop, f"{in_words(figures)} (limit {-max_drop:+.3g})", provider)


def lenient_drop(points: float, answers: int) -> float:
    """With few questions, one answer alone is more than such a margin."""
    return max(points, 150 / answers)
