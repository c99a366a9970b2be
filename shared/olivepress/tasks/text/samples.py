"""The built-in texts and prompts, and users' samples: plain text, or JSON Lines of texts and chats."""

import itertools
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from olivepress.basics.samples import Messages, Sample, fields_of, parse_lines, read_sample_text
from olivepress.tasks.text.questions import Question, parse_messages, parse_question

_PIECES_IN_A_CHAT = 8
AWKWARD_TEXTS = (
    "Hello, world!",
    "  two spaces in front,\ttab, and\n\n\nblank lines  ",
    "In 2024 it cost $1,234,567.89 (or 3.14e10).",
    "Total:  12 of   7\n    4 items",
    "日本語と中文、그리고 한국어",
    "Thumbs up 👍🏽 and a family 👨‍👩‍👧",
    "naïve café, cafe\u0301, Ångström",
    "def f(x):\n    return x['a'] != None  # it's fine\r\n",
)
CHATS: tuple[Messages, ...] = (
    [{"role": "user", "content": "Name a fruit."}],
    [
        {"role": "user", "content": "Say 你好 👋"},
        {"role": "assistant", "content": "Done: 42."},
        {"role": "user", "content": " Again,\nplease."},
    ],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a fruit."}],
    [{"role": "system", "content": "Be brief. /no_think"}, {"role": "user", "content": "Name a fruit."}],
    [
        {"role": "user", "content": "Name a fruit."},
        {"role": "assistant", "content": "<think>\nAny will do.\n</think>\n\nA pear."},
        {"role": "user", "content": "Another."},
    ],
)
_PLACE = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's sky", "parameters": _PLACE}}]
_ASKED = {"role": "user", "content": "Is it raining in Oslo?"}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOL_CHATS: tuple[list[dict[str, Any]], ...] = (
    [_ASKED],
    [
        _ASKED,
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "name": "weather", "tool_call_id": _CALL["id"], "content": "Light rain"},
    ],
)
QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue? Answer in one sentence.",
    "Write a one-line Python function that squares a number.",
    "What is 12 plus 30?",
    "Name three colours.",
    "Say hello in Spanish.",
    "Which planet do we live on?",
    "Is a whale a fish?",
    "What is the opposite of cold?",
    "How many days are in a week?",
    "Thank you, that was helpful.",
    "Correct this sentence: She go to school.",
    "What do bees make?",
    "Good morning!",
    "Who painted the Mona Lisa?",
    "What is the plural of mouse?",
    "Which is larger, 7 or 9?",
    "What language is spoken in Brazil?",
    "Give me one word that rhymes with cat.",
    "Goodbye for now.",
)
BEGINNINGS = (
    "The best way to learn a language is",
    "On the first day of the voyage,",
    "Scientists have discovered",
    "The town council voted on Tuesday to",
    "To make the soup, first",
    "She opened the letter and",
    "The main difference between the two methods is",
    "In the second half of the match,",
    "Thanks for reading. If you have questions,",
    "The bridge was built in",
    "Before you install the update,",
    "All rights reserved. No part of this book",
)
# Not checks, but inputs for finding values too large for float16. First tokens and delimiters cause the largest.
RANGE_PROMPTS = (
    "Summary.\n\nThe meeting, held on 3 May 2019, ended early; nobody knew why. (See page 12.)\n",
    "for (int i = 0; i < n; i++) {\n    total += values[i] * 0.5;\n}\n",
    "\n. , the of 1 2 3 ... !!! aaaaaaaa 中文 русский 🙂",
)


def read_samples(path: Path) -> list[Sample | Question]:
    text = read_sample_text(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not text.lstrip().startswith('{"'):
        return [text.lstrip("\n").rstrip()]
    return parse_lines(path, text, _parse)


def _parse(row: Any) -> Sample | Question:
    fields = fields_of(row)
    if "text" not in fields and fields.keys() & {"answer", "choices"}:
        return parse_question(fields)
    text, messages = fields.get("text"), fields.get("messages")
    if isinstance(text, str) and messages is None:
        return text
    if not (isinstance(messages, list) and messages and text is None):
        raise ValueError(
            f'needs either "text" (a string), "messages" (a list), or "prompt" with "answer". Its keys are {list(row)}.'
        )
    return parse_messages(messages)


def as_texts(rows: Sequence[Sample | Question]) -> list[Sample]:
    return [row.answered() if isinstance(row, Question) else row for row in rows]


def held_out_questions(rows: Sequence[Any]) -> list[Question]:
    """Those that calibration leaves alone."""
    return [row for row in rows if isinstance(row, Question) and row.is_held_out]


def cut_samples(samples: Sequence[Sample], characters: int) -> list[Sample]:
    """Long texts in pieces, and the start of a long chat. A tokenizer takes 200 bytes for each character."""
    pieces: list[Sample] = []
    for sample in samples:
        if isinstance(sample, str):
            pieces += [sample[start : start + characters] for start in range(0, len(sample), characters)]
        else:
            pieces.append(_start_of(sample, _PIECES_IN_A_CHAT * characters))
    return pieces


def _start_of(chat: Messages, characters: int) -> Messages:
    turns = []
    for turn in chat:
        turns.append(turn | {"content": turn["content"][:characters]})
        characters -= len(turn["content"]) + len(turn["role"]) + 1
        # Some templates refuse a chat in which the user has not spoken.
        if characters <= 0 and turn["role"] != "system":
            break
        characters = max(characters, 1)
    return turns


def built_in(name: str) -> list[Sample]:
    """The texts and chats of a file beside this one."""
    texts = resources.files(__package__).joinpath(name).read_text(encoding="utf-8").strip().split("\n====\n")
    return [_as_chat(text) if text.startswith("user: ") else text for text in texts]


def _as_chat(text: str) -> Messages:
    turns = itertools.batched(re.split(r"(?:^|\n)(user|assistant): ", text)[1:], 2, strict=True)
    return [{"role": role, "content": content} for role, content in turns]


def for_tokenizer(samples: Sequence[Sample], tokenizer: Any) -> list[Sample]:
    """Without a chat template, chats become plain text."""
    return [
        sample if isinstance(sample, str) or tokenizer.chat_template else "\n\n".join(t["content"] for t in sample)
        for sample in samples
    ]


def held_out() -> list[Sample]:
    """Prose, code, fiction with news, and a chat."""
    return built_in("held_out.txt")
