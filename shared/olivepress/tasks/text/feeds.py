"""A decoder's inputs for the search, the range scan and the trace."""

from pathlib import Path

import numpy as np

from olivepress.checks import reference
from olivepress.graph.feeds import Feeds
from olivepress.runtime.ranges import feeds_of_windows
from olivepress.search.inputs import half_cached
from olivepress.tasks.text import probes
from olivepress.tasks.text.calibration import TextCalibration
from olivepress.tasks.text.samples import cut_samples, read_samples

_SEARCHED_TOKENS = 32
_TRACED_TOKENS = 256


def sample_feeds(graph: Path, checkpoint: Path, count: int, samples: Path | None) -> list[Feeds]:
    text = TextCalibration.for_graph(graph, checkpoint, samples)
    windows = text.windows(-(-count * _SEARCHED_TOKENS // text.length), seed=0)
    pieces = [{"input_ids": piece} for window in windows for piece in window["input_ids"].split(_SEARCHED_TOKENS, 1)]
    return half_cached(graph, feeds_of_windows(graph, pieces[:count]))


def range_feeds(graph: Path, checkpoint: Path) -> list[Feeds]:
    tokenizer = reference.load_tokenizer(checkpoint)
    prompts = [reference.encode_prompt(tokenizer, prompt) for prompt in probes.RANGE_PROMPTS]
    prompts += [reference.encode(tokenizer, prompt) for prompt in probes.RANGE_PROMPTS]
    # Only the last token reaches the end of the graph, so first tokens need a run of their own.
    prompts += [ids[:1] for ids in prompts]
    return feeds_of_windows(graph, [{"input_ids": [ids]} for ids in prompts])


def trace_inputs(checkpoint: Path, count: int, samples: Path | None) -> list[Feeds]:
    tokenizer = reference.load_tokenizer(checkpoint)
    pieces = cut_samples(read_samples(samples) if samples else probes.held_out()[:1], 4 * _TRACED_TOKENS)
    chosen = pieces[:: max(1, len(pieces) // count)][:count]
    encoded = (reference.encode(tokenizer, piece)[:_TRACED_TOKENS] for piece in chosen)
    return [{"input_ids": np.array([ids])} for ids in encoded if ids]
