"""Time bundles side by side."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError
from olivepress.basics.progress import logged, track
from olivepress.commands.bundles import found_bundle, source_of_bundle, unseen_samples
from olivepress.interfaces import registry
from olivepress.interfaces.sources import checkpoint_of
from olivepress.interfaces.task import Task
from olivepress.publishing.fetch import local_bundle

_QUALITY = ("kl", "accuracy", "source_accuracy", "top1_agreement", "wer", "source_wer", "bleu", "source_bleu")


def bench(
    *bundles: str | Path,
    threads: int | None = None,
    rounds: int = 5,
    provider: str | None = None,
    recipe: str | Path | None = None,
    model: str | Path | None = None,
    samples: str | Path | None = None,
) -> list[dict[str, Any]]:
    """Size, memory and speed of each bundle. They take turns, so a busy machine slows all of them alike.

    With `model`, their source, each also gets its KL and accuracy.
    """
    from olivepress.bundle import contents
    from olivepress.checks import footprint
    from olivepress.runtime import sessions

    if samples is not None and model is None:
        raise UsageError("--samples needs --model, the source to compare with.")
    threads = threads or sessions.default_threads()
    rows: list[dict[str, Any]] = []
    loaded: list[tuple[Task, Any]] = []
    with logged("bench"):
        qualities = _qualities(bundles, model, samples, provider, recipe) if model else [{}] * len(bundles)
        for bundle, quality in zip(bundles, qualities, strict=True):
            with found_bundle(bundle, provider, recipe) as (folder, family):
                if loaded and family.task.rate_names != loaded[0][0].rate_names:
                    raise UsageError(f"{bundles[0]} and {bundle} have no speed in common. Time them apart.")
                opened = family.open(folder, provider, threads)
                loaded.append((family.task, opened))
                size = {"bundle": str(folder), "megabytes": round(contents.megabytes(folder), 1)}
                rows.append(size | quality | footprint.measure(folder, opened.provider, threads))
        timings = [[task.rates(opened) for task, opened in loaded] for _ in track(range(rounds), "Timing")]
    for row, (task, opened), its_timings in zip(rows, loaded, zip(*timings, strict=True), strict=True):
        medians = (round(statistics.median(rates), 1) for rates in zip(*its_timings, strict=True))
        row |= dict(zip(task.rate_names, medians, strict=True)) | {"provider": opened.provider, "threads": threads}
    return rows


def _qualities(
    bundles: Sequence[str | Path],
    model: str | Path,
    samples: str | Path | None,
    provider: str | None,
    recipe: str | Path | None,
) -> list[dict[str, Any]]:
    """The source runs once for all of them."""
    folders = [local_bundle(bundle, provider) for bundle in bundles]
    with found_bundle(folders[0], provider, recipe) as (first, family):
        if any(type(registry.family_of_bundle(folder)) is not type(family) for folder in folders):
            raise UsageError("With --model, all bundles must be of that one source.")
        rows = unseen_samples(folders, family.task, samples)
        proof = family.task.proof(family, first, checkpoint_of(source_of_bundle(first, model)), math.inf, rows)
        proof.record_source()
        qualities = []
        for folder in folders:
            proof.bundle = folder
            figures = proof.judge(provider).figures
            qualities.append({name: figures[name] for name in _QUALITY if name in figures})
    return qualities
