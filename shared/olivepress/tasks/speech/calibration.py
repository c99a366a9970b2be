"""Windows with sound from clips, and what the source model writes for each."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch

from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import track
from olivepress.interfaces import registry
from olivepress.quantize.program import Tensors, best_device, fast_dtype
from olivepress.tasks.speech import SpeechFamily, audio
from olivepress.tasks.speech.decoding import Attempt, Listener, decode
from olivepress.tasks.speech.samples import CALIBRATION, Clip, digest, read_clips


def _with_sound(clip: Clip) -> Iterator[audio.Window]:
    return (window for window in audio.windows(clip.audio) if not window.is_silent)


def first_windows(clips: Sequence[Clip], languages: Sequence[str | None]) -> Iterator[tuple[audio.Window, str | None]]:
    """One of each clip that has one, with the clip's language."""
    found = [
        (window, own) for clip, own in zip(clips, languages, strict=True) if (window := next(_with_sound(clip), None))
    ]
    if not found:
        raise OlivepressError("The samples hold only silence.")
    return track(found, "Running the source model")


def in_turns(clips: Sequence[Clip], seed: int, count: int) -> list[tuple[Clip, audio.Window]]:
    """The first window of every clip, then the second, and so on, up to `count`."""
    taken: list[tuple[Clip, audio.Window]] = []
    waiting = ((clip, _with_sound(clip)) for clip in random.Random(seed).sample(clips, len(clips)))
    again: list[tuple[Clip, Iterator[audio.Window]]] = []
    for clip, windows in itertools.chain(waiting, again):
        if len(taken) == count:
            break
        if window := next(windows, None):
            taken.append((clip, window))
            again.append((clip, windows))
    return taken


class SpeechSource(Listener, Protocol):
    """A checkpoint in PyTorch."""

    def attempt(self, window: audio.Window, language: str | None, way: int) -> Attempt:
        """Each `way` prompts the model differently."""

    def window(self, attempt: Attempt) -> Tensors:
        """The export's inputs for a finished attempt."""


def load_source(checkpoint: Path, dtype: torch.dtype = torch.float32) -> SpeechSource:
    family = registry.family_of(checkpoint)
    assert isinstance(family, SpeechFamily)
    return family.load_source(checkpoint, dtype)


class SpeechCalibration:
    """The model's own transcripts are used, not the samples' texts: they have its spelling and its timestamps."""

    def __init__(self, checkpoint: Path, samples: Path | None) -> None:
        self.checkpoint, self.clips = checkpoint, read_clips(samples) if samples else []
        self.description = "samples" if samples else "built-in speech"
        self.identity = digest(self.clips)

    def windows(self, count: int, seed: int) -> list[Tensors]:
        """The user's audio comes first, and the built-in speech makes up the count."""
        source = load_source(self.checkpoint, fast_dtype(best_device()))
        own = in_turns(self.clips, seed, count)
        if self.clips and not own:
            raise OlivepressError("The samples hold only silence.")
        pool, attempts = own + in_turns(read_clips(CALIBRATION), seed, count - len(own)), []
        for at in range(count):
            # A clip that comes round again is written in another way.
            (clip, window), way = pool[at % len(pool)], at % len(pool) + at // len(pool)
            is_known = clip in self.clips or (
                source.tokens.is_multilingual and clip.language in source.tokens.languages
            )
            attempts.append(
                source.attempt(window, source.tokens.language_code(clip.language if is_known else None), way)
            )
        return written_windows(source, attempts)


def written_windows(source: SpeechSource, attempts: Sequence[Attempt]) -> list[Tensors]:
    for at in track(range(0, len(attempts), source.batch_size), "Transcribing with the source model"):
        decode(source, attempts[at : at + source.batch_size])
    return list(map(source.window, attempts))
