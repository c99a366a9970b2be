"""Time bundles side by side."""

import statistics
from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError
from olivepress.basics.progress import logged, track
from olivepress.commands.bundles import found_bundle
from olivepress.interfaces.task import Task


def bench(
    *bundles: str | Path,
    threads: int | None = None,
    rounds: int = 5,
    provider: str | None = None,
    recipe: str | Path | None = None,
) -> list[dict[str, Any]]:
    """Size, memory and speed of each bundle. They take turns, so a busy machine slows all of them alike."""
    from olivepress.bundle import contents
    from olivepress.checks import footprint
    from olivepress.runtime import sessions

    threads = threads or sessions.default_threads()
    rows: list[dict[str, Any]] = []
    loaded: list[tuple[Task, Any]] = []
    with logged("bench"):
        for bundle in bundles:
            with found_bundle(bundle, provider, recipe) as (folder, family):
                if loaded and family.task.rate_names != loaded[0][0].rate_names:
                    raise UsageError(f"{bundles[0]} and {bundle} have no speed in common. Time them apart.")
                model = family.open(folder, provider, threads)
                loaded.append((family.task, model))
                size = {"bundle": str(folder), "megabytes": round(contents.megabytes(folder), 1)}
                rows.append(size | footprint.measure(folder, model.provider, threads))
        timings = [[task.rates(model) for task, model in loaded] for _ in track(range(rounds), "Timing")]
    for row, (task, model), its_timings in zip(rows, loaded, zip(*timings, strict=True), strict=True):
        medians = (round(statistics.median(rates), 1) for rates in zip(*its_timings, strict=True))
        row |= dict(zip(task.rate_names, medians, strict=True)) | {"provider": model.provider, "threads": threads}
    return rows
