"""Time bundles side by side."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from olivepress.basics.clips import read_clips
from olivepress.basics.errors import UsageError
from olivepress.basics.progress import logged, track
from olivepress.bundle import plain
from olivepress.publishing.fetch import local_bundle


def bench(
    *bundles: str | Path, threads: int | None = None, rounds: int = 5, provider: str | None = None
) -> list[dict[str, Any]]:
    """Size, memory and speed of each bundle. They take turns, so a busy machine slows all of them alike."""
    from olivepress.bundle import contents
    from olivepress.runtime import footprint, sessions
    from olivepress.runtime.any_bundle import open_bundle

    paths, threads = [local_bundle(own, provider) for own in bundles], threads or sessions.default_threads()
    if len({task if (task := plain.task_of(path)) in ("speech", "image") else "text" for path in paths}) > 1:
        raise UsageError("Text, speech and image bundles have no speed in common. Time them apart.")
    with logged("bench"):
        models = [open_bundle(path, provider, threads) for path in paths]
        timers = list(map(_timer, paths, models, strict=False))
        rates = [[timer() for timer in timers] for _ in track(range(rounds), "Timing")]
        return [
            {
                "bundle": str(path),
                "megabytes": round(contents.megabytes(path), 1),
                **footprint.measure(path, model.provider, threads),
                **{name: round(statistics.median(rate[name] for rate in own), 1) for name in own[0]},
                "provider": model.provider,
                "threads": threads,
            }
            for path, model, own in zip(paths, models, zip(*rates, strict=True), strict=True)
        ]


def _timer(bundle: Path, model: Any) -> Callable[[], dict[str, float]]:
    from olivepress.methods.speech import HELD_OUT
    from olivepress.runtime.transcriber import Transcriber

    if (task := plain.task_of(bundle)) == "image":
        return lambda: {"images_per_second": model.rate()}
    if task != "speech":
        names = ("prefill_tokens_per_second", "decode_tokens_per_second")
        return lambda: dict(zip(names, model.token_rates(), strict=True))
    transcriber, clips = Transcriber(model, batch_size=1), [clip.audio for clip in read_clips(HELD_OUT)]
    return lambda: {"audio_seconds_per_second": transcriber.timed(clips, ["en"] * len(clips))[1]}
