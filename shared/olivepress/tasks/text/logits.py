"""The source's logits on the probes, and a bundle's distance from them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from olivepress.basics.checks import Check
from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import track
from olivepress.basics.samples import Sample
from olivepress.checks import reference
from olivepress.checks.fidelity import Distance, distance_of, parity_check
from olivepress.tasks.text.model import TextModel
from olivepress.tasks.text.samples import cut_samples, for_tokenizer, held_out

LONG_PROMPT = 1500
_LATE_POSITIONS = 32
_WINDOW = 256
_WINDOWS = 8


@dataclass
class Passage:
    ids: list[int]
    first: int
    logits: np.ndarray
    """One row for each position from `first` on."""


@dataclass
class Expectations:
    early: list[Passage]
    late: Passage


def record_logits(
    checkpoint: Path,
    samples: Sequence[Sample] | None = None,
    window: int = _WINDOW,
    layers: int | None = None,
    model: Any = None,
) -> Expectations:
    """`model` is the checkpoint's, if it is loaded already."""
    tokenizer = reference.load_tokenizer(checkpoint)
    model = model or reference.load_exact(checkpoint, layers)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", LONG_PROMPT)
    if samples is None:
        samples = for_tokenizer(held_out(), tokenizer)
    pieces = cut_samples(samples, 8 * _WINDOW)
    chosen = pieces[:: max(1, len(pieces) // _WINDOWS)][:_WINDOWS]
    encoded = (reference.encode(tokenizer, piece) for piece in chosen)
    texts = [ids for ids in encoded if len(ids) > 1]
    if not texts:
        raise OlivepressError("The samples are too short to measure anything.")

    def passage(ids: list[int], first: int) -> Passage:
        return Passage(ids, first, reference.logits_at(model, ids, range(first, len(ids))))

    long = list(itertools.islice(itertools.cycle(itertools.chain(*texts)), min(LONG_PROMPT, context - 2)))
    early = [passage(ids[: min(window, context - 2)], 0) for ids in texts]
    return Expectations(early, passage(long, max(0, len(long) - _LATE_POSITIONS)))


def distance(model: TextModel, passages: Sequence[Passage], title: str, limit: int | None = None) -> Distance:
    steps = [(passage, row) for passage in passages for row in range(len(passage.logits))][:limit]

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for passage, row in track(steps, title):
            if row == 0:
                logits = model.logits_from(model.greedy(len(passage.ids) + 1), passage.ids, passage.first)
            yield passage.logits[row], next(logits)

    return distance_of(pairs())


def export_checks(model: TextModel, expected: Expectations) -> list[Check]:
    """An unquantized graph must match PyTorch to within rounding."""
    early = distance(model, expected.early, "Checking the export")
    late = distance(model, [expected.late], "Checking the export on a long prompt")
    return [
        parity_check("export parity at short positions", early, model.provider),
        parity_check(f"export parity at position {len(expected.late.ids)}", late, model.provider),
    ]
