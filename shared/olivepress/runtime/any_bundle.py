"""Open a bundle of any kind."""

from pathlib import Path
from typing import Any

from olivepress.bundle import plain
from olivepress.runtime import sessions


def open_bundle(bundle: Path, provider: str | None, threads: int | None) -> Any:
    """It has a `provider`."""
    task = plain.task_of(bundle)
    if task == "speech":
        from olivepress.runtime.listeners import open_listener

        return open_listener(bundle, provider, threads)
    if task in ("text", "vision"):
        from olivepress.runtime.text import open_text

        return open_text(bundle, provider, threads)
    from olivepress.runtime.classifier import Classifier
    from olivepress.runtime.seq2seq import Seq2SeqBundle

    return (Classifier if task == "image" else Seq2SeqBundle)(bundle, sessions.device_for(bundle, provider), threads)
