"""Prove a text-to-text bundle against its source."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.errors import UsageError
from olivepress.basics.progress import track
from olivepress.basics.samples import CHARACTERS_PER_TOKEN, Example, read_examples
from olivepress.bundle.generation import task_prefixes
from olivepress.checks import fidelity, reference
from olivepress.checks.proof import REPLIES_SHOWN, Proof, shown_replies
from olivepress.graph.feeds import DECODER_IDS
from olivepress.runtime.encoder_decoder import source_of
from olivepress.search.metrics import Scores
from olivepress.tasks.seq2seq.model import Seq2SeqBundle
from olivepress.tasks.speech.samples import CALIBRATION, HELD_OUT, read_clips
from olivepress.tasks.text.samples import AWKWARD_TEXTS, QUESTIONS

_MOST_PROMPTS = 64
_FLOAT16_TOKENS = 8
CHECKED_TOKENS, _LONGEST_PROMPT = 64, 512


def distance(bundle: Seq2SeqBundle, expected: Sequence[Written], limit: int | None = None) -> fidelity.Distance:
    """A token at a time through the cache, as an app runs it."""
    return fidelity.distance_of(
        pair
        for written in track(expected, "Comparing logits")
        for pair in fidelity.teacher_forced(
            bundle.model.steps(source_of(written.prompt), written.reply[0]), written.reply[1:], written.logits[:limit]
        )
    )


class Seq2SeqProof(Proof):
    def record_source(self) -> None:
        examples = require_text(self.samples or held_out(self.checkpoint))
        self.examples = examples[:: -(-len(examples) // _MOST_PROMPTS)]
        self.tokenizer = reference.load_tokenizer(self.checkpoint)
        model = reference.load_model(self.checkpoint, torch.float32)
        self.expected = record(model, self.tokenizer, self.examples, CHECKED_TOKENS)

    def check_float16(self, model: Seq2SeqBundle) -> list[Check]:
        found = distance(model, self.expected[:1], _FLOAT16_TOKENS)
        return [fidelity.kl_check("float16 arithmetic", found, self.max_kl, model.provider)]

    def compare(self, model: Seq2SeqBundle) -> Verdict:
        rules = model.limited_to(CHECKED_TOKENS).rules
        odd = [text for text in AWKWARD_TEXTS if model.encode(text) != self.tokenizer(text).input_ids]
        found = distance(model, self.expected)
        checks = [
            Check("token ids", not odd, f"differ on {odd[0]!r}" if odd else "equal to transformers'"),
            fidelity.parity_or_kl_check(found, self.kl_limit, model.provider),
        ]
        if not np.isfinite(found.kl).all():
            return Verdict(checks)
        replies = [rules.write(model.model, source_of(written.prompt))[0] for written in self.expected]
        source_replies = [written.reply for written in self.expected]
        ended, source_ended = (sum(len(ids) <= rules.most_tokens for ids in side) for side in (replies, source_replies))
        detail = f"{ended} of {len(replies)} replies end by themselves; the source has {source_ended}"
        checks.append(Check("stopping", ended >= source_ended - 1 - len(replies) // 5, detail, model.provider))
        same = np.mean([ours == theirs for ours, theirs in zip(replies, source_replies, strict=True)])
        figures = found.figures() | {"same_reply": round(float(same), 4)} | self.rates(model)
        texts = [model.decode(reply[1:]) for reply in replies]
        source_texts = [written.text for written in self.expected]
        known = {index: row.reference for index, row in enumerate(self.examples) if row.reference is not None}
        for key, side in (("bleu", texts), ("source_bleu", source_texts)) if known else ():
            figures[key] = Scores("bleu", list(known.values()), [side[index] for index in known]).value
        prompts = [example.input for example in self.examples[:REPLIES_SHOWN]]
        return Verdict(checks, figures, shown_replies(prompts, texts, source_texts))


def _prompts(checkpoint: Path, clips: Path, questions: Sequence[str]) -> list[Example]:
    """What the built-in clips say, for each of the model's tasks in turn, with questions between them."""
    prefixes, prompts = list(task_prefixes(checkpoint).values()) or [""], []
    for at, clip in enumerate(read_clips(clips)):
        prompts += [f"{prefixes[at % len(prefixes)]}{clip.text}", *questions[at : at + 1]]
    return list(map(Example, prompts))


def calibration(checkpoint: Path) -> list[Example]:
    lines = resources.files("olivepress.tasks.text").joinpath("openings.txt").read_text("utf-8").splitlines()
    return _prompts(checkpoint, CALIBRATION, [line[1:] for line in lines if line.startswith("?")][:12])


def held_out(checkpoint: Path) -> list[Example]:
    return _prompts(checkpoint, HELD_OUT, QUESTIONS)


def require_text(examples: Sequence[Example]) -> Sequence[Example]:
    if not all(isinstance(example.input, str) for example in examples):
        raise UsageError('This model takes text, so each sample needs an "input".')
    return examples


@dataclass
class Written:
    prompt: list[int]
    reply: list[int]
    """From the start token on."""
    logits: np.ndarray
    text: str


def record(model: Any, tokenizer: Any, examples: Sequence[Example], most_tokens: int) -> list[Written]:
    """A prompt is cut to what the model takes."""
    found, longest = [], getattr(model.config, "max_position_embeddings", _LONGEST_PROMPT)
    for example in track(examples, "Running the source model"):
        text = example.input[: CHARACTERS_PER_TOKEN * longest]
        inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False, truncation=True, max_length=longest)
        greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": min(most_tokens, longest - 1)}
        result = model.generate(**inputs, **greedy, output_logits=True, return_dict_in_generate=True)
        reply, logits = result.sequences[0].tolist(), np.concatenate(result.logits)
        found.append(
            Written(inputs["input_ids"][0].tolist(), reply, logits, tokenizer.decode(reply, skip_special_tokens=True))
        )
    return found


def teacher_forced(bundle: Path, checkpoint: Path, count: int, samples: Path | None) -> list[dict[str, np.ndarray]]:
    """Up to `count` prompts, each with the model's own reply."""
    examples = require_text(read_examples(samples) if samples else calibration(checkpoint))
    model, tokenizer = reference.load_model(checkpoint, torch.float32), reference.load_tokenizer(checkpoint)
    written = record(model, tokenizer, random.Random(0).sample(examples, min(count, len(examples))), CHECKED_TOKENS)
    return [{"input_ids": np.array([own.prompt]), DECODER_IDS: np.array([own.reply[:-1]])} for own in written]
