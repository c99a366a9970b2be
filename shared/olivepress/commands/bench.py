"""Time bundles side by side."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from olivepress.basics.clips import read_clips
from olivepress.basics.errors import UsageError
from olivepress.basics.progress import logged, track
from olivepress.bundle import genai_config


def bench(
    *bundles: str | Path, threads: int | None = None, rounds: int = 5, provider: str | None = None
) -> list[dict[str, Any]]:
    """Size, memory and speed of each bundle. They take turns, so a busy machine slows all of them alike."""
    from olivepress.bundle import contents
    from olivepress.runtime import footprint, providers

    paths, threads = list(map(Path, bundles)), threads or providers.default_threads()
    if len({genai_config.is_speech(path) for path in paths}) > 1:
        raise UsageError("Text and speech bundles have no speed in common. Time them apart.")
    with logged("bench"):
        models = [providers.load_best(path, provider, threads) for path in paths]
        timers = list(map(_timer, paths, models))
        rates = [[timer() for timer in timers] for _ in track(range(rounds), "Timing")]
        return [
            {
                "bundle": str(path),
                "megabytes": round(contents.megabytes(path), 1),
                **footprint.measure(path, model.device_type.lower(), threads),
                **{name: round(statistics.median(rate[name] for rate in own), 1) for name in own[0]},
                "provider": model.device_type.lower(),
                "threads": threads,
            }
            for path, model, own in zip(paths, models, zip(*rates, strict=True), strict=True)
        ]


def _timer(bundle: Path, loaded: Any) -> Callable[[], dict[str, float]]:
    from olivepress.methods.speech import HELD_OUT
    from olivepress.runtime.listeners import open_listener
    from olivepress.runtime.text import TextModel
    from olivepress.runtime.transcriber import Transcriber

    if not genai_config.is_speech(bundle):
        text, names = TextModel(bundle, loaded), ("prefill_tokens_per_second", "decode_tokens_per_second")
        return lambda: dict(zip(names, text.token_rates(), strict=True))
    transcriber = Transcriber(open_listener(bundle, loaded), batch_size=1)
    clips = [clip.audio for clip in read_clips(HELD_OUT)]
    return lambda: {"audio_seconds_per_second": transcriber.timed(clips, ["en"] * len(clips))[1]}
