"""Choose windows with sound from users' clips."""

import itertools
import random
from collections.abc import Iterator, Sequence

from olivepress.basics.clips import Clip
from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import track
from olivepress.runtime import audio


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
