"""Rotate the residual stream and the value heads, which spreads outliers evenly. The model is unchanged.

The structure is read from the graph, not from a list of architectures. A stream that holds anything but sums,
linear maps and norms (some models scale each branch by channel) is left as it is.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit, experts
from olivepress.graph.attention import value_projection
from olivepress.graph.edit import Builder, operand
from olivepress.graph.embeddings import IMAGE_ENTRY, token_lookups
from olivepress.graph.feeds import EMBEDS_INPUT
from olivepress.graph.orthogonal import mean_preserving_orthogonal, random_orthogonal

# For each norm: how many inputs it sums, and where its shift is. Its gain follows the summed inputs.
_NORMS = {
    "SimplifiedLayerNormalization": (1, None),
    "RMSNormalization": (1, None),
    "LayerNormalization": (1, 2),
    "SkipSimplifiedLayerNormalization": (2, None),
    "SkipLayerNormalization": (2, 3),
}
_SUM_OUTPUT = 3


@dataclass
class _Stream:
    written: dict[ir.Value, None] = field(default_factory=dict)
    """Weights, tables and biases whose last axis is the stream's."""
    mixtures: dict[ir.Node, None] = field(default_factory=dict)
    """Those that write to it."""
    norms: dict[ir.Node, None] = field(default_factory=dict)
    images: ir.Value | None = None


def rotate_residual_stream(
    graph: ir.Graph, rng: np.random.Generator, start: ir.Value | None = None, centre: bool = False
) -> bool:
    """The stream that holds `start`, by default the tokens'.

    `centre` is for streams read by LayerNorm alone. It takes the mean out of all that is written to the stream,
    after which the faster RMSNorm gives the same.
    """
    start = start or _embedded_tokens(graph)
    stream = None if start is None else _find_stream(start)
    if stream is None:
        return False
    width = edit.shape_of(next(iter(stream.written)))[-1]
    rotation = mean_preserving_orthogonal(width, rng).astype(np.float32)
    writing = rotation - np.float32(1 / width) if centre else rotation
    for weight in stream.written:
        edit.transform(weight, lambda data: data @ writing)
    for mixture in stream.mixtures:
        edit.transform(operand(mixture, experts.DOWN), lambda data: writing.T @ data)
    if stream.images:
        for user, index in list(stream.images.uses()):
            build = Builder(user)
            user.replace_input_with(index, build.op("MatMul", stream.images, build.constant(writing, IMAGE_ENTRY)))
    for norm in stream.norms:
        _fold_norm(norm, rotation)
        if centre and norm.op_type == "SkipLayerNormalization" and len(norm.inputs) == 4:
            norm.op_type = "SkipSimplifiedLayerNormalization"
            norm.resize_inputs(3)
    return True


def rotate_value_heads(graph: ir.Graph, rng: np.random.Generator) -> None:
    for attention in graph:
        if attention.op_type not in ("GroupQueryAttention", "MultiHeadAttention"):
            continue
        projection = value_projection(attention)
        merge = edit.sole_consumer(attention.outputs[0])
        if projection is None or merge is None or not edit.is_linear(merge):
            continue
        linear, values = projection
        if not (edit.sole_consumer(operand(linear, 1)) and edit.sole_consumer(operand(merge, 1))):
            continue
        attrs = edit.attributes(attention)
        head_size = (values.stop - values.start) // attrs.get("kv_num_heads", attrs["num_heads"])
        rotation = random_orthogonal(head_size, rng).astype(np.float32)
        for weight in filter(None, (operand(linear, 1), edit.bias_after(linear))):
            edit.transform(weight, partial(_rotate_heads, rotation, values))
        edit.transform(operand(merge, 1), partial(_unrotate_heads, rotation))


def _rotate_heads(rotation: np.ndarray, columns: slice, weight: np.ndarray) -> np.ndarray:
    heads = weight[..., columns]
    weight[..., columns] = (heads.reshape(-1, len(rotation)) @ rotation).reshape(heads.shape)
    return weight


