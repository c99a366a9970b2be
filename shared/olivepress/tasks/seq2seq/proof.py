"""Prove a text-to-text bundle against its source, on the user's prompts or built-in ones."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.errors import UsageError
from olivepress.basics.files import read_json
from olivepress.basics.progress import track
from olivepress.basics.samples import CHARACTERS_PER_TOKEN, Example, read_examples
from olivepress.bundle import plain
from olivepress.bundle.generation import generation_settings, task_prefixes
from olivepress.checks import fidelity, reference
from olivepress.checks.proof import Proof, shown_replies
from olivepress.checks.settings import differences, settings_check
from olivepress.graph.feeds import DECODER_IDS
from olivepress.runtime.encoder_decoder import source_of
from olivepress.search.metrics import Scores
from olivepress.tasks.seq2seq.model import Seq2SeqBundle
from olivepress.tasks.speech.samples import CALIBRATION, HELD_OUT, read_clips
from olivepress.tasks.text.samples import AWKWARD_TEXTS, QUESTIONS

_MOST_PROMPTS = 64
_FLOAT16_TOKENS = 8
_LONGEST_PROMPT = 512
CHECKED_TOKENS = 64


class Seq2SeqProof(Proof):
    def record_source(self) -> None:
        examples = require_text(self.samples or held_out(self.checkpoint))
        self.examples = examples[:: -(-len(examples) // _MOST_PROMPTS)]
        self.tokenizer = reference.load_tokenizer(self.checkpoint)
        model = reference.load_model(self.checkpoint, torch.float32)
        self.expected = record(model, self.tokenizer, self.examples, CHECKED_TOKENS)

    def check_float16(self, model: Seq2SeqBundle) -> list[Check]:
        distance = logit_distance(model, self.expected[:1], _FLOAT16_TOKENS)
        return [fidelity.kl_check("float16 arithmetic", distance, self.max_kl, model.provider)]

    def _setting_faults(self) -> Iterator[str]:
        ours = generation_settings(self.bundle)
        yield from differences(ours, dict.fromkeys(ours) | generation_settings(self.checkpoint))
        length = plain.read(self.bundle)["context_length"]
        if length > (positions := read_json(self.checkpoint / "config.json").get("max_position_embeddings", length)):
            yield f"context_length is {length}, and the source has {positions} positions"

    def compare(self, model: Seq2SeqBundle) -> Verdict:
        rules = model.limited_to(CHECKED_TOKENS).rules
        differing = [text for text in AWKWARD_TEXTS if model.encode(text) != self.tokenizer(text).input_ids]
        distance = logit_distance(model, self.expected)
        checks = [
            settings_check("the length and the decoding rules", self._setting_faults()),
            Check("token ids", not differing, f"differ on {differing[0]!r}" if differing else "equal to transformers'"),
            fidelity.parity_or_kl_check(distance, self.kl_limit, model.provider),
        ]
        if not (checks[0].passed and np.isfinite(distance.kl).all()):
            return Verdict(checks)
        replies = [rules.write(model.model, source_of(recording.prompt))[0] for recording in self.expected]
        source_replies = [recording.reply for recording in self.expected]
        ended, source_ended = (sum(len(ids) <= rules.most_tokens for ids in side) for side in (replies, source_replies))
        detail = f"{ended} of {len(replies)} replies end by themselves; the source has {source_ended}"
        checks.append(Check("stopping", ended >= source_ended - 1 - len(replies) // 5, detail, model.provider))
        same = np.mean([ours == theirs for ours, theirs in zip(replies, source_replies, strict=True)])
        figures = distance.figures() | {"same_reply": round(float(same), 4)} | self.rates(model)
        texts = [model.decode(reply[1:]) for reply in replies]
        source_texts = [recording.text for recording in self.expected]
        references = {index: row.reference for index, row in enumerate(self.examples) if row.reference is not None}
        if references:
            for key, side in (("bleu", texts), ("source_bleu", source_texts)):
                figures[key] = Scores("bleu", list(references.values()), [side[index] for index in references]).value
        prompts = [example.input for example in self.examples]
        return Verdict(checks, figures, shown_replies(prompts, texts, source_texts))


def _prompts(checkpoint: Path, clips: Path, questions: Sequence[str]) -> list[Example]:
    """What the built-in clips say, for each of the model's tasks in turn, with questions between them."""
    prefixes = list(task_prefixes(checkpoint).values()) or [""]
    prompts = []
    for index, clip in enumerate(read_clips(clips)):
        prompts += [f"{prefixes[index % len(prefixes)]}{clip.text}", *questions[index : index + 1]]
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
class Recording:
    prompt: list[int]
    reply: list[int]
    """From the start token on."""
    logits: np.ndarray
    text: str


def record(model: Any, tokenizer: Any, examples: Sequence[Example], most_tokens: int) -> list[Recording]:
    """A prompt is cut to what the model takes."""
    longest = getattr(model.config, "max_position_embeddings", _LONGEST_PROMPT)
    recordings = []
    for example in track(examples, "Running the source model"):
        text = example.input[: CHARACTERS_PER_TOKEN * longest]
        inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False, truncation=True, max_length=longest)
        greedy = {"do_sample": False, "num_beams": 1, "max_new_tokens": min(most_tokens, longest - 1)}
        result = model.generate(**inputs, **greedy, output_logits=True, return_dict_in_generate=True)
        reply = result.sequences[0].tolist()
        reply_text = tokenizer.decode(reply, skip_special_tokens=True)
        recordings.append(Recording(inputs["input_ids"][0].tolist(), reply, np.concatenate(result.logits), reply_text))
    return recordings


def logit_distance(bundle: Seq2SeqBundle, expected: Sequence[Recording], limit: int | None = None) -> fidelity.Distance:
    """A token at a time through the cache, as an app runs it."""

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for recording in track(expected, "Comparing logits"):
            steps = bundle.model.steps(source_of(recording.prompt), recording.reply[0])
            yield from fidelity.teacher_forced(steps, recording.reply[1:], recording.logits[:limit])

    return fidelity.distance_of(pairs())


def teacher_forced(bundle: Path, checkpoint: Path, count: int, samples: Path | None) -> list[dict[str, np.ndarray]]:
    """Up to `count` prompts, each with the model's own reply."""
    examples = require_text(read_examples(samples) if samples else calibration(checkpoint))
    chosen = random.Random(0).sample(examples, min(count, len(examples)))
    model = reference.load_model(checkpoint, torch.float32)
    return [
        {"input_ids": np.array([recording.prompt]), DECODER_IDS: np.array([recording.reply[:-1]])}
        for recording in record(model, reference.load_tokenizer(checkpoint), chosen, CHECKED_TOKENS)
    ]
