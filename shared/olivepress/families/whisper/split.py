"""Cut Whisper's graph into the encoder and the decoder that GenAI runs, at the keys and values of the audio.

GenAI hands the decoder nothing but this cache, at a fixed length. So a thinned encoder fills the rows that it does
not use with one number, which tells the decoder how many positions are dense.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.families.whisper.assemble import HIDDEN, POSITIONS, attentions, features_input
from olivepress.families.whisper.thin import DENSE, DENSE_STEP
from olivepress.graph import edit
from olivepress.graph.edit import MICROSOFT, Builder, declare, operand
from olivepress.graph.layers import PAST, PRESENT

_INT8_SHIFT = 128


@dataclass
class Grid:
    """The int8 values of one cache, by channel."""

    scale: np.ndarray
    zero: np.ndarray
    """Not undone by the decoder, so it may differ from 0 for keys only: softmax ignores their shift."""


def keep_encoder(graph: ir.Graph, grids: Sequence[Grid] = ()) -> None:
    """With `grids`, for each layer's keys and then its values, the cache is int8."""
    dense = _dense(graph)
    outputs = [output for output in graph.outputs if output.name == HIDDEN]
    dtype, heads, size = _layout(graph, grids)
    for index, (attention, slot, name) in enumerate(_audio_caches(graph, PRESENT)):
        build = Builder(attention)
        value = operand(attention, slot)
        if grids:
            # One scale for the whole tensor is many times faster than one for each channel.
            scaled = build.op("Mul", value, build.constant(1 / grids[index].scale))
            shifted = build.op("Add", scaled, build.constant(grids[index].zero)) if grids[index].zero.any() else scaled
            unit = build.constant(np.array(1, np.float32)), build.constant(np.array(0, np.int8))
            value = build.op("QuantizeLinear", shifted, *unit)
        by_head = build.op("Reshape", value, build.integers([0, 0, heads, size]))
        cache = build.op("Transpose", by_head, perm=[0, 2, 1, 3])
        if dense is not None:
            spare = build.op("Sub", build.integers([POSITIONS]), build.op("Shape", value, start=1, end=2))
            mark = build.op("Sub", build.op("Div", dense, build.integers(DENSE_STEP)), build.integers(_INT8_SHIFT))
            pads = build.op("Concat", build.integers([0] * 6), spare, build.integers([0]), axis=0)
            cache = build.op("Pad", cache, pads, build.op("Squeeze", build.op("Cast", mark, to=dtype)))
        outputs.append(declare(cache, name, dtype, "batch", heads, POSITIONS, size))
    graph.outputs[:] = outputs
    graph.inputs[:] = [features_input(graph)]


def keep_decoder(graph: ir.Graph, on_cpu: bool, grids: Sequence[Grid] = ()) -> None:
    dense = _dense(graph)
    dtype, heads, size = _layout(graph, grids)
    _, cross = attentions(graph)
    for attention, slot, name in _audio_caches(graph, PAST):
        cache = ir.val(name, dtype, ir.Shape(["batch", heads, POSITIONS, size]))
        graph.inputs.append(cache)
        attention.replace_input_with(slot, cache)
    if dense is not None:
        dense.replace_all_uses_with(_read_mark(Builder(graph[0], "padding"), operand(cross[0], 1)))
    if on_cpu:
        attend_in_place(cross, heads, size, grids)
    graph.outputs[:] = [output for output in graph.outputs if output.name != HIDDEN]
    graph.inputs.remove(features_input(graph))


def _dense(graph: ir.Graph) -> ir.Value | None:
    return next((node.outputs[0] for node in graph if node.outputs[0].name == DENSE), None)


def _layout(graph: ir.Graph, grids: Sequence[Grid]) -> tuple[ir.DataType, int, int]:
    cache = next(value for value in graph.inputs if value.name == PAST.format("key", "self", 0))
    assert cache.dtype is not None and cache.shape is not None
    _, heads, _, size = cache.shape
    assert isinstance(heads, int) and isinstance(size, int)
    return ir.DataType.INT8 if grids else cache.dtype, heads, size


def _audio_caches(graph: ir.Graph, pattern: str) -> list[tuple[ir.Node, int, str]]:
    """For each layer's keys and then its values: the attention, which of its inputs they are, and the cache's name."""
    return [
        (attention, slot, pattern.format(kind, "cross", layer))
        for layer, attention in enumerate(attentions(graph)[1])
        for slot, kind in ((1, "key"), (2, "value"))
    ]


def _read_mark(build: Builder, cache: ir.Value) -> ir.Value:
    """No real key has the same number in every channel."""
    row = build.op("Cast", build.op("GatherND", cache, build.integers([0, 0, POSITIONS - 1])), to=ir.DataType.FLOAT)
    least, most = (build.op(op_type, row) for op_type in ("ReduceMin", "ReduceMax"))
    steps = build.op("Add", build.op("Cast", most, to=ir.DataType.INT64), build.integers(_INT8_SHIFT))
    marked = build.op("Mul", steps, build.integers(DENSE_STEP))
    return build.op("Where", build.op("Equal", least, most), marked, build.integers([POSITIONS]))


def attend_in_place(attentions: list[ir.Node], heads: int, size: int, grids: Sequence[Grid]) -> None:
    """GroupQueryAttention reads the cache where it is, but for a batch it takes only one token at a time."""
    build = Builder(attentions[0])
    query = operand(attentions[0], 0)
    bias = edit.optional_operand(attentions[0], 5)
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
        for index, scale in enumerate(scales):
            widened = build.op("Cast", rows[index], to=ir.DataType.FLOAT)
            rows[index] = build.op("Mul", widened, build.constant(scale.reshape(heads, 1, size)))
        return build.op("MultiHeadAttention", inputs[0], *rows, None, None, bias, domain=MICROSOFT, num_heads=heads)

    for layer, attention in enumerate(attentions):
        inputs = [operand(attention, slot) for slot in range(3)]
        scales = [grid.scale for grid in grids[2 * layer : 2 * layer + 2]]
        token = _branch(f"{attention.name}.token", partial(for_one_token, inputs, scales))
        prompt = _branch(f"{attention.name}.prompt", partial(for_a_prompt, inputs, scales))
        edit.replace(attention, Builder(attention).op("If", is_one_token, then_branch=token, else_branch=prompt))


def _branch(name: str, write: Callable[[Builder], ir.Value]) -> ir.Graph:
    anchor = ir.node("Identity", [])
    graph = ir.Graph([], [], nodes=[anchor], name=name)
    result = write(Builder(anchor, name))
    result.dtype = ir.DataType.FLOAT
    graph.outputs.append(result)
    graph.remove(anchor)
    return graph
