"""Users' samples for a vision-language model: JSON Lines of questions, each with an image."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from olivepress.basics.samples import fields_of, file_beside, read_rows
from olivepress.tasks.text.questions import Question, parse_question


def read_questions(path: Path) -> list[Question]:
    return read_rows(path, _parse)


def _parse(folder: Path, row: Any) -> Question:
    """A prompt is a turn of a chat here."""
    fields = {key: given for key, given in fields_of(row).items() if (key, given) != ("answer", "")}
    if not isinstance(fields.get("image"), str):
        raise ValueError(f'needs "image" (a path) and "prompt", and may have "answer". Its keys are {list(row)}.')
    question = parse_question(fields)
    chat = [{"role": "user", "content": question.prompt}] if isinstance(question.prompt, str) else question.prompt
    if not any(turn["role"] == "user" for turn in chat):
        raise ValueError("no message is the user's, so the image has no place.")
    return replace(question, prompt=chat, image=file_beside(folder, fields["image"], "image"))
