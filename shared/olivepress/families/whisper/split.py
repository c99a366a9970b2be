"""Cut Whisper's graph into the encoder and the decoder that GenAI runs, at the keys and values of the audio.

GenAI hands the decoder nothing but this cache, at a fixed length. So a thinned encoder fills the rows that it does
not use with one number, which tells the decoder how many positions are dense.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from olivepress.families.whisper import parts
from olivepress.families.whisper.assemble import HIDDEN, POSITIONS
from olivepress.families.whisper.cached_attention import Grid, attend_in_place
from olivepress.families.whisper.thin import DENSE, DENSE_STEP
from olivepress.graph.edit import Builder, declare, operand
from olivepress.graph.layers import PAST, PRESENT

_INT8_SHIFT = 128


def keep_encoder(graph: ir.Graph, grids: Sequence[Grid] = ()) -> None:
    """With `grids`, for each layer's keys and then its values, the cache is int8."""
    dense, outputs = _dense(graph), [output for output in graph.outputs if output.name == HIDDEN]
    dtype, heads, size = _layout(graph, grids)
    for at, (attention, kind, layer) in enumerate(_audio_caches(graph)):
        build, value = Builder(attention), operand(attention, 1 + at % 2)
        if grids:
            # One scale for the whole tensor is many times faster than one for each channel.
            scaled = build.op("Mul", value, build.constant(1 / grids[at].scale))
            shifted = build.op("Add", scaled, build.constant(grids[at].zero)) if grids[at].zero.any() else scaled
            unit = build.constant(np.array(1, np.float32)), build.constant(np.array(0, np.int8))
            value = build.op("QuantizeLinear", shifted, *unit)
        by_head = build.op("Reshape", value, build.integers([0, 0, heads, size]))
        cache = build.op("Transpose", by_head, perm=[0, 2, 1, 3])
        if dense is not None:
            spare = build.op("Sub", build.integers([POSITIONS]), build.op("Shape", value, start=1, end=2))
            mark = build.op("Sub", build.op("Div", dense, build.integers(DENSE_STEP)), build.integers(_INT8_SHIFT))
            pads = build.op("Concat", build.integers([0] * 6), spare, build.integers([0]), axis=0)
            cache = build.op("Pad", cache, pads, build.op("Squeeze", build.op("Cast", mark, to=dtype)))
        outputs.append(declare(cache, PRESENT.format(kind, "cross", layer), dtype, "batch", heads, POSITIONS, size))
    graph.outputs[:] = outputs
    graph.inputs[:] = [parts.features(graph)]


def keep_decoder(graph: ir.Graph, on_cpu: bool, grids: Sequence[Grid] = ()) -> None:
    dense, (dtype, heads, size), cross = _dense(graph), _layout(graph, grids), parts.attentions(graph)[1]
    for at, (attention, kind, layer) in enumerate(_audio_caches(graph)):
        cache = ir.val(PAST.format(kind, "cross", layer), dtype, ir.Shape(["batch", heads, POSITIONS, size]))
        graph.inputs.append(cache)
        attention.replace_input_with(1 + at % 2, cache)
    if dense is not None:
        dense.replace_all_uses_with(_read_mark(Builder(graph[0], "padding"), operand(cross[0], 1)))
    if on_cpu:
        attend_in_place(cross, heads, size, grids)
    graph.outputs[:] = [output for output in graph.outputs if output.name != HIDDEN]
    graph.inputs.remove(parts.features(graph))


def _dense(graph: ir.Graph) -> ir.Value | None:
    return next((node.outputs[0] for node in graph if node.outputs[0].name == DENSE), None)


def _layout(graph: ir.Graph, grids: Sequence[Grid]) -> tuple[ir.DataType, int, int]:
    cache = next(value for value in graph.inputs if value.name == PAST.format("key", "self", 0))
    assert cache.dtype is not None and cache.shape is not None
    _, heads, _, size = cache.shape
    assert isinstance(heads, int) and isinstance(size, int)
    return ir.DataType.INT8 if grids else cache.dtype, heads, size


def _audio_caches(graph: ir.Graph) -> Iterator[tuple[ir.Node, str, int]]:
    for layer, attention in enumerate(parts.attentions(graph)[1]):
        yield from ((attention, kind, layer) for kind in ("key", "value"))


def _read_mark(build: Builder, cache: ir.Value) -> ir.Value:
    """No real key has the same number in every channel."""
    row = build.op("Cast", build.op("GatherND", cache, build.integers([0, 0, POSITIONS - 1])), to=ir.DataType.FLOAT)
    least, most = (build.op(op_type, row) for op_type in ("ReduceMin", "ReduceMax"))
    steps = build.op("Add", build.op("Cast", most, to=ir.DataType.INT64), build.integers(_INT8_SHIFT))
    marked = build.op("Mul", steps, build.integers(DENSE_STEP))
    return build.op("Where", build.op("Equal", least, most), marked, build.integers([POSITIONS]))
