"""Compute only some of the positions that pad a clip to 30 seconds.

A position that is kept stands for those dropped around it: attention counts it that many times. It also lacks its
neighbours, so after each layer a stored offset moves it back to where the whole padding would have put it.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from olivepress.families.whisper import assemble
from olivepress.families.whisper.assemble import END, HIDDEN, POSITIONS
from olivepress.graph import edit
from olivepress.graph.edit import MICROSOFT, Builder, operand

DENSE = "dense_positions"
"""How many positions, from the first, are all computed. One number for the whole batch."""
OFFSETS = "padding_offsets"
FEWEST_DENSE = 150
# In steps of this size, the number fits in a byte.
DENSE_STEP = 6
_MARGIN = 25
_INT = ir.DataType.INT64


@dataclass
class Correction:
    table: ir.Value
    """Row 0 is for dense positions and stays zero; then one row for each kept position."""
    lookup: ir.Node
    summands: tuple[ir.Value, ir.Value]
    """Their sum is the stream before the correction."""


def layer_ends(graph: ir.Graph) -> list[ir.Node]:
    """The norms that add each encoder layer's MLP to the stream."""
    return [node for node in assemble.encoder_nodes(graph) if node.op_type.startswith("Skip")][1::2]


def thin_padding(graph: ir.Graph, counts: np.ndarray) -> list[Correction]:
    """`counts` says how many positions each one stands for in the padding, 0 to drop it. Offsets start at zero."""
    self_attentions, cross_attentions = assemble.attentions(graph)
    ends = layer_ends(graph)
    entry = assemble.stream_entry(graph)
    width = edit.shape_of(operand(entry.consumers()[0], 1))[-1]
    features = assemble.features_input(graph)
    build = Builder(graph[0], "padding")
    (reader,) = features.consumers()
    dense = _dense_positions(build, features)
    is_dense = build.op("Less", build.integers(range(POSITIONS)), dense)
    is_kept = build.op("Or", is_dense, build.constant(counts > 0))
    kept = build.op("Reshape", build.op("NonZero", is_kept), build.integers([-1]))

    def by_position(values: np.ndarray) -> ir.Value:
        chosen = build.op("Where", is_dense, build.constant(np.zeros(1, values.dtype)), build.constant(values))
        return build.op("Gather", chosen, kept)

    bias = by_position(np.log(np.maximum(counts, 1), dtype=np.float32))
    rows = by_position(np.cumsum(counts > 0))
    # The convolutions give the same for all padding but its last position, so they too stop early.
    frames = build.op("Mul", dense, build.integers(2))
    reader.replace_input_with(0, build.op("Slice", features, build.integers([0]), frames, build.integers([2])))
    is_last = build.op("Cast", build.op("Equal", kept, build.integers(POSITIONS - 1)), to=_INT)
    sources = build.op("Add", build.op("Min", kept, build.op("Sub", dense, build.integers(2))), is_last)
    (add,) = entry.consumers()
    add.replace_input_with(0, Builder(add).op("Gather", entry, sources, axis=1))
    add.replace_input_with(1, Builder(add).op("Gather", operand(add, 1), kept))

    for attention in self_attentions:
        _bias_through_heads(attention, bias, width)
    cross_bias = _for_each_token(cross_attentions[0], bias)
    for attention in cross_attentions:
        attention.resize_inputs(6)
        attention.replace_input_with(5, cross_bias)
    _fill_gaps(next(output for output in graph.outputs if output.name == HIDDEN), is_kept)
    return [_correct(norm, rows, (int(np.count_nonzero(counts)) + 1, width)) for norm in ends]


def _dense_positions(build: Builder, features: ir.Value) -> ir.Value:
    """Padding is every frame at the end that equals the last one."""
    last = build.op("Slice", features, *(build.integers([bound]) for bound in (-1, END, 2)))
    gap = build.op("ReduceMax", build.op("Abs", build.op("Sub", features, last)), build.integers([0, 1]), keepdims=0)
    differs = build.op("Cast", build.op("Greater", gap, build.constant(np.zeros(1, np.float32))), to=_INT)
    enough = -(-(np.arange(2 * POSITIONS) // 2 + _MARGIN) // DENSE_STEP) * DENSE_STEP
    needed = build.op("ReduceMax", build.op("Mul", differs, build.constant(enough)))
    dense = build.op("Clip", needed, build.integers(FEWEST_DENSE), build.integers(POSITIONS))
    dense.name = DENSE
    return dense


def _bias_through_heads(attention: ir.Node, bias: ir.Value, width: int) -> None:
    """The fast attention kernel takes no bias. One more channel in each head carries it, as part of the key."""
    build = Builder(attention)
    heads = edit.attributes(attention)["num_heads"]
    size = width // heads
    query, key = (build.op("Reshape", operand(attention, slot), build.integers([0, 0, heads, size])) for slot in (0, 1))
    shape = build.op("Concat", build.op("Shape", key, end=3), build.integers([1]), axis=0)
    extras = build.constant(np.full(1, size**0.5, np.float32)), build.op("Reshape", bias, build.integers([-1, 1, 1]))
    wider = []
    for by_head, extra in zip((query, key), extras, strict=True):
        joined = build.op("Concat", by_head, build.op("Expand", extra, shape), axis=-1)
        wider.append(build.op("Reshape", joined, build.integers([0, 0, -1])))
    inputs = (*wider, operand(attention, 2))
    edit.replace(attention, build.op(attention.op_type, *inputs, domain=MICROSOFT, num_heads=heads, scale=size**-0.5))


def _for_each_token(attention: ir.Node, bias: ir.Value) -> ir.Value:
    build = Builder(attention)
    tokens = build.op("Shape", operand(attention, 0), start=1, end=2)
    return build.op("Expand", bias, build.op("Concat", build.integers([1, 1]), tokens, build.integers([1]), axis=0))


def _fill_gaps(hidden: ir.Value, is_kept: ir.Value) -> None:
    """The encoder's output keeps its shape: a dropped position repeats the kept one before it."""

    def repeat(build: Builder, thinned: ir.Value) -> ir.Value:
        count = build.op("CumSum", build.op("Cast", is_kept, to=_INT), build.integers(0))
        return build.op("Gather", thinned, build.op("Sub", count, build.integers(1)), axis=1)

    last = hidden.producer()
    assert last is not None
    edit.append(last, repeat)


def _correct(norm: ir.Node, rows: ir.Value, shape: tuple[int, int]) -> Correction:
    build = Builder(norm)
    summands = operand(norm, 0), operand(norm, 1)
    table = build.constant(np.zeros(shape, np.float32), f"{str(norm.name).split('/')[0]}.{OFFSETS}")
    lookup = build.node("Gather", table, rows)
    norm.replace_input_with(1, build.op("Add", summands[1], lookup.outputs[0]))
    return Correction(table, lookup, summands)
