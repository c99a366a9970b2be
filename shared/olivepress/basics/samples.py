"""Users' sample files: JSON Lines, a folder of media, and the rows that any graph takes."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.files import files_in, parse_json, read_text, require_whole_characters

Messages = list[dict[str, str]]
Sample = str | Messages
MAX_BYTES = 200_000_000
CHARACTERS_PER_TOKEN = 64
"""More than any ordinary text has, so a longer text cannot fit and need not be tokenized to know it."""
IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_INPUTS = ("input", "input_prompt", "prompt", "audio", "image", "tensors")
_REFERENCES = ("ground_truth", "reference", "label", "text")


def read_sample_text(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"The samples file {path} does not exist.")
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES // 10**6} MB. A few MB of samples are plenty.")
    text = read_text(path)
    if "\0" in text:
        raise OlivepressError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise OlivepressError(f"{path} holds no samples.")
    return text


def parse_lines[T](path: Path, text: str, parse: Callable[[Any], T]) -> list[T]:
    """`parse` raises ValueError for a row that it cannot use."""
    samples = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            samples += [parse(parse_json(line))] if line.strip() else []
        except json.JSONDecodeError as error:
            raise OlivepressError(f"{path}, line {number}: not one JSON object per line ({error.msg}).") from None
        except ValueError as error:
            raise OlivepressError(f"{path}, line {number}: {error}") from None
    return samples


def file_beside(folder: Path, name: str, kind: str) -> Path:
    """A file that a row names, relative to the samples."""
    path = folder / Path(name.replace("\\", "/")).expanduser()
    if not path.is_file():
        raise ValueError(f"there is no {kind} file {path}.")
    return path


def fields_of(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise ValueError(f"expected a JSON object, found {json.dumps(row)[:40]}.")
    return {key.strip().lower(): value for key, value in row.items() if value is not None}


def read_rows[T](
    path: Path, parse: Callable[[Path, Any], T], media: str = "", suffixes: Collection[str] = ()
) -> list[T]:
    """JSON Lines, whose rows `parse` gets with their folder. A file with one of `suffixes` is the row {media: file}."""
    path = path.absolute()
    if path.is_file() and path.suffix.lower() in suffixes:
        return [parse(path.parent, {media: path.name})]
    if not (suffixes and path.is_dir()):
        return parse_lines(path, read_sample_text(path), partial(parse, path.parent))
    # macOS leaves a hidden ._ twin beside each file that it copies to another kind of disk.
    names = [
        name for name, file in files_in(path).items() if file.suffix.lower() in suffixes and "/." not in f"/{name}"
    ]
    if not names:
        raise UsageError(f"{path} holds no {media} files ({' '.join(sorted(suffixes))}).")
    return [parse(path, {media: f"./{name}"}) for name in names]


def require_prompt(text: str, most_tokens: int) -> None:
    """Before it is tokenized, which takes 200 bytes of memory for each character."""
    if len(text) > CHARACTERS_PER_TOKEN * most_tokens:
        raise UsageError(f"The prompt has {len(text)} characters, and the model takes {most_tokens} tokens.")
    try:
        require_whole_characters(text)
    except ValueError as error:
        raise UsageError(f"The prompt is not UTF-8 text: {error}") from None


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
    return read_rows(path, _parse, "image", IMAGE_SUFFIXES)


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
    if not (fields[kind].strip() if isinstance(fields[kind], str) else fields[kind] not in ([], {})):
        raise ValueError(f"its {kind} is empty.")
    if kind in _INPUTS[:3]:
        return Example(fields[kind], **rest)  # type: ignore[arg-type]
    return Example(**{kind: file_beside(folder, str(fields[kind]), kind)}, **rest)  # type: ignore[arg-type]
