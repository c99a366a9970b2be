"""A transcript, and the formats that it is written in."""

import html
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field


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
    return "".join(f"{at}\n{_span(s, ',')}\n{_line(s)}\n\n" for at, s in enumerate(transcript.segments, 1))


def as_vtt(transcript: Transcript) -> str:
    cues = (f"{_span(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n" for segment in transcript.segments)
    return f"WEBVTT\n\n{''.join(cues)}"


FORMATS: dict[str, Callable[[Transcript], str]] = {
    "text": lambda transcript: f"{transcript.text}\n",
    "json": lambda transcript: f"{json.dumps(asdict(transcript))}\n",
    "srt": as_srt,
    "vtt": as_vtt,
}
