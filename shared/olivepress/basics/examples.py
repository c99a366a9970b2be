"""Users' samples for plain ONNX models: JSON Lines of one input each, with or without the right output."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError
from olivepress.basics.samples import fields_of, file_beside, parse_lines, read_sample_text, visible_files

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_INPUTS = ("input", "input_prompt", "prompt", "audio", "image", "tensors")
_REFERENCES = ("ground_truth", "reference", "label", "text")


@dataclass(frozen=True)
class Example:
    """Has one of the first four."""

    input: Any = None
    """Text, or nested lists of numbers, or such lists by the names of a graph's inputs."""
    audio: Path | None = None
    image: Path | None = None
    tensors: Path | None = None
    """A .npz file with an array for each input."""
    reference: str | None = None
    language: str | None = None

    @property
    def file(self) -> Path | None:
        return self.audio or self.image or self.tensors


def read_examples(path: Path) -> list[Example]:
    """Also from a folder of images, or from one."""
    if not path.is_dir() and not (path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES):
        return parse_lines(path, read_sample_text(path), partial(_parse, path.absolute().parent))
    files = visible_files(path) if path.is_dir() else [path.absolute()]
    if not (examples := [Example(image=file) for file in files if file.suffix.lower() in IMAGE_SUFFIXES]):
        raise UsageError(f"{path} holds no images ({' '.join(sorted(IMAGE_SUFFIXES))}).")
    return examples


def _parse(folder: Path, row: Any) -> Example:
    fields = fields_of(row)
    given = [key for key in _INPUTS if key in fields]
    if not given or any(fields[key] != fields[given[0]] for key in given):
        raise ValueError(f"needs exactly one of {', '.join(_INPUTS)}. Its keys are {list(row)}.")
    reference = next((fields[key] for key in _REFERENCES if key in fields), None)
    if not isinstance(reference, str | int | None) or not isinstance(fields.get("language"), str | None):
        raise ValueError("a reference or a label must be a string or a whole number, and a language a string.")
    kind, rest = (
        given[0],
        {"reference": None if reference is None else str(reference), "language": fields.get("language")},
    )
    if kind in _INPUTS[:3]:
        return Example(fields[kind], **rest)  # type: ignore[arg-type]
    return Example(**{kind: file_beside(folder, str(fields[kind]), kind)}, **rest)  # type: ignore[arg-type]
