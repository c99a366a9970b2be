"""A text-to-text model in PyTorch, and the built-in prompts for it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch

from olivepress.basics.errors import UsageError
from olivepress.basics.progress import track
from olivepress.basics.samples import CHARACTERS_PER_TOKEN, Example, read_examples
from olivepress.bundle.generation import task_prefixes
from olivepress.checks import reference
from olivepress.graph.feeds import DECODER_IDS
from olivepress.tasks.speech.samples import CALIBRATION, HELD_OUT, read_clips
from olivepress.tasks.text import probes

CHECKED_TOKENS, _LONGEST_PROMPT = 64, 512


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
    return _prompts(checkpoint, HELD_OUT, probes.QUESTIONS)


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


def teacher_forced(checkpoint: Path, count: int, samples: Path | None) -> list[dict[str, np.ndarray]]:
    """Up to `count` prompts, each with the model's own reply."""
    examples = require_text(read_examples(samples) if samples else calibration(checkpoint))
    model, tokenizer = reference.load_model(checkpoint, torch.float32), reference.load_tokenizer(checkpoint)
    written = record(model, tokenizer, random.Random(0).sample(examples, min(count, len(examples))), CHECKED_TOKENS)
    return [{"input_ids": np.array([own.prompt]), DECODER_IDS: np.array([own.reply[:-1]])} for own in written]
