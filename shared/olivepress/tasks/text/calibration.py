"""The token windows to calibrate on: the user's samples, or text that the model writes itself."""

import itertools
import random
from collections.abc import Sequence
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import file_digest
from olivepress.basics.progress import track
from olivepress.basics.samples import Sample
from olivepress.bundle import genai_config
from olivepress.checks import reference
from olivepress.graph.feeds import Feeds
from olivepress.quantize.program import Tensors
from olivepress.runtime.processors import fast_dtype, on_heavy_device
from olivepress.runtime.ranges import feeds_of_windows
from olivepress.search.inputs import half_cached
from olivepress.tasks.text.questions import Question
from olivepress.tasks.text.samples import (
    RANGE_PROMPTS,
    as_texts,
    built_in,
    cut_samples,
    for_tokenizer,
    held_out,
    read_samples,
)

WINDOW = 512
_LEAST_CONTEXT = 32
_ONE_UNTURNED_IN = 3
# The built-in text fills about two thirds of the standard effort's windows, and the rest is not worth the model's time.
_ENOUGH = 0.4
_TOKENS_PER_PIECE = 128
_LONGEST_OPENING = 100
_CACHE_BYTES = 2e9
_MOST_PIECES_AT_ONCE = 128
_QUESTION = "?"
_SEARCHED_TOKENS = 32
_TRACED_TOKENS = 256


class TextCalibration:
    def __init__(self, checkpoint: Path, samples: Path | None, context: int) -> None:
        self.checkpoint = checkpoint
        self.samples = samples
        self.length = min(WINDOW, context)
        self.description = "samples" if samples else "built-in text"
        self.identity = file_digest(samples) if samples else ""

    @classmethod
    def for_graph(cls, graph: Path, checkpoint: Path, samples: Path | None) -> Self:
        return cls(checkpoint, samples, genai_config.model_settings(graph.parent).get("context_length", _LEAST_CONTEXT))

    def windows(self, count: int, seed: int) -> list[Tensors]:
        rows = read_samples(self.samples) if self.samples else []
        samples = as_texts([row for row in rows if not (isinstance(row, Question) and row.is_held_out)])
        tokenizer = reference.load_tokenizer(self.checkpoint)
        if samples and not any(isinstance(row, Question) for row in rows):
            ids = windows_from_samples(samples, tokenizer, count, self.length, seed)
        else:
            # Questions are short and alike, and alone they would leave the rest of the language unprotected.
            ids = windows_from_samples(samples, tokenizer, count // 2, self.length, seed, may_be_none=True)
            general = for_tokenizer(built_in("calibration.txt"), tokenizer)
            ids = torch.cat([ids, windows_from_samples(general, tokenizer, count - len(ids), self.length, seed, True)])
            if len(ids) < _ENOUGH * count:
                write = partial(windows_by_model, self.checkpoint, count - len(ids), self.length, seed)
                ids = torch.cat([ids, on_heavy_device(write)])
        order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(seed))
        return [{"input_ids": window} for window in ids[order].split(1)]


def windows_from_samples(
    samples: Sequence[Sample], tokenizer: Any, count: int, length: int, seed: int, may_be_none: bool = False
) -> Tensor:
    """Up to `count` windows, spread evenly over the samples."""
    # Tokenizing far more text than is used would cost time and memory for nothing.
    pieces = cut_samples(samples, 16 * length)
    random.Random(seed).shuffle(pieces)
    tokens: list[int] = []
    starts = []
    for piece in pieces:
        starts.append(len(tokens))
        tokens += reference.encode(tokenizer, piece)
        if len(tokens) > 16 * count * length:
            break
    if len(tokens) < length and may_be_none:
        return torch.zeros(0, length, dtype=torch.long)
    if len(tokens) < length:
        raise OlivepressError(f"The samples hold {len(tokens)} tokens, and calibration needs at least {length}.")
    windows = torch.tensor(tokens).unfold(0, length, length)
    chosen = torch.linspace(0, len(windows) - 1, min(count, len(windows))).round().long().tolist()
    # A model leans on its first token, so most windows are turned to open as a sample does, such as with BOS.
    first_start = dict(divmod(start, length) for start in reversed(starts))
    shifts = [first_start.get(index, 0) if (place + 1) % _ONE_UNTURNED_IN else 0 for place, index in enumerate(chosen)]
    return torch.stack([windows[index].roll(-shift) for index, shift in zip(chosen, shifts, strict=True)])


