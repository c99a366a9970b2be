"""Users' samples for a vision-language model: JSON Lines of {"image", "prompt", "answer"}, and their score."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olivepress.basics.samples import fields_of, file_beside, read_rows

_LONGEST_PROMPT = 50_000


@dataclass(frozen=True)
class Question:
    image: Path
    prompt: str
    answer: str | None = None


def read_questions(path: Path) -> list[Question]:
    return read_rows(path, _parse)


def _parse(folder: Path, row: Any) -> Question:
    fields = fields_of(row)
    image, prompt, answer = (fields.get(key) for key in ("image", "prompt", "answer"))
    if not (isinstance(image, str) and isinstance(prompt, str) and isinstance(answer, str | int | float | None)):
        raise ValueError(f'needs "image" (a path) and "prompt", and may have "answer". Its keys are {list(row)}.')
    if len(prompt) > _LONGEST_PROMPT:
        raise ValueError(f"the prompt has {len(prompt)} characters, and the limit is {_LONGEST_PROMPT}.")
    return Question(file_beside(folder, image, "image"), prompt, None if answer is None else str(answer))


def _words(text: str) -> list[str]:
    return re.findall(r"-?\d+(?:[.,]\d+)*|[^\W\d_]+", text.casefold())


def is_right(reply: str, answer: str) -> bool:
    """The reply holds the answer's words in a row. A single letter must open or close it, as `a` is also a word."""
    said, wanted = _words(reply), _words(answer)
    if len(wanted) == 1 and len(wanted[0]) == 1 and wanted[0].isascii() and wanted[0].isalpha():
        opening = re.match(r"\W*([a-z])\s*(?:[^\w\s]|$)", reply.casefold())
        return wanted == ([opening[1]] if opening else said[-1:])
    return bool(wanted) and any(said[start : start + len(wanted)] == wanted for start in range(len(said)))


def accuracy(questions: Sequence[Question], replies: Sequence[str]) -> float | None:
    """Over the questions that have an answer."""
    pairs = zip(questions, replies, strict=True)
    scores = [is_right(reply, question.answer) for question, reply in pairs if question.answer]
    return round(sum(scores) / len(scores), 4) if scores else None
