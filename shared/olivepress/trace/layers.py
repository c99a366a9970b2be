"""Find each layer of a float graph again in its quantized form."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import clamp_bounds, has_batch_norm, label, operand

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_ROUNDED = ("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool")
# No layer takes more nodes than this in any of its quantized forms.
_MOST_NODES = 64


@dataclass
class Layer:
    source: ir.Node
    output: ir.Value
    """In the float graph, after whatever was fused."""
    fused: list[str]
    twin: ir.Value
    """The same in the quantized graph."""
    nodes: list[ir.Node]
    """Those that compute `twin` from the layer's inputs. Empty where that cannot be told."""
    inputs: dict[ir.Value, ir.Value]
    """The float value for each that those nodes read."""

    def grid(self) -> tuple[float, float, float] | None:
        """The step and the ends of a static output's grid."""
        node = self.twin.producer()
        if node is None or node.op_type != "DequantizeLinear" or not all(map(edit.is_constant, node.inputs[1:])):
            return None
        scale, zero = edit.read(operand(node, 1)), edit.read(operand(node, 2)) if len(node.inputs) > 2 else np.uint8(0)
        step, codes = float(scale.max()), np.iinfo(zero.dtype)
        return step, step * (codes.min - int(zero.max())), step * (codes.max - int(zero.max()))

    def scheme(self) -> tuple[str, float | None]:
        """In words, and the scale of its output or else the median of its weights'."""
        kinds, grid = {node.op_type: node for node in self.nodes}, self.grid()
        scales = [edit.read(value).ravel() for value in _constants(self.nodes) if "scale" in str(value.name)]
        scale = grid[0] if grid else float(np.median(np.abs(np.concatenate(scales)))) if scales else None
        if blocks := [edit.attributes(node) for node in self.nodes if node.op_type == "MatMulNBits"]:
            return "; ".join(
                dict.fromkeys("{bits} bits, blocks of {block_size}".format(**own) for own in blocks)
            ), scale
        spread = "per-channel" if any(len(set(own.tolist())) > 1 for own in scales) else "per-tensor"
        if kinds.keys() & {"MatMulInteger", "DynamicQuantizeMatMul"}:
            return f"dynamic int8, {spread}", scale
        if grid or any("DequantizeLinear" in _producer_types(node) for node in self.nodes):
            has_codes = any(
                edit.tensor_of(own).dtype in (ir.DataType.INT8, ir.DataType.UINT8) and edit.tensor_of(own).size > 1
                for own in _constants(self.nodes)
            )
            if has_codes or (grid and self.source.op_type in _ROUNDED):
                return f"int8, {spread}", scale
        return "float16" if self.twin.dtype == ir.DataType.FLOAT16 else "float", None


def _producer_types(node: ir.Node) -> set[str]:
    return {before.op_type for before in node.predecessors()}


def _constants(nodes: list[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.inputs if value is not None and edit.is_constant(value)]


def match_layers(source: ir.Graph, quantized: ir.Graph) -> list[Layer]:
    """Quantizers keep the names of values, except those between fused nodes."""
    named = {output.name: output for node in quantized for output in node.outputs}
    varying, varying_there, layers = edit.varying_values(source), edit.varying_values(quantized), []
    for node in source:
        inputs = [value for value in node.inputs if value is not None and value in varying]
        is_weighted = node.op_type in _WEIGHTED and node.inputs[1] not in varying
        if not inputs or not (is_weighted or node.op_type in _ROUNDED):
            continue
        for fused, output in _followers(node):
            twin = _rounded(named.get(output.name))
            if twin is not None and twin in varying_there and (found := _between(twin, inputs, varying_there)):
                layer = Layer(node, output, fused, twin, *found)
                layers += [layer] * bool(is_weighted or layer.grid())
                break
    return layers


def _followers(node: ir.Node) -> list[tuple[list[str], ir.Value]]:
    """Its output, and then that of each node which may have been fused into it."""
    found: list[tuple[list[str], Any]] = [(["BatchNorm"] * has_batch_norm(node), node.outputs[0])]
    while (after := edit.sole_consumer(found[-1][1])) is not None:
        if not (is_relu := clamp_bounds(after)) and not (after.op_type == "Add" and edit.is_constant(after.inputs[1])):
            break
        found.append(([*found[-1][0], "ReLU" if is_relu else "bias"], after.outputs[0]))
    return found


def _rounded(value: ir.Value | None) -> ir.Value | None:
    """Other tools leave the name on the value before its rounding."""
    rounding = None if value is None else edit.sole_consumer(value)
    is_ours = (
        value is not None and (producer := value.producer()) is not None and producer.op_type == "DequantizeLinear"
    )
    if (
        rounding is not None
        and rounding.op_type == "QuantizeLinear"
        and not is_ours
        and not str(rounding.name).endswith("/QuantizeLinear")
    ):
        return next(
            (node.outputs[0] for node in rounding.outputs[0].consumers() if node.op_type == "DequantizeLinear"), value
        )
    return value


def _between(
    twin: ir.Value, inputs: list[ir.Value], varying: set[ir.Value]
) -> tuple[list[ir.Node], dict[ir.Value, ir.Value]] | None:
    def made_by(value: ir.Value) -> tuple[str, int | None] | None:
        if (node := value.producer()) is None:
            return None
        # The node that picks the last token is named after what follows it, which quantizing renames.
        return node.op_type if node.op_type == "GatherND" else label(node), value.index()

    nodes, ends, frontier = dict[ir.Node, None](), dict[ir.Value, ir.Value](), [twin]
    while frontier:
        value = frontier.pop()
        same = [own for own in inputs if own.name == value.name or made_by(own) == (made_by(value) or False)]
        if same and value is not twin:
            ends[value] = same[0]
        elif (node := value.producer()) is not None and len(nodes) < _MOST_NODES and not edit.subgraphs_of(node):
            frontier += [] if node in nodes else filter(None, node.inputs)
            nodes[node] = None
        elif value in varying:
            return None
    return list(nodes), ends
