"""Compare a bundle's logits and attention keys with the source's."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from olivepress.basics.checks import Check
from olivepress.basics.progress import track
from olivepress.methods.expectations import Expectations, Passage
from olivepress.runtime.text import TextModel

# The largest logit difference that float32 rounding explains, in standard deviations of the logits.
_PARITY = 2e-3
# Relative errors of attention keys. Rounding to 4 bits gives about 0.1, unrelated vectors 1.4.
_KEYS_ALIKE, _KEYS_UNLIKE = 0.35, 0.7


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


def distance(model: TextModel, passages: Sequence[Passage], title: str, limit: int | None = None) -> Distance:
    steps = [(passage, row) for passage in passages for row in range(len(passage.logits))][:limit]

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for passage, row in track(steps, title):
            if row == 0:
                logits = model.logits_from(model.greedy(len(passage.ids) + 1), passage.ids, passage.first)
            yield passage.logits[row], next(logits)

    return distance_of(pairs())


def distance_of(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> Distance:
    """From the source's logits and the bundle's, a position at a time."""
    found = []
    for want, padded in pairs:
        got = padded[: len(want)]
        if len(got) < len(want) or not np.isfinite(got).all():
            found.append((np.inf, False, np.inf))
            continue
        source, bundle = log_softmax(want), log_softmax(got)
        kl = np.sum(np.exp(source) * (source - bundle))
        found.append((kl, want.argmax() == got.argmax(), np.abs(want - got).max() / want.std()))
    return Distance(*np.array(found, float).T)


def parity_check(name: str, found: Distance, provider: str) -> Check:
    gap = found.largest_gap.max()
    detail = f"logits differ from PyTorch's by up to {gap:.1e} of their spread (limit {_PARITY:.0e})"
    return Check(name, bool(gap <= _PARITY), detail, provider)


def export_checks(model: TextModel, expected: Expectations) -> list[Check]:
    """An unquantized graph must match PyTorch to within rounding."""
    early, late = (
        distance(model, expected.early, "Checking the export"),
        distance(model, [expected.late], "Checking the export on a long prompt"),
    )
    return [
        parity_check("export parity at short positions", early, model.provider),
        parity_check(f"export parity at position {len(expected.late.ids)}", late, model.provider),
    ]


def kl_check(name: str, found: Distance, max_kl: float, provider: str) -> Check:
    kl = found.kl.mean()
    if not np.isfinite(kl):
        return Check(name, False, "the logits are missing, infinite or NaN; does float16 overflow?", provider)
    detail = f"KL {kl:.4f} (limit {max_kl:g}), same top token {found.same_top.mean():.0%}, over {len(found.kl)} tokens"
    return Check(name, bool(kl <= max_kl), detail, provider)


def parity_or_kl_check(found: Distance, max_kl: float | None, provider: str) -> Check:
    if max_kl is None:
        return parity_check("export parity", found, provider)
    return kl_check("fidelity", found, max_kl, provider)


def decoding_check(read: str, words: str) -> Check:
    """For a transcript, once the prompt's ids are known to match."""
    if read.split() != words.split() and "\ufffd" not in words:
        return Check("tokens", False, f"GenAI decodes {words[:80]!r} as {read[:80]!r}")
    return Check("tokens", True, "GenAI encodes the prompt and decodes a transcript as transformers does")


def key_checks(model: TextModel, expected: Expectations) -> list[Check]:
    """Attention keys show which layer goes wrong, and whether it goes wrong with position.

    An exporter may lay keys out in its own way. Then they say nothing, and KL alone decides.
    """
    errors = _key_errors(model, expected)
    if not errors or len(errors[0]) < 32 or not errors[0][0] < _KEYS_ALIKE:
        return []
    # The first layer's keys depend on token and position alone, and position 0 is not rotated at all.
    early, late = np.median(errors[0][:4]), np.median(errors[0][-16:])
    detail = f"first-layer keys are off by {early:.0%} at the start and {late:.0%} at position {len(errors[0])}"
    rope_holds = bool(late <= 2 * early + 0.03)
    hint = "" if rope_holds else "; the RoPE base or scaling is wrong"
    checks = [Check("position encoding", rope_holds, detail + hint, model.provider)]
    if rope_holds:
        by_layer = [float(np.median(error)) for error in errors]
        wrong = next((layer for layer, error in enumerate(by_layer) if not error < _KEYS_UNLIKE), None)
        detail = f"attention keys are within {max(by_layer):.0%} of the source's in all {len(errors)} layers"
        if wrong is not None:
            detail = f"keys are off by {by_layer[wrong]:.0%} in layer {wrong}; weights there or just before are wrong"
        checks.append(Check("weights", wrong is None, detail, model.provider))
    return checks


def _key_errors(model: TextModel, expected: Expectations) -> list[np.ndarray]:
    """Relative error by layer and position."""
    ids, decoder = expected.early[0].ids, model.config["model"]["decoder"]
    pattern = decoder.get("outputs", {}).get("present_key_names")
    if pattern is None or "sliding_window" in decoder:
        return []
    generator = model.greedy(len(ids) + 1)
    next(model.logits_from(generator, ids, len(ids) - 1))
    errors = []
    for layer, want in zip(itertools.count(), expected.keys[: decoder["num_hidden_layers"]]):
        # For a sliding window, transformers keeps only the last positions.
        got = generator.get_output(pattern % layer)[0, :, len(ids) - want.shape[1] : len(ids)]
        if got.shape != want.shape or got.dtype.kind != "f":
            return []
        errors.append(np.linalg.norm(got - want, axis=(0, 2)) / np.linalg.norm(want, axis=(0, 2)))
    return errors
