"""Transcribe files of any length, in batches that span windows and files, and format the transcripts."""

import html
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.tasks.speech import audio
from olivepress.tasks.speech.decoding import SECONDS_PER_TIMESTAMP, Attempt, Language, Listener, decode

_BATCHES_AHEAD = 6
_SHORTEST_HALVED = 4.0
_SHORTEST_PROGRESS = 1.0
# What is left of a window is heard again if it is this long: when the model broke off, and when it claimed to be done.
_REST_IF_UNFINISHED = 0.3
_REST_IF_FINISHED = 3.0
_QUIET_SHARE = 0.01


@dataclass
class Segment:
    start: float
    end: float
    text: str


@dataclass
class Transcript:
    audio: str
    text: str = ""
    language: str | None = None
    """None if none was given and no speech was heard."""
    seconds: float = 0.0
    segments: list[Segment] = field(default_factory=list)
    """Phrases with timestamps; without, a clip of up to 30 seconds is one segment."""


@dataclass
class _File:
    transcript: Transcript
    language: Language
    is_read: bool = False


@dataclass(kw_only=True)
class _FileAttempt(Attempt):
    transcript: Transcript

    def again(self, window: audio.Window) -> _FileAttempt:
        return _FileAttempt(window, self.language, self.translate, self.timestamps, transcript=self.transcript)


@dataclass
class Transcriber:
    model: Listener
    translate: bool = False
    timestamps: bool = False
    batch_size: int | None = None
    retries: int = field(default=0, init=False)
    """Windows that looped or ran out of tokens."""

    def transcribe(self, paths: Sequence[Path], languages: Sequence[str | None]) -> Iterator[Transcript]:
        """In the order given. Every file is opened before the first is transcribed."""
        if self.translate and not self.model.tokens.can_translate:
            raise UsageError("This model cannot translate.")
        files = [
            _File(Transcript(str(path)), Language(self.model.tokens.language_code(language)))
            for path, language in zip(paths, languages, strict=True)
        ]
        for path in paths:
            audio.require_audio(path)
        damaged: list[OlivepressError] = []
        waiting = self._attempts(files, damaged)
        done = 0
        while pool := list(itertools.islice(waiting, _BATCHES_AHEAD * self._batch)):
            self._hear(pool)
            while done < len(files) and files[done].is_read:
                yield self._finished(files[done])
                done += 1
        yield from (self._finished(file) for file in files[done:] if file.is_read)
        if damaged:
            raise damaged[0]

    def timed(self, paths: Sequence[Path], languages: Sequence[str | None]) -> tuple[list[Transcript], float]:
        """The transcripts, and the seconds of audio done in a second."""
        start = time.perf_counter()
        transcripts = list(self.transcribe(paths, languages))
        return transcripts, sum(transcript.seconds for transcript in transcripts) / (time.perf_counter() - start)

    @property
    def _batch(self) -> int:
        return self.batch_size or self.model.batch_size

    def _attempts(self, files: Iterable[_File], damaged: list[OlivepressError]) -> Iterator[_FileAttempt]:
        """A file that turns out to be damaged ends the list, and those before it are still finished."""
        for file in files:
            try:
                windows = audio.windows(Path(file.transcript.audio))
                opening = list(itertools.islice(windows, 2))
                for window in itertools.chain(opening, windows):
                    file.transcript.seconds = round(window.start + window.seconds, 2)
                    # Timestamps also show whether the model got to the end of a window.
                    timestamps = self.timestamps or len(opening) > 1
                    yield _FileAttempt(window, file.language, self.translate, timestamps, transcript=file.transcript)
            except OlivepressError as error:
                damaged.append(error)
                return
            file.is_read = True

    def _hear(self, pool: list[_FileAttempt]) -> None:
        def priority(attempt: Attempt) -> tuple[float, float]:
            # First windows first, since they decide the language. Then by length, since a batch costs its longest.
            return attempt.window.start if attempt.language.code is None else 0, attempt.window.seconds

        while pool := sorted((attempt for attempt in pool if not attempt.window.is_silent), key=priority):
            for batch in itertools.batched(pool, self._batch, strict=False):
                decode(self.model, batch)
            pool = [retry for attempt in pool for retry in self._take(attempt)]

    def _take(self, attempt: _FileAttempt) -> list[_FileAttempt]:
        """Add what was heard to the transcript. Returns what has to be heard again."""
        window = attempt.window
        if not attempt.has_speech:
            return []
        if attempt.ended_by != "end token":
            self.retries += 1
            if window.seconds >= _SHORTEST_HALVED:
                # In halves, a loop rarely comes back, and words that are really said twice are kept.
                third = len(window.samples) // 3
                return list(map(attempt.again, window.split_at_pause(third, 2 * third)))
        closed, unclosed, is_finished = self._segments(attempt)
        heard = closed[-1].end - window.start if closed else 0
        rest = window.split(round(heard * audio.RATE))[1]
        shortest = _REST_IF_FINISHED if is_finished else _REST_IF_UNFINISHED
        is_missed = heard >= _SHORTEST_PROGRESS and rest.seconds >= shortest
        is_missed = is_missed and rest.loudness > _QUIET_SHARE * window.loudness
        segments = closed if is_missed else [*closed, unclosed]
        attempt.transcript.segments += [segment for segment in segments if segment.text.strip()]
        return [attempt.again(rest)] if is_missed else []

    def _segments(self, attempt: Attempt) -> tuple[list[Segment], Segment, bool]:
        """Those between two timestamps, the one that has no end, and whether the model said that it was done."""
        window = attempt.window
        first_timestamp = self.model.tokens.first_timestamp
        start, end = window.start, window.start + window.seconds
        closed = []
        words = []
        is_open = False
        for token in attempt.written:
            if token < first_timestamp:
                words.append(token)
                continue
            moment = min(end, window.start + (token - first_timestamp) * SECONDS_PER_TIMESTAMP)
            if is_open:
                closed.append(Segment(start, moment, self.model.text(words)))
            start = moment
            words = []
            is_open = not is_open
        return closed, Segment(start, end, self.model.text(words)), not is_open

    def _finished(self, file: _File) -> Transcript:
        segments = sorted(file.transcript.segments, key=lambda segment: segment.start)
        timed = [Segment(round(segment.start, 2), round(segment.end, 2), segment.text.strip()) for segment in segments]
        # The model starts a segment with a space in the languages that use spaces.
        text = " ".join("".join(segment.text for segment in segments).split())
        return replace(file.transcript, text=text, language=file.language.code, segments=timed)


def _span(segment: Segment, separator: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{separator}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"


def _line(segment: Segment) -> str:
    """A blank line would end the cue, and an arrow would start one."""
    return " ".join(segment.text.replace("-->", "→").split())


def as_timed_text(transcript: Transcript) -> str:
    return "".join(f"[{_span(segment, '.')}] {_line(segment)}\n" for segment in transcript.segments)


def as_srt(transcript: Transcript) -> str:
    numbered = enumerate(transcript.segments, 1)
    return "".join(f"{number}\n{_span(segment, ',')}\n{_line(segment)}\n\n" for number, segment in numbered)


def as_vtt(transcript: Transcript) -> str:
    cues = (f"{_span(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n" for segment in transcript.segments)
    return f"WEBVTT\n\n{''.join(cues)}"


FORMATS: dict[str, Callable[[Transcript], str]] = {
    "text": lambda transcript: f"{transcript.text}\n",
    "json": lambda transcript: f"{json.dumps(asdict(transcript))}\n",
    "srt": as_srt,
    "vtt": as_vtt,
}
