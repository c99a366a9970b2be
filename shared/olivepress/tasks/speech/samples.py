"""Users' speech samples: a folder of audio, or JSON Lines of {"audio", "text"}."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olivepress.basics.files import key_of, remembered_digest
from olivepress.basics.samples import fields_of, file_beside, read_rows

AUDIO_SUFFIXES = {
    *(".aac", ".aif", ".aiff", ".amr", ".caf", ".flac", ".m4a", ".mka", ".mp3"),
    *(".mp4", ".oga", ".ogg", ".opus", ".wav", ".webm", ".wma"),
}
# The built-in clips are synthetic; see docs/speech.md.
CALIBRATION = Path(__file__).parent / "clips/calibration.jsonl"
HELD_OUT = Path(__file__).parent / "clips/held_out.jsonl"


@dataclass(frozen=True)
class Clip:
    audio: Path
    text: str | None = None
    language: str | None = None


def read_clips(path: Path) -> list[Clip]:
    return read_rows(path, _parse, "audio", AUDIO_SUFFIXES)


def _parse(folder: Path, row: Any) -> Clip:
    fields = fields_of(row)
    audio, text, language = (fields.get(key) for key in ("audio", "text", "language"))
    if not (isinstance(audio, str) and isinstance(text, str | None) and isinstance(language, str | None)):
        raise ValueError(f'needs "audio" (a path), and may have "text" and "language". Its keys are {list(row)}.')
    return Clip(file_beside(folder, audio, "audio"), text, language or None)


def digest(clips: Sequence[Clip]) -> str:
    """Of all that calibration takes from the clips."""
    return key_of([(remembered_digest(clip.audio), clip.language) for clip in clips])
