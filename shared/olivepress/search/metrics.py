"""Task metrics over a corpus, and whether two models really differ in them."""

import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from olivepress.search.options import Metric

_RESAMPLES = 1000


def _errors(wanted: str, got: str, by: str) -> list[float]:
    import jiwer

    alignment = getattr(jiwer, f"process_{by}")(wanted, got)
    missed = alignment.substitutions + alignment.deletions
    return [missed + alignment.insertions, missed + alignment.hits]


def _bleu_counts(wanted: str, got: str) -> list[float]:
    import sacrebleu

    bleu = sacrebleu.sentence_bleu(got, [wanted], smooth_method="none")
    return [*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len]


def _bleu(sums: np.ndarray) -> float:
    import sacrebleu

    counts = sums.astype(int).tolist()
    return float(sacrebleu.BLEU.compute_bleu(counts[:4], counts[4:8], counts[8], counts[9], smooth_method="exp").score)


def _rouge(wanted: str, got: str) -> list[float]:
    from rouge_score.rouge_scorer import RougeScorer

    # Its own tokenizer drops every letter outside ASCII.
    words = SimpleNamespace(tokenize=lambda text: re.findall(r"\w+", text.lower()))
    return [RougeScorer(["rougeL"], tokenizer=words).score(wanted, got)["rougeL"].fmeasure, 1]


def _cosine(wanted: Sequence[float], got: Sequence[float]) -> list[float]:
    lengths = np.linalg.norm(wanted) * np.linalg.norm(got)
    is_comparable = len(wanted) == len(got) and 0 < lengths < np.inf
    return [float(np.dot(wanted, got) / lengths if is_comparable else wanted == got), 1]


# What is counted in each sample. The score is the ratio of the two sums, except for BLEU.
_COUNTS: dict[str, Callable[[Any, Any], list[float]]] = {
    "wer": lambda wanted, got: _errors(wanted, got, "words"),
    "cer": lambda wanted, got: _errors(wanted, got, "characters"),
    "accuracy": lambda wanted, got: [wanted.split() == got.split(), 1],
    "bleu": _bleu_counts,
    "rouge": _rouge,
    "cosine": _cosine,
}


class Scores:
    def __init__(self, metric: Metric, wanted: Sequence[Any], got: Sequence[Any]) -> None:
        self.metric = metric
        self.sign = -1 if metric in ("wer", "cer") else 1
        self._counts = np.array([_COUNTS[metric](*pair) for pair in zip(wanted, got, strict=True)], float)
        self.value = round(self._score(self._counts), 6)

    def _score(self, counts: np.ndarray) -> float:
        sums = counts.sum(0)
        return _bleu(sums) if self.metric == "bleu" else float(sums[0] / max(sums[1], 1))

    def against(self, other: Scores) -> dict[str, Any]:
        """The difference, with a 95% interval from resampling the samples that both share.

        On few samples that interval is too narrow, so a paired permutation test has to agree with it.
        """
        ours, theirs = self._counts, other._counts
        rng = np.random.default_rng(0)
        draws = rng.integers(len(ours), size=(_RESAMPLES, len(ours)))
        swaps = rng.random((_RESAMPLES, len(ours), 1)) < 0.5
        low, high = np.percentile([self._score(ours[rows]) - self._score(theirs[rows]) for rows in draws], [2.5, 97.5])
        apart = self._score(ours) - self._score(theirs)
        shuffled = ((np.where(swap, theirs, ours), np.where(swap, ours, theirs)) for swap in swaps)
        by_chance = [self._score(first) - self._score(second) for first, second in shuffled]
        p = float(np.mean(np.abs(by_chance) >= abs(apart) - 1e-12))
        return {
            "difference": round(apart, 6),
            "interval": [round(float(low), 6), round(float(high), 6)],
            "p": p,
            "verdict": "noise" if low <= 0 <= high or p >= 0.05 else "better" if self.sign * apart > 0 else "worse",
        }
