"""Windows with sound from clips, and what the source model writes for each."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import track
from olivepress.interfaces import registry
from olivepress.quantize.program import Tensors
from olivepress.runtime.processors import best_device, fast_dtype
from olivepress.tasks.speech import SpeechFamily, audio
from olivepress.tasks.speech.decoding import Attempt, Listener, decode
from olivepress.tasks.speech.samples import CALIBRATION, Clip, digest, read_clips


def _with_sound(clip: Clip) -> Iterator[audio.Window]:
    return (window for window in audio.windows(clip.audio) if not window.is_silent)


def first_windows(clips: Sequence[Clip], languages: Sequence[str | None]) -> Iterator[tuple[audio.Window, str | None]]:
    """One of each clip that has one, with the clip's language."""
    firsts = [(next(_with_sound(clip), None), language) for clip, language in zip(clips, languages, strict=True)]
    audible = [(window, language) for window, language in firsts if window]
    if not audible:
        raise OlivepressError("The samples hold only silence.")
    return track(audible, "Running the source model")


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


class SpeechCalibration:
    """The model's own transcripts are used, not the samples' texts: they have its spelling and its timestamps."""

    def __init__(self, checkpoint: Path, samples: Path | None) -> None:
        self.checkpoint = checkpoint
        self.clips = read_clips(samples) if samples else []
        self.description = "samples" if samples else "built-in speech"
        self.identity = digest(self.clips)

    def windows(self, count: int, seed: int) -> list[Tensors]:
        """The user's audio comes first, and the built-in speech makes up the count."""
        family = registry.family_of(self.checkpoint)
        assert isinstance(family, SpeechFamily)
        source = family.load_source(self.checkpoint, fast_dtype(best_device()))
        pool = in_turns(self.clips, seed, count)
        if self.clips and not pool:
            raise OlivepressError("The samples hold only silence.")
        pool += in_turns(read_clips(CALIBRATION), seed, count - len(pool))
        tokens = source.tokens
        attempts = []
        for index in range(count):
            lap, place = divmod(index, len(pool))
            clip, window = pool[place]
            is_known = clip in self.clips or (tokens.is_multilingual and clip.language in tokens.languages)
            language = tokens.language_code(clip.language if is_known else None)
            # A clip that comes round again is written in another way.
            attempts.append(source.attempt(window, language, way=place + lap))
        return written_windows(source, attempts)


def written_windows(source: SpeechSource, attempts: Sequence[Attempt]) -> list[Tensors]:
    for start in track(range(0, len(attempts), source.batch_size), "Transcribing with the source model"):
        decode(source, attempts[start : start + source.batch_size])
    return list(map(source.window, attempts))
