"""On the CPU, attend to the rows of the audio's cache that are in use, in float32 or int8."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.families.whisper.assemble import POSITIONS
from olivepress.graph import edit
from olivepress.graph.edit import MICROSOFT, Builder, operand


@dataclass
class Grid:
    """The int8 values of one cache, by channel."""

    scale: np.ndarray
    zero: np.ndarray
    """Not undone by the decoder, so it may differ from 0 for keys only: softmax ignores their shift."""


def attend_in_place(attentions: list[ir.Node], heads: int, size: int, grids: Sequence[Grid]) -> None:
    """GroupQueryAttention reads the cache where it is, but for a batch it takes only one token at a time."""
    build, query, bias = Builder(attentions[0]), operand(attentions[0], 0), edit.optional_operand(attentions[0], 5)
    batch = build.op("Shape", query, end=1)
    is_one_token = build.op("Equal", build.op("Shape", query, start=1, end=2), build.integers([1]))
    used = build.integers([POSITIONS]) if bias is None else build.op("Shape", bias, start=3)
    total = build.op("Cast", used, to=ir.DataType.INT32)
    last = build.op("Expand", build.op("Sub", total, build.constant(np.ones(1, np.int32))), batch)
    no_keys = build.op("ConstantOfShape", build.op("Concat", batch, build.integers([0, heads * size]), axis=0))

    def for_one_token(inputs: list[ir.Value], scales: list[np.ndarray], build: Builder) -> ir.Value:
        attrs: dict[str, Any] = {"num_heads": heads, "kv_num_heads": heads, "causal": 0}
        if scales:
            # With int8 it insists on cache outputs.
            attrs |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}
            attrs["outputs"] = 3
        rest = (last, total, None, None, None, bias, None, *map(build.constant, scales))
        operands = (inputs[0], no_keys, no_keys, *inputs[1:], *rest)
        return build.node("GroupQueryAttention", *operands, domain=MICROSOFT, **attrs).outputs[0]

    def for_a_prompt(inputs: list[ir.Value], scales: list[np.ndarray], build: Builder) -> ir.Value:
        rows = [build.op("Slice", cache, build.integers([0]), used, build.integers([2])) for cache in inputs[1:]]
        for at, scale in enumerate(scales):
            widened = build.op("Cast", rows[at], to=ir.DataType.FLOAT)
            rows[at] = build.op("Mul", widened, build.constant(scale.reshape(heads, 1, size)))
        return build.op("MultiHeadAttention", inputs[0], *rows, None, None, bias, domain=MICROSOFT, num_heads=heads)

    for layer, attention in enumerate(attentions):
        own = [operand(attention, at) for at in range(3)], [grid.scale for grid in grids[2 * layer : 2 * layer + 2]]
        token = _branch(f"{attention.name}.token", partial(for_one_token, *own))
        prompt = _branch(f"{attention.name}.prompt", partial(for_a_prompt, *own))
        edit.replace(attention, Builder(attention).op("If", is_one_token, then_branch=token, else_branch=prompt))


def _branch(name: str, write: Callable[[Builder], ir.Value]) -> ir.Graph:
    graph = ir.Graph([], [], nodes=[anchor := ir.node("Identity", [])], name=name)
    result = write(Builder(anchor, name))
    result.dtype = ir.DataType.FLOAT
    graph.outputs.append(result)
    graph.remove(anchor)
    return graph
