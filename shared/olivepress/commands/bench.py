"""Time bundles side by side."""

import statistics
from pathlib import Path
from typing import Any

from olivepress.basics.progress import logged, track


def bench(
    *bundles: str | Path, threads: int | None = None, rounds: int = 5, provider: str | None = None
) -> list[dict[str, Any]]:
    """Size, memory and speed of each bundle. They take turns, so a busy machine slows all of them alike."""
    from olivepress.bundle import contents
    from olivepress.runtime import footprint, providers
    from olivepress.runtime.text import TextModel

    paths, threads = list(map(Path, bundles)), threads or providers.default_threads()
    with logged("bench"):
        models = [TextModel(path, providers.load_best(path, provider, threads)) for path in paths]
        rates = [[model.token_rates() for model in models] for _ in track(range(rounds), "Timing")]
        return [
            {
                "bundle": str(path),
                "megabytes": round(contents.megabytes(path), 1),
                **footprint.measure(path, model.provider, threads),
                "prefill_tokens_per_second": round(statistics.median(prefill for prefill, _ in own), 1),
                "decode_tokens_per_second": round(statistics.median(decode for _, decode in own), 1),
                "provider": model.provider,
                "threads": threads,
            }
            for path, model, own in zip(paths, models, zip(*rates, strict=True), strict=True)
        ]
