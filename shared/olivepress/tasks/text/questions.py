"""Questions with a right answer: users' rows, and what counts as right."""

import hashlib
import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olivepress.basics.samples import Messages, Sample, fields_of

_LONGEST = 50_000
_MOST_CHOICES = len(string.ascii_uppercase)


@dataclass(frozen=True)
class Question:
    prompt: Sample
    """Text to go on with, or a chat to reply to."""
    answer: str | None = None
    choices: tuple[str, ...] = ()
    image: Path | None = None

    @property
    def is_scored(self) -> bool:
        return bool(self.answer or self.choices)

    @property
    def shown(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]

    @property
    def is_held_out(self) -> bool:
        """About half of those that are scored. It goes by the question alone, so by neither its file nor its place."""
        asked = json.dumps([self.prompt, self.image and self.image.name])
        return self.is_scored and hashlib.sha256(asked.encode()).digest()[0] % 2 == 1

    def continuation(self, answer: str) -> str:
        """After plain text, an answer is a word of its own."""
        last = self.prompt[-1] if isinstance(self.prompt, str) else " "
        needs_space = last.isascii() and not last.isspace() and not answer[0].isspace()
        return " " * needs_space + answer

    def answered(self) -> Sample:
        """For calibration."""
        if not self.answer:
            return self.prompt
        if isinstance(self.prompt, str):
            return self.prompt + self.continuation(self.answer)
        return [*self.prompt, {"role": "assistant", "content": self.answer}]

    def is_right(self, reply: str) -> bool:
        assert self.answer
        if self.choices:
            return reply == self.answer
        return starts_with(reply, self.answer) if isinstance(self.prompt, str) else holds(reply, self.answer)


def parse_messages(messages: Any) -> Messages:
    turns = [fields_of(message) for message in messages] if isinstance(messages, list) else []
    if not turns or not all(isinstance(turn.get(key), str) for turn in turns for key in ("role", "content")):
        raise ValueError('each message needs a "role" and a "content", both strings.')
    return [{"role": turn["role"].strip().lower(), "content": turn["content"]} for turn in turns]


def parse_question(fields: Mapping[str, Any]) -> Question:
    """Raises ValueError for a row that is none."""
    if ("prompt" in fields) == ("messages" in fields) or not isinstance(fields.get("prompt", ""), str):
        raise ValueError(f'needs either "prompt" (a string) or "messages" (a list). Its keys are {list(fields)}.')
    prompt = fields["prompt"] if "prompt" in fields else parse_messages(fields["messages"])
    question = Question(prompt)
    if not question.shown.strip():
        raise ValueError("the prompt is empty.")
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        raise ValueError('its last message is the assistant\'s. Put that reply in "answer".')
    choices = fields.get("choices", [])
    answer = fields.get("answer")
    if not isinstance(choices, list) or len(choices) == 1 or len(choices) > _MOST_CHOICES:
        raise ValueError(f'"choices" must be a list of 2 to {_MOST_CHOICES}.')
    texts = tuple(map(_text, choices))
    if len(set(texts)) < len(texts):
        raise ValueError("two of its choices are the same.")
    if answer is not None:
        answer = _chosen(answer, texts) if texts else _text(answer)
    if (size := len(json.dumps([prompt, answer, texts], ensure_ascii=False))) > _LONGEST:
        raise ValueError(f"the question has {size} characters, and the limit is {_LONGEST}.")
    return Question(prompt, answer, texts)


def _text(given: Any) -> str:
    if not isinstance(given, str | int | float) or not str(given).strip():
        raise ValueError(f"an answer or a choice must be a string or a number, not {json.dumps(given)[:40]}.")
    return json.dumps(given) if isinstance(given, bool) else str(given)


def _chosen(answer: Any, choices: Sequence[str]) -> str:
    """By its text, its letter, or its place from 0."""
    text = _text(answer).strip()
    alike = [choice for choice in choices if choice.strip().casefold() == text.casefold()]
    named = [choice for choice in alike if choice.strip() == text] or alike
    if type(answer) is int and 0 <= answer < len(choices):
        named.append(choices[answer])
    elif not named and len(text) == 1 and text.upper() in string.ascii_uppercase[: len(choices)]:
        named.append(choices[string.ascii_uppercase.index(text.upper())])
    if len(set(named)) > 1:
        raise ValueError(f"the answer {text} may be {named[0]!r} or {named[-1]!r}. Give the choice's text in quotes.")
    if not named:
        raise ValueError(f"the answer {text!r} is none of the choices.")
    return named[0]


def starts_with(reply: str, answer: str) -> bool:
    """Letter for letter, and not as the start of a longer word or number."""
    wanted = answer.strip()
    goes_on = r"(?![A-Za-z0-9_]|(?<=\d)[.,]\d)" if wanted[-1].isalnum() else ""
    return re.match(re.escape(wanted) + goes_on, reply.lstrip()) is not None


def _words(text: str) -> list[str]:
    """In scripts without spaces, each character is one."""
    unspaced = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
    return re.findall(rf"-?\d+(?:[.,]\d+)*|[{unspaced}]|[^\W\d_{unspaced}]+", text.casefold())


def holds(reply: str, answer: str) -> bool:
    """The reply holds the answer's words in a row. A single letter must open or close it, as `a` is also a word."""
    said = _words(reply)
    wanted = _words(answer)
    if not wanted:
        return answer.strip() in reply
    if len(wanted) == 1 and len(wanted[0]) == 1 and wanted[0].isascii() and wanted[0].isalpha():
        opening = re.match(r"\W*([a-z])\s*(?:[^\w\s]|$)", reply.casefold())
        return wanted == ([opening[1]] if opening else said[-1:])
    return any(said[start : start + len(wanted)] == wanted for start in range(len(said)))