def _unrotate_heads(rotation: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return (rotation.T @ weight.reshape(-1, len(rotation), weight.shape[1])).reshape(weight.shape)


def _embedded_tokens(graph: ir.Graph) -> ir.Value | None:
    lookups = token_lookups(graph)
    if len(lookups) != 1:
        return None
    restore = edit.sole_consumer(lookups[0].outputs[0])
    return (restore if restore is not None and edit.is_linear(restore) else lookups[0]).outputs[0]


def _find_stream(start: ir.Value) -> _Stream | None:
    """Flood outwards from one of its values."""
    stream = _Stream()
    seen = {start}
    frontier = [start]
    while frontier:
        value = frontier.pop()
        if value.is_graph_input() and value.name == EMBEDS_INPUT:
            stream.images = value
            continue
        if value.is_graph_output() or value.is_graph_input():
            return None
        joined = list(value.consumers())
        producer = value.producer()
        if producer is None:
            stream.written[value] = None
        elif edit.is_linear(producer) or (producer.op_type == "Gather" and not _stream_values(producer)):
            weight = operand(producer, int(producer.op_type == "MatMul"))
            if not (weight.is_initializer() and edit.sole_consumer(weight)):
                return None
            stream.written[weight] = None
        elif experts.is_mixture(producer):
            stream.mixtures[producer] = None
            stream.written |= dict.fromkeys(filter(None, [edit.optional_operand(producer, experts.DOWN_BIAS)]))
        elif producer.op_type in _NORMS and value.index() != _SUM_OUTPUT:
            return None
        else:
            joined.append(producer)
        for node in joined:
            neighbours = _stream_values(node)
            if value not in neighbours:
                return None
            if node.op_type in _NORMS:
                stream.norms[node] = None
            frontier += [neighbour for neighbour in neighbours if neighbour not in seen]
            seen.update(neighbours)
    widths = {edit.shape_of(weight)[-1:] for weight in stream.written}
    readers = [reader for norm in stream.norms for reader in norm.outputs[0].consumers()]
    # LayerNorm's shift would have to go into each expert's bias.
    has_shift = any(_NORMS[norm.op_type][1] for norm in stream.norms)
    products = [reader for reader in readers if has_shift or not experts.is_mixture(reader)]
    only_linear = all(edit.is_linear(reader) and edit.sole_consumer(operand(reader, 1)) for reader in products)
    exposed = any(norm.outputs[0].is_graph_output() for norm in stream.norms)
    return stream if stream.norms and len(widths) == 1 and only_linear and not exposed else None


def _stream_values(node: ir.Node) -> list[ir.Value]:
    """The inputs and outputs that turn together when this node is in the stream; none if it cannot be."""
    if node.op_type == "Add":
        return [operand(node, 0), operand(node, 1), node.outputs[0]]
    if node.op_type == "Gather" and edit.attributes(node).get("axis") == 1 and not edit.is_constant(node.inputs[0]):
        return [operand(node, 0), node.outputs[0]]
    if node.op_type == "Where":
        return [operand(node, 1), operand(node, 2), node.outputs[0]]
    if node.op_type == "Mul" and edit.is_constant(node.inputs[1]) and edit.tensor_of(operand(node, 1)).size == 1:
        return [operand(node, 0), node.outputs[0]]
    if node.op_type in _NORMS:
        summed, shift = _NORMS[node.op_type]
        bias = edit.optional_operand(node, (shift or summed) + 1)
        return [*filter(None, [*node.inputs[:summed], bias]), *node.outputs[_SUM_OUTPUT:]]
    return []


def _fold_norm(norm: ir.Node, rotation: np.ndarray) -> None:
    """Move the gain and shift into the products that read the norm, and let those undo the rotation."""
    gain_index, shift_index = _NORMS[norm.op_type]
    gain = edit.read(operand(norm, gain_index))
    norm.replace_input_with(gain_index, _filled(norm, 1, len(gain)))
    shift = None
    if shift_index is not None and edit.optional_operand(norm, shift_index) is not None:
        shift = edit.read(operand(norm, shift_index))
        norm.replace_input_with(shift_index, _filled(norm, 0, len(gain)))
    for reader in norm.outputs[0].consumers():
        if experts.is_mixture(reader):
            edit.transform(operand(reader, experts.UP), lambda data: data @ (gain[:, None] * rotation))
            continue
        weight = operand(reader, 1)
        if shift is not None:
            _add_bias(reader, shift @ edit.read(weight))
        edit.transform(weight, lambda data: rotation.T @ (gain[:, None] * data))


def _filled(norm: ir.Node, number: int, width: int) -> ir.Value:
    """One vector shared by all norms."""
    build = Builder(norm)
    name = f"norm.{width}_of_{number}"
    return build.graph.initializers.get(name) or build.constant(np.full(width, number, np.float32), name)


def _add_bias(linear: ir.Node, extra: np.ndarray) -> None:
    bias = edit.bias_after(linear)
    if bias is not None:
        edit.transform(bias, lambda data: data + extra)
    else:
        edit.append(linear, lambda build, product: build.op("Add", product, build.constant(extra)))
