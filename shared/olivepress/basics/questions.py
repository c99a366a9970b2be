"""Users' samples for a vision-language model: JSON Lines of {"image", "prompt", "answer"}."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from olivepress.basics.samples import fields_of, file_beside, parse_lines, read_sample_text

_LONGEST_PROMPT = 50_000


@dataclass(frozen=True)
class Question:
    image: Path
    prompt: str
    answer: str | None = None


def read_questions(path: Path) -> list[Question]:
    return parse_lines(path, read_sample_text(path), partial(_parse, path.absolute().parent))


def _parse(folder: Path, row: Any) -> Question:
    fields = fields_of(row)
    image, prompt, answer = (fields.get(key) for key in ("image", "prompt", "answer"))
    if not (isinstance(image, str) and isinstance(prompt, str) and isinstance(answer, str | int | float | None)):
        raise ValueError(f'needs "image" (a path) and "prompt", and may have "answer". Its keys are {list(row)}.')
    if len(prompt) > _LONGEST_PROMPT:
        raise ValueError(f"the prompt has {len(prompt)} characters, and the limit is {_LONGEST_PROMPT}.")
    return Question(file_beside(folder, image, "image"), prompt, None if answer is None else str(answer))
