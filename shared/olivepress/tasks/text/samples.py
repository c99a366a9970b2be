"""Users' text samples: plain text, or JSON Lines of texts and chats."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from olivepress.basics.samples import Messages, Sample, fields_of, parse_lines, read_sample_text

_PIECES_IN_A_CHAT = 8


def read_samples(path: Path) -> list[Sample]:
    text = read_sample_text(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not text.lstrip().startswith('{"'):
        return [text.lstrip("\n").rstrip()]
    return parse_lines(path, text, _parse)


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
