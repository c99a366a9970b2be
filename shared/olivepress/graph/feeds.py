"""A graph's inputs for a run of tokens."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import onnx_ir as ir

Feeds = dict[str, np.ndarray]
EMBEDS_INPUT = "inputs_embeds"
"""A decoder's input for the features of images or audio."""
DECODER_IDS = "decoder_input_ids"
FIRST_SCORED = "first_scored"
"""In a calibration window: the logits before this position are never used, so their errors do not count."""
# Time, height and width, in a decoder that was trained beside images.
_POSITION_AXES = 3


def token_feeds(ids: np.ndarray, cached: int = 0) -> Feeds:
    """All that follows from the tokens, under the names that transformers gives it."""
    batch, length = ids.shape
    positions = np.arange(cached, cached + length)
    return {
        "input_ids": ids,
        "attention_mask": np.ones((batch, cached + length), np.int64),
        "position_ids": np.tile(positions, (batch, 1)),
        "token_type_ids": np.zeros_like(ids),
        "cache_position": positions,
    }


def empty_cache(shape: Sequence[Any], batch: int = 1, head_size: int = 0) -> np.ndarray:
    """The sizes that a graph may leave open are the batch, the length and the head size."""
    open_sizes = {0: batch, 3: head_size}
    sizes = [size if isinstance(size, int) else open_sizes.get(axis, 0) for axis, size in enumerate(shape)]
    return np.zeros(sizes, np.float32)


def prompt_feeds(graph: ir.Graph, given: Mapping[str, Any], head_size: int = 0) -> Feeds:
    """With nothing cached. `given` has the tokens, if the graph takes any, and whatever else the model looks at."""
    ids = np.asarray(given.get("input_ids", [[0]]))
    known = token_feeds(ids) | dict(given)
    feeds = {}
    for value in graph.inputs:
        assert value.name and value.dtype and value.shape is not None
        if value.name in known:
            data = np.asarray(known[value.name])
            if value.name == "position_ids" and len(value.shape) > data.ndim:
                data = np.stack([data] * _POSITION_AXES)
        elif value.name == EMBEDS_INPUT:
            data = empty_cache([*ids.shape, value.shape[2]])
        else:
            data = empty_cache(list(value.shape), len(ids), head_size)
        feeds[value.name] = data.astype(value.dtype.numpy())
    return feeds
