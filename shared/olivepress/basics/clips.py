"""Users' speech samples: a folder of audio, or JSON Lines of {"audio", "text"}."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError
from olivepress.basics.files import key_of, remembered_digest
from olivepress.basics.samples import fields_of, file_beside, parse_lines, read_sample_text, visible_files

AUDIO_SUFFIXES = {
    *(".aac", ".aif", ".aiff", ".amr", ".caf", ".flac", ".m4a", ".mka", ".mp3"),
    *(".mp4", ".oga", ".ogg", ".opus", ".wav", ".webm", ".wma"),
}


@dataclass(frozen=True)
class Clip:
    audio: Path
    text: str | None = None
    language: str | None = None


def read_clips(path: Path) -> list[Clip]:
    if path.suffix.lower() in AUDIO_SUFFIXES and path.is_file():
        return [Clip(path.absolute())]
    if not path.is_dir():
        return parse_lines(path, read_sample_text(path), partial(_parse, path.absolute().parent))
    clips = [Clip(file) for file in visible_files(path) if file.suffix.lower() in AUDIO_SUFFIXES]
    if not clips:
        raise UsageError(f"{path} holds no audio files ({' '.join(sorted(AUDIO_SUFFIXES))}).")
    return clips


def _parse(folder: Path, row: Any) -> Clip:
    fields = fields_of(row)
    audio, text, language = (fields.get(key) for key in ("audio", "text", "language"))
    if not (isinstance(audio, str) and isinstance(text, str | None) and isinstance(language, str | None)):
        raise ValueError(f'needs "audio" (a path), and may have "text" and "language". Its keys are {list(row)}.')
    return Clip(file_beside(folder, audio, "audio"), text, language or None)


def digest(clips: Sequence[Clip]) -> str:
    """Of all that calibration takes from the clips."""
    return key_of([(remembered_digest(clip.audio), clip.language) for clip in clips])
