"""Read audio of any format, rate and length as windows of 16 kHz mono, cut where it is quietest."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np

from olivepress.basics.errors import OlivepressError, UsageError

RATE = 16000
WINDOW = 30 * RATE
LONGEST_HOURS = 24
_HOP = RATE // 100
# A pause between phrases is longer than the closure of a consonant inside a word.
_PAUSE_HOPS = 25
_SILENCE = 1e-4


@dataclass
class Window:
    samples: np.ndarray
    start: float
    """In seconds from the start of the file."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / RATE

    @property
    def is_silent(self) -> bool:
        return not len(self.samples) or bool(np.ptp(self.samples) < _SILENCE)

    @property
    def loudness(self) -> float:
        """The power of its loudest moment."""
        return float(_power(self.samples).max(initial=0))

    def split(self, sample: int) -> tuple[Window, Window]:
        return Window(self.samples[:sample], self.start), Window(self.samples[sample:], self.start + sample / RATE)

    def split_at_pause(self, earliest: int, latest: int) -> tuple[Window, Window]:
        power = _power(self.samples[earliest:latest])
        # The last of equals, so that silence is not cut into more windows than needed.
        quietest = len(power) - 1 - int(power[::-1].argmin())
        return self.split(earliest + (quietest + _PAUSE_HOPS // 2) * _HOP)


def _power(samples: np.ndarray) -> np.ndarray:
    hops = samples[: len(samples) // _HOP * _HOP].reshape(-1, _HOP).var(1)
    return np.convolve(hops, np.full(_PAUSE_HOPS, 1 / _PAUSE_HOPS), "valid") if len(hops) else hops


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise UsageError(f"There is no audio file {path}.")
    try:
        # As an open file and with no protocols, so that neither its name nor a playlist in it can open anything else.
        with path.open("rb") as file, av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
            if not container.streams.audio:
                raise OlivepressError(f"{path} has no audio track.")
            if (container.duration or 0) > LONGEST_HOURS * 3600 * av.time_base:
                raise UsageError(f"{path} is longer than {LONGEST_HOURS} hours. Cut it into parts.")
            yield container
    except (av.FFmpegError, OSError) as error:
        raise OlivepressError(f"{path} cannot be read as audio: {error.strerror}.") from None


def require_audio(path: Path) -> None:
    with _opened(path):
        pass


def _chunks(path: Path) -> Iterator[np.ndarray]:
    with _opened(path) as container:
        # Joined recordings may change rate or channels on the way.
        for _, frames in itertools.groupby(_frames(container), _encoding):
            resampler = av.AudioResampler("flt", rate=RATE)
            for frame in frames:
                yield from _mono(resampler.resample(frame))
            yield from _mono(resampler.resample(None))


def _encoding(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _frames(container: Any) -> Iterator[Any]:
    for packet in container.demux(audio=0):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # These have no container, and it is normal for tags to stand between their frames.
            if container.format.name not in ("mp3", "aac"):
                raise


def _mono(frames: list[Any]) -> Iterator[np.ndarray]:
    for frame in frames:
        interleaved = np.frombuffer(frame.planes[0], np.float32, frame.samples * frame.layout.nb_channels)
        yield interleaved.reshape(frame.samples, -1).mean(1)


def windows(path: Path) -> Iterator[Window]:
    """At least one. Together they hold every sample once, and no more than two are in memory."""
    start = 0.0
    held = [np.zeros(0, np.float32)]
    length = 0
    for chunk in _chunks(path):
        if not np.isfinite(chunk).all():
            raise OlivepressError(f"{path} is damaged: it has samples that are not numbers.")
        held.append(chunk)
        length += len(chunk)
        while length > WINDOW:
            # Leave the next window a second at least, which is little enough to go on.
            latest = min(WINDOW, length - RATE)
            first, rest = Window(np.concatenate(held), start).split_at_pause(WINDOW * 2 // 3, latest)
            yield first
            start = rest.start
            held = [rest.samples]
            length = len(rest.samples)
    yield Window(np.concatenate(held), start)
