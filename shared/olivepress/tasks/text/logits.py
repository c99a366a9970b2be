"""The source's logits and attention keys on the probes, and a bundle's distance from them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from olivepress.basics.checks import Check
from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import track
from olivepress.basics.samples import Sample
from olivepress.checks import reference
from olivepress.checks.fidelity import Distance, distance_of, parity_check
from olivepress.tasks.text.model import TextModel
from olivepress.tasks.text.samples import cut_samples, held_out

LONG_PROMPT = 1500
_LATE_POSITIONS = 32
_WINDOW = 256
_WINDOWS = 8
# Relative errors of attention keys. Rounding to 4 bits gives about 0.1, unrelated vectors 1.4.
_KEYS_ALIKE, _KEYS_UNLIKE = 0.35, 0.7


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
    keys: list[np.ndarray]
    """The attention keys of the first early passage in each layer, [heads, positions, size]."""


def record_logits(
    checkpoint: Path, samples: Sequence[Sample] | None = None, window: int = _WINDOW, layers: int | None = None
) -> Expectations:
    tokenizer = reference.load_tokenizer(checkpoint)
    model = reference.load_exact(checkpoint, layers)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", LONG_PROMPT)
    if samples is None:
        samples = [sample if tokenizer.chat_template else _as_text(sample) for sample in held_out()]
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
    with torch.inference_mode():
        cache = model(torch.tensor([early[0].ids]), use_cache=True, logits_to_keep=1).get("cache")
    keys: list[Any] = [getattr(layer, "keys", None) for layer in getattr(cache, "layers", [])]
    whole = itertools.takewhile(lambda key: key is not None and key.ndim == 4, keys)
    late = passage(long, max(0, len(long) - _LATE_POSITIONS))
    return Expectations(early, late, [key[0].float().numpy() for key in whole])


def _as_text(sample: Sample) -> str:
    return sample if isinstance(sample, str) else "\n\n".join(turn["content"] for turn in sample)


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
    ids = expected.early[0].ids
    decoder = model.config["model"]["decoder"]
    pattern = decoder.get("outputs", {}).get("present_key_names")
    if pattern is None or "sliding_window" in decoder:
        return []
    generator = model.greedy(len(ids) + 1)
    next(model.logits_from(generator, ids, len(ids) - 1))
    errors = []
    for layer, want in enumerate(expected.keys[: decoder["num_hidden_layers"]]):
        # For a sliding window, transformers keeps only the last positions.
        got = generator.get_output(pattern % layer)[0, :, len(ids) - want.shape[1] : len(ids)]
        if got.shape != want.shape or got.dtype.kind != "f":
            return []
        errors.append(np.linalg.norm(got - want, axis=(0, 2)) / np.linalg.norm(want, axis=(0, 2)))
    return errors
