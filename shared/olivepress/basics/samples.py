"""Users' sample files: plain text, or JSON Lines of texts and chats."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.files import files_in, parse_json, read_text, require_whole_characters

Messages = list[dict[str, str]]
Sample = str | Messages
MAX_BYTES = 200_000_000
CHARACTERS_PER_TOKEN = 64
"""More than any ordinary text has, so a longer text cannot fit and need not be tokenized to know it."""


def read_samples(path: Path) -> list[Sample]:
    text = read_sample_text(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not text.lstrip().startswith('{"'):
        return [text.lstrip("\n").rstrip()]
    return parse_lines(path, text, _parse)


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


def _parse(row: Any) -> Sample:
    fields = fields_of(row)
    text, messages = fields.get("text"), fields.get("messages")
    if isinstance(text, str) and messages is None:
        return text
    if not (isinstance(messages, list) and messages and text is None):
        raise ValueError(f'needs either "text" (a string) or "messages" (a list). Its keys are {list(row)}.')
    turns = [fields_of(message) for message in messages]
    if not all(isinstance(turn.get(key), str) for turn in turns for key in ("role", "content")):
        raise ValueError('each message needs a "role" and a "content", both strings.')
    return [{"role": turn["role"].lower(), "content": turn["content"]} for turn in turns]


def visible_files(folder: Path) -> list[Path]:
    """macOS leaves a hidden ._ twin beside each file that it copies to another kind of disk."""
    return [file for name, file in files_in(folder.absolute()).items() if "/." not in f"/{name}"]


def require_prompt(text: str, most_tokens: int) -> None:
    """Before it is tokenized, which takes 200 bytes of memory for each character."""
    if len(text) > CHARACTERS_PER_TOKEN * most_tokens:
        raise UsageError(f"The prompt has {len(text)} characters, and the model takes {most_tokens} tokens.")
    try:
        require_whole_characters(text)
    except ValueError as error:
        raise UsageError(f"The prompt is not UTF-8 text: {error}") from None