def windows_by_model(checkpoint: Path, count: int, length: int, seed: int, device: torch.device) -> Tensor:
    """Continuations of varied openings (prose, code, other languages, chat), joined into windows."""
    tokenizer = reference.load_tokenizer(checkpoint)
    model = reference.load_model(checkpoint, fast_dtype(device)).to(device)
    lines = resources.files(__package__).joinpath("openings.txt").read_text(encoding="utf-8").splitlines()
    openings = [
        reference.encode_prompt(tokenizer, line[1:])
        if line.startswith(_QUESTION)
        else reference.encode(tokenizer, line.replace("\\n", "\n"))
        for line in lines
    ]
    # A template's long system prompt must not crowd out the question.
    openings = [ids if len(ids) <= _LONGEST_OPENING else ids[:1] + ids[-_LONGEST_OPENING // 2 :] for ids in openings]
    rng = random.Random(seed)
    rng.shuffle(openings)
    piece_length = min(_TOKENS_PER_PIECE, length)
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    key_width = config.hidden_size * getattr(config, "num_key_value_heads", heads) / heads
    cache_bytes = 4 * model.dtype.itemsize * config.num_hidden_layers * key_width * piece_length
    at_once = max(1, min(_MOST_PIECES_AT_ONCE, int(_CACHE_BYTES / cache_bytes)))
    generator = torch.Generator(device).manual_seed(seed)
    pieces = torch.full((-(-count * length // piece_length), piece_length), -1, device=device)
    for row, opening in zip(pieces, itertools.cycle(openings)):
        row[: len(opening)] = torch.tensor(opening[:piece_length])
    steps = [(rows, position) for rows in pieces.split(at_once) for position in range(1, piece_length)]
    with torch.inference_mode():
        # Every row starts at position 0 and is held to its opening until that ends, so no row needs padding.
        cache = None
        for rows, position in track(steps, "Writing calibration text"):
            result = model(rows[:, position - 1 : position], cache=cache if position > 1 else None, use_cache=True)
            cache = result.cache
            given = rows[:, position]
            given.copy_(torch.where(given < 0, _sample(result.logits[:, -1], generator), given))
    shuffled = pieces.cpu()[rng.sample(range(len(pieces)), len(pieces))].flatten()
    # Half the windows start in mid-sentence, as text does when a long document is cut up.
    middle = count // 2 * length
    stream = torch.cat([shuffled[:middle], shuffled[middle:].roll(piece_length // 2)])
    return stream[: count * length].view(count, length)


def _sample(logits: Tensor, generator: torch.Generator) -> Tensor:
    cumulative = logits.float().softmax(-1).cumsum_(-1)
    draws = torch.rand(len(logits), 1, generator=generator, device=logits.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws)[:, 0]


def sample_feeds(graph: Path, checkpoint: Path, count: int, samples: Path | None) -> list[Feeds]:
    text = TextCalibration.for_graph(graph, checkpoint, samples)
    windows = text.windows(-(-count * _SEARCHED_TOKENS // text.length), seed=0)
    pieces = [{"input_ids": piece} for window in windows for piece in window["input_ids"].split(_SEARCHED_TOKENS, 1)]
    return half_cached(graph, feeds_of_windows(graph, pieces[:count]))


def range_feeds(graph: Path, checkpoint: Path) -> list[Feeds]:
    tokenizer = reference.load_tokenizer(checkpoint)
    prompts = [reference.encode_prompt(tokenizer, prompt) for prompt in RANGE_PROMPTS]
    prompts += [reference.encode(tokenizer, prompt) for prompt in RANGE_PROMPTS]
    # Only the last token reaches the end of the graph, so first tokens need a run of their own.
    prompts += [ids[:1] for ids in prompts]
    return feeds_of_windows(graph, [{"input_ids": [ids]} for ids in prompts])


def trace_inputs(bundle: Path, checkpoint: Path, count: int, samples: Path | None) -> list[Feeds]:
    tokenizer = reference.load_tokenizer(checkpoint)
    pieces = cut_samples(as_texts(read_samples(samples)) if samples else held_out()[:1], 4 * _TRACED_TOKENS)
    chosen = pieces[:: max(1, len(pieces) // count)][:count]
    encoded = (reference.encode(tokenizer, piece)[:_TRACED_TOKENS] for piece in chosen)
    return [{"input_ids": np.array([ids])} for ids in encoded if ids]
