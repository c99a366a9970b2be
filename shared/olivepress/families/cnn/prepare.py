"""Bring a network into the form that integer kernels take. The model is unchanged."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import FOLDED, Builder, has_batch_norm, has_weight, operand

Spreads = dict[ir.Value, tuple[np.ndarray, np.ndarray]]
"""The mean and deviation of each channel of a value, as BatchNorm saw them in training."""
_RESHAPING = ("Flatten", "Reshape")
_TRANSPARENT = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Identity", "Add")
# A channel reaches this many deviations. A strength of 1 would even out the activations alone, and 0 the weights.
_DEVIATIONS = 4
_STRENGTH = 0.7
_LARGEST_FACTOR = 16


def set_weights(node: ir.Node, weight: np.ndarray, bias: np.ndarray, is_folded: bool = False) -> None:
    """As new constants, since the old ones may be shared."""
    build = Builder(node)
    mark = FOLDED if is_folded or has_batch_norm(node) else ""
    node.resize_inputs(3)
    node.replace_input_with(1, build.constant(weight.astype(np.float32), f"{edit.label(node)}.{mark}weight"))
    node.replace_input_with(2, build.constant(bias.astype(np.float32), f"{edit.label(node)}.{mark}bias"))


def weights_of(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """Outputs come first, and a missing bias is zeros."""
    weight, bias = edit.read(operand(node, 1)), edit.optional_operand(node, 2)
    return weight, np.zeros(len(weight), np.float32) if bias is None else edit.read(bias)


def standardize(graph: ir.Graph) -> None:
    """Linear layers become Gemm with [outputs, inputs] weights, and a mean over the image becomes pooling."""
    for node in list(graph):
        attrs = edit.attributes(node)
        first = edit.optional_operand(node, 0)
        rank = None if first is None or first.shape is None else len(first.shape)
        if node.op_type == "MatMul" and rank == 2 and edit.is_linear(node):
            node.op_type = "Gemm"
        if node.op_type == "Gemm" and has_weight(node):
            weight, bias = edit.read(operand(node, 1)), edit.optional_operand(node, 2)
            weight = attrs.get("alpha", 1) * (weight if attrs.get("transB") else weight.T)
            shift = np.zeros(1) if bias is None else attrs.get("beta", 1) * np.squeeze(edit.read(bias))
            if shift.ndim < 2:
                set_weights(node, weight, np.broadcast_to(shift, len(weight)))
                node.attributes["alpha"] = ir.AttrFloat32("alpha", 1)
                node.attributes["beta"] = ir.AttrFloat32("beta", 1)
                node.attributes["transB"] = ir.AttrInt64("transB", 1)
        elif node.op_type == "ReduceMean" and rank == 4:
            given = edit.optional_operand(node, 1)
            axes = edit.read(given).ravel() if given is not None and edit.is_constant(given) else attrs.get("axes", ())
            if sorted(axis % 4 for axis in axes) == [2, 3]:
                build = Builder(node, edit.label(node))
                pooled = build.op("GlobalAveragePool", operand(node, 0))
                edit.replace(node, pooled if attrs.get("keepdims", 1) else build.op("Flatten", pooled))


def is_standard(node: ir.Node) -> bool:
    if not has_weight(node):
        return False
    attrs = edit.attributes(node)
    bias = edit.optional_operand(node, 2)
    is_plain = attrs.get("transB") and not attrs.get("transA") and attrs.get("alpha", 1) == attrs.get("beta", 1) == 1
    return bool(node.op_type == "Conv" or is_plain) and (bias is None or len(edit.shape_of(bias)) == 1)


def fold_batch_norms(graph: ir.Graph) -> Spreads:
    """Into the Conv or Gemm before each. Returns what the folded ones knew."""
    spreads: Spreads = {}
    for norm in [node for node in graph if node.op_type == "BatchNormalization"]:
        layer = operand(norm, 0).producer()
        if layer is None or not is_standard(layer) or not edit.sole_consumer(operand(norm, 0)):
            continue
        if not all(map(edit.is_constant, norm.inputs[1:])) or edit.attributes(norm).get("training_mode"):
            continue
        gain, shift, mean, variance = (edit.read(operand(norm, index)).astype(np.float64) for index in range(1, 5))
        factor = gain / np.sqrt(variance + edit.attributes(norm).get("epsilon", 1e-5))
        weight, bias = weights_of(layer)
        set_weights(layer, (weight.T * factor).T, (bias - mean) * factor + shift, is_folded=True)
        edit.replace(norm, layer.outputs[0])
        spreads[layer.outputs[0]] = shift, np.abs(factor) * np.sqrt(variance)
    return spreads


@dataclass
class _Group:
    """Values whose channels have to be scaled together."""

    values: set[ir.Value] = field(default_factory=set)
    writers: dict[ir.Node, None] = field(default_factory=dict)
    readers: dict[ir.Node, None] = field(default_factory=dict)


def equalize(graph: ir.Graph, spreads: Spreads) -> int:
    """Returns the number of groups that were scaled."""
    seen: set[ir.Value] = set()
    count = 0
    for start in spreads:
        if start in seen or (group := _flood(start)) is None:
            continue
        seen |= group.values
        if group.readers and all(writer.outputs[0] in spreads for writer in group.writers):
            _scale(group, _factors(group, spreads))
            count += 1
    return count


def _inputs_by_group(reader: ir.Node) -> np.ndarray:
    """Its weight as [groups, outputs, inputs, taps]."""
    weight = edit.read(operand(reader, 1))
    groups = edit.attributes(reader).get("group", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _flood(start: ir.Value) -> _Group | None:
    group = _Group({start})
    frontier = [start]
    while frontier:
        value = frontier.pop()
        if (producer := value.producer()) is None or value.is_graph_output():
            return None
        for node in (producer, *value.consumers()):
            if is_standard(node):
                (group.writers if node is producer else group.readers)[node] = None
                continue
            if len(node.outputs) > 1 or not _keeps_channels(node):
                return None
            sides = [*node.inputs[: 2 if node.op_type == "Add" else 1], *node.outputs]
            frontier += [side for side in sides if side is not None and side not in group.values]
            group.values.update(frontier)
    widths = {edit.shape_of(operand(node, 1))[0] for node in group.writers}
    widths |= {edit.shape_of(operand(node, 1))[1] * edit.attributes(node).get("group", 1) for node in group.readers}
    return group if len(widths) == 1 else None


def _keeps_channels(node: ir.Node) -> bool:
    if node.op_type not in _RESHAPING:
        return node.op_type in _TRANSPARENT
    before = operand(node, 0).producer()
    is_pooled = before is not None and before.op_type == "GlobalAveragePool"
    return is_pooled and all(map(is_standard, node.outputs[0].consumers()))


def _factors(group: _Group, spreads: Spreads) -> np.ndarray:
    means, deviations = np.array([spreads[writer.outputs[0]] for writer in group.writers]).transpose(1, 0, 2)
    reach = np.maximum(means.sum(0), 0) + _DEVIATIONS * np.sqrt(np.square(deviations).sum(0))
    use = np.sqrt(sum(np.square(_inputs_by_group(reader)).sum((1, 3)).ravel() for reader in group.readers))
    reach, use = (np.maximum(sizes / (sizes.max() + 1e-30), 1e-6) for sizes in (reach, use))
    factors = reach**-_STRENGTH * use ** (1 - _STRENGTH)
    return np.clip(factors / np.median(factors), 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


def _scale(group: _Group, factors: np.ndarray) -> None:
    for writer in group.writers:
        weight, bias = weights_of(writer)
        set_weights(writer, (weight.T * factors).T, bias * factors)
    for reader in group.readers:
        weight, bias = weights_of(reader)
        grouped = _inputs_by_group(reader)
        set_weights(reader, (grouped / factors.reshape(len(grouped), 1, -1, 1)).reshape(weight.shape), bias)
