"""KL from the source and answers right, for a bundle in stock GenAI or a model in PyTorch."""

import argparse
import inspect
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from olivepress.basics.devices import CPU
from olivepress.basics.divergence import mean_kl
from olivepress.basics.files import read_text
from olivepress.checks import reference
from olivepress.runtime import providers
from olivepress.tasks.text.model import TextModel
from olivepress.tasks.text.samples import held_out

WINDOW = 512
QUESTIONS_AT_ONCE = 10


@dataclass
class Exam:
    texts: dict[str, list[list[int]]]
    """By kind, windows of equal length."""
    questions: list[tuple[list[int], list[int]]]
    """Each prompt with its answer."""


def exam(checkpoint: Path, text: Path | None, questions: Path | None, every: int) -> Exam:
    tokenizer = reference.load_tokenizer(checkpoint)

    def windows(content: str, count: int) -> list[list[int]]:
        ids = tokenizer(content[:900_000], add_special_tokens=False, verbose=False).input_ids
        stride = max(1, (len(ids) - WINDOW) // count)
        return [ids[start : start + WINDOW] for start in range(0, count * stride, stride)]

    prose, *_, chat = held_out()
    texts = {
        "text": windows(read_text(text), 8) if text else windows(prose, 1),
        "code": windows(inspect.getsource(argparse), 2),
    }
    if tokenizer.chat_template:
        texts["chat"] = [reference.encode(tokenizer, chat)]
    asked = []
    for row in map(json.loads, read_text(questions).splitlines()[::every]) if questions else []:
        prompt = tokenizer(row["prompt"]).input_ids
        asked.append((prompt, tokenizer(row["prompt"] + row["answer"]).input_ids[len(prompt) :]))
    return Exam(texts, asked)


class InPyTorch:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model

    def logits(self, windows: list[list[int]]) -> Iterator[np.ndarray]:
        """For each position, [windows, vocabulary]."""
        yield from np.stack([reference.logits_at(self.model, ids, range(len(ids))) for ids in windows], 1)

    @torch.inference_mode()
    def right_answers(self, questions: list[tuple[list[int], list[int]]]) -> int:
        right = 0
        for start in range(0, len(questions), QUESTIONS_AT_ONCE):
            batch = questions[start : start + QUESTIONS_AT_ONCE]
            rows = [torch.tensor(prompt + answer[:-1]) for prompt, answer in batch]
            # Padding at the end changes nothing before it.
            tops = self.model(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)).logits.argmax(-1).tolist()
            right += sum(top[len(p) - 1 : len(p) - 1 + len(a)] == a for top, (p, a) in zip(tops, batch, strict=True))
        return right


class InGenAI:
    def __init__(self, bundle: Path) -> None:
        self.model = TextModel(bundle, providers.load_on(bundle, CPU))

    def logits(self, windows: list[list[int]]) -> Iterator[np.ndarray]:
        """A token at a time. Several windows go side by side, each made to write its own next token."""
        ids = np.array(windows, np.int32)
        generator = self.model.greedy(ids.shape[1] + 1, batch_size=len(ids))
        generator.append_tokens(ids[:, :1])
        for position in range(1, ids.shape[1] + 1):
            logits = np.array(generator.get_logits(), np.float32)
            yield logits[:, 0]
            following = ids[:, position : position + 1]
            if following.size and len(ids) == 1:
                generator.append_tokens(following)
            elif following.size:
                generator.set_logits((np.arange(logits.shape[-1]) == following[..., None]).astype(np.float32))
                generator.generate_next_token()

    def right_answers(self, questions: list[tuple[list[int], list[int]]]) -> int:
        right = 0
        for prompt, answer in questions:
            ids = prompt + answer[:-1]
            steps = self.model.logits_from(self.model.greedy(len(ids) + 1), ids, len(prompt) - 1)
            right += all(logits.argmax() == token for logits, token in zip(steps, answer, strict=True))
        return right


def accuracy(model: InPyTorch | InGenAI, paper: Exam) -> dict[str, float]:
    return (
        {"right %": round(100 * model.right_answers(paper.questions) / len(paper.questions), 1)}
        if paper.questions
        else {}
    )


def figures(model: InPyTorch | InGenAI, paper: Exam, source: dict[str, np.ndarray]) -> dict[str, float]:
    """`source` has the source's logits by kind, as [position, window, vocabulary]."""
    row = {}
    for kind, windows in paper.texts.items():
        pairs = zip(source[kind], model.logits(windows), strict=True)
        row[f"KL {kind}"] = round(float(np.mean([mean_kl(want, got[:, : want.shape[1]]) for want, got in pairs])), 4)
    return row | accuracy(model, paper)
