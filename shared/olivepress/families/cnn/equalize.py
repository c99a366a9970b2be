"""Scale channels so that they fill a tensor's one grid evenly. The model is unchanged.

ReLU, pooling and sums all let a positive factor through, so a channel can grow in the layers that write it and shrink
in those that read it. How large it gets comes from BatchNorm, so this needs no data.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from olivepress.families.cnn.prepare import Spreads, is_standard, set_weights, weights_of
from olivepress.graph import edit
from olivepress.graph.edit import operand

_TRANSPARENT = (
    "Relu",
    "LeakyRelu",
    "MaxPool",
    "AveragePool",
    "GlobalAveragePool",
    "Identity",
    "Add",
    "Flatten",
    "Reshape",
)
# A channel reaches this many deviations. A strength of 1 would even out the activations alone, and 0 the weights.
_DEVIATIONS, _STRENGTH, _LARGEST_FACTOR = 4, 0.7, 16


@dataclass
class _Group:
    """Values whose channels have to be scaled together."""

    values: set[ir.Value] = field(default_factory=set)
    writers: dict[ir.Node, None] = field(default_factory=dict)
    readers: dict[ir.Node, None] = field(default_factory=dict)


def equalize(graph: ir.Graph, spreads: Spreads) -> int:
    """Returns the number of groups that were scaled."""
    seen, count = set[ir.Value](), 0
    for start in (value for value in spreads if value not in seen):
        group = _flood(start)
        seen |= group.values if group else set()
        if group and group.readers and all(writer.outputs[0] in spreads for writer in group.writers):
            _scale(group, _factors(group, spreads))
            count += 1
    return count


def _inputs_by_group(reader: ir.Node) -> np.ndarray:
    """Its weight as [groups, outputs, inputs, taps]."""
    weight, groups = edit.read(operand(reader, 1)), edit.attributes(reader).get("group", 1)
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _flood(start: ir.Value) -> _Group | None:
    group, frontier = _Group({start}), [start]
    while frontier:
        value = frontier.pop()
        if (producer := value.producer()) is None or value.is_graph_output():
            return None
        for node in (producer, *value.consumers()):
            if is_standard(node):
                (group.writers if node is producer else group.readers)[node] = None
                continue
            sides = [*node.inputs[: 1 + (node.op_type == "Add")], *node.outputs]
            if node.op_type not in _TRANSPARENT or len(node.outputs) > 1 or not _keeps_channels(node):
                return None
            frontier += [side for side in sides if side is not None and side not in group.values]
            group.values.update(frontier)
    widths = {edit.shape_of(operand(node, 1))[0] for node in group.writers}
    widths |= {edit.shape_of(operand(node, 1))[1] * edit.attributes(node).get("group", 1) for node in group.readers}
    return group if len(widths) == 1 else None


def _keeps_channels(node: ir.Node) -> bool:
    if node.op_type not in ("Flatten", "Reshape"):
        return True
    before = operand(node, 0).producer()
    return (
        before is not None
        and before.op_type == "GlobalAveragePool"
        and all(map(is_standard, node.outputs[0].consumers()))
    )


def _factors(group: _Group, spreads: Spreads) -> np.ndarray:
    means, deviations = np.array([spreads[writer.outputs[0]] for writer in group.writers]).transpose(1, 0, 2)
    reach = np.maximum(means.sum(0), 0) + _DEVIATIONS * np.sqrt(np.square(deviations).sum(0))
    use = np.sqrt(sum(np.square(_inputs_by_group(reader)).sum((1, 3)).ravel() for reader in group.readers))
    reach, use = (np.maximum(own / (own.max() + 1e-30), 1e-6) for own in (reach, use))
    factors = reach**-_STRENGTH * use ** (1 - _STRENGTH)
    return np.clip(factors / np.median(factors), 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


def _scale(group: _Group, factors: np.ndarray) -> None:
    for writer in group.writers:
        weight, bias = weights_of(writer)
        set_weights(writer, (weight.T * factors).T, bias * factors)
    for reader in group.readers:
        (weight, bias), grouped = weights_of(reader), _inputs_by_group(reader)
        set_weights(reader, (grouped / factors.reshape(len(grouped), 1, -1, 1)).reshape(weight.shape), bias)
