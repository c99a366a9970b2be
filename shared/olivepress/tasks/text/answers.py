"""Put questions to the source and to a bundle, in the same tokens, and compare how they do."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from olivepress.basics.divergence import log_softmax
from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import track
from olivepress.checks import reference
from olivepress.checks.accuracy import accuracy_figures
from olivepress.tasks.text.model import TextModel, shared_length
from olivepress.tasks.text.questions import Question

# A reply in a chat may come to its answer late. Plain text needs only enough to see where the answer ends.
_SPARE_IN_CHAT = 32
_SPARE_IN_TEXT = 2
_TOKENS_AT_ONCE = 4096


@dataclass
class Asked:
    ids: list[int]
    limit: int
    """Of the reply's tokens."""
    choices: list[list[int]] = field(default_factory=list)
    """The tokens of the question with each choice."""
    extras: dict[str, torch.Tensor] = field(default_factory=dict)
    """What else the source takes, such as an image."""
    pixels: list[np.ndarray] = field(default_factory=list)

    @property
    def shared(self) -> int:
        """A choice's first token may take in the question's last."""
        return max(1, min(shared_length(self.ids, choice) for choice in self.choices))


def encode_question(question: Question, tokenizer: Any, ids: list[int] | None = None) -> Asked:
    """`ids` are those of a chat that was encoded with its image."""
    prompt = question.prompt
    answer_length = len(tokenizer.encode(question.answer or "", add_special_tokens=False))
    if isinstance(prompt, str):
        # A space belongs to the token after it.
        ids = reference.encode(tokenizer, prompt.rstrip(" "))
        whole = [reference.encode(tokenizer, prompt + question.continuation(choice)) for choice in question.choices]
        return Asked(ids, answer_length + _SPARE_IN_TEXT, whole)
    ids = ids or reference.encode(tokenizer, prompt, add_generation_prompt=True, enable_thinking=False)
    whole = [ids + tokenizer.encode(choice, add_special_tokens=False) for choice in question.choices]
    return Asked(ids, answer_length + _SPARE_IN_CHAT, whole)


@dataclass
class Quiz:
    questions: Sequence[Question]
    tokenizer: Any
    stops: list[int]

    def require_fit(self, asked: Asked, context: int) -> Asked:
        needed = max(map(len, asked.choices), default=len(asked.ids) + asked.limit)
        if needed >= context:
            raise OlivepressError(f"A question takes {needed} tokens with its answer, and the model has {context}.")
        return asked

    def ask_source(self, model: Any, encoded: Iterator[Asked]) -> list[str]:
        """Text goes in batches, and an image alone, so that only one is in memory."""
        replies: dict[int, str] = {}
        waiting: dict[int, Asked] = {}
        for index, asked in zip(track(range(len(self.questions)), "Asking the source model"), encoded, strict=True):
            if asked.choices:
                rows = (_source_logits(model, asked, choice) for choice in asked.choices)
                replies[index] = _likeliest(self.questions[index], asked, rows)
            elif asked.extras:
                (written,) = reference.greedy_replies(model, [asked.ids], asked.limit, self.stops, **asked.extras)
                replies[index] = self._text(asked, written)
            else:
                waiting[index] = asked
        for batch in _batches(waiting):
            prompts = [waiting[index].ids for index in batch]
            longest = max(waiting[index].limit for index in batch)
            for index, written in zip(
                batch, reference.greedy_replies(model, prompts, longest, self.stops), strict=True
            ):
                replies[index] = self._text(waiting[index], written)
        return [replies[index] for index in range(len(replies))]

    def ask_bundle(self, model: TextModel, encoded: Iterator[Asked]) -> list[str]:
        replies = []
        for question, asked in zip(track(self.questions, "Asking the bundle"), encoded, strict=True):
            self.require_fit(asked, model.context)
            if asked.choices:
                rows = (
                    np.stack(list(model.logits_from(model.greedy(len(ids)), ids[:-1], asked.shared - 1, asked.pixels)))
                    for ids in asked.choices
                )
                replies.append(_likeliest(question, asked, rows))
            else:
                generator = model.greedy(len(asked.ids) + asked.limit + 1)
                replies.append(
                    self._text(asked, list(model.continuation(generator, asked.ids, asked.limit, asked.pixels)))
                )
        return replies

    def _text(self, asked: Asked, written: list[int]) -> str:
        tokens = itertools.takewhile(lambda token: token not in self.stops, written[: asked.limit])
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True))

    def outcome(self, ours: Sequence[str], theirs: Sequence[str]) -> tuple[dict[str, Any], list[dict[str, str]]]:
        """The figures, and the answers that flipped. Among choices with no answer, the source's counts as right."""
        marks = []
        flips = []
        for question, reply, original in zip(self.questions, ours, theirs, strict=True):
            if not question.is_scored:
                continue
            is_right = question.is_right if question.answer else original.__eq__
            marks.append((is_right(reply), is_right(original)))
            if marks[-1][0] != marks[-1][1]:
                row = {"prompt": question.shown, "answer": question.answer or original}
                flips.append(row | {"bundle": reply, "source": original, "flip": "gained" if marks[-1][0] else "lost"})
        return accuracy_figures(*zip(*marks, strict=True)) if marks else {}, flips


def _batches(waiting: dict[int, Asked]) -> Iterator[list[int]]:
    """Of similar lengths, so that little is padding."""
    batch: list[int] = []
    for index in sorted(waiting, key=lambda index: len(waiting[index].ids)):
        length = len(waiting[index].ids)
        if batch and (len(batch) + 1) * (length + waiting[index].limit) > _TOKENS_AT_ONCE:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


@torch.inference_mode()
def _source_logits(model: Any, asked: Asked, ids: list[int]) -> np.ndarray:
    kept = len(ids) - asked.shared
    logits = model(input_ids=torch.tensor([ids[:-1]]), logits_to_keep=kept, **asked.extras).logits
    return np.asarray(logits[0, -kept:].float())


def _likeliest(question: Question, asked: Asked, logits: Iterator[np.ndarray]) -> str:
    """By the probability of all of a choice's tokens."""
    scores = [
        log_softmax(rows)[range(len(rows)), ids[asked.shared :]].sum()
        for ids, rows in zip(asked.choices, logits, strict=True)
    ]
    return question.choices[int(np.argmax(scores))]
