"""Find each layer of a float graph again in its quantized form."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import clamp_bounds, has_batch_norm, label, operand

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_ROUNDED = ("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool")
_CODES = (ir.DataType.INT8, ir.DataType.UINT8)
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
        step = float(edit.read(operand(node, 1)).max())
        zero = edit.read(operand(node, 2)) if len(node.inputs) > 2 else np.uint8(0)
        codes = np.iinfo(zero.dtype)
        return step, step * (codes.min - int(zero.max())), step * (codes.max - int(zero.max()))

    def scheme(self) -> tuple[str, float | None]:
        """In words, and the scale of its output or else the median of its weights'."""
        grid = self.grid()
        constants = [value for node in self.nodes for value in node.inputs if value and edit.is_constant(value)]
        scales = [edit.read(value).ravel() for value in constants if "scale" in str(value.name)]
        scale = grid[0] if grid else float(np.median(np.abs(np.concatenate(scales)))) if scales else None
        if blockwise := [edit.attributes(node) for node in self.nodes if node.op_type == "MatMulNBits"]:
            formats = (f"{attrs['bits']} bits, blocks of {attrs['block_size']}" for attrs in blockwise)
            return "; ".join(dict.fromkeys(formats)), scale
        spread = "per-channel" if any(len(set(array.tolist())) > 1 for array in scales) else "per-tensor"
        if any(node.op_type in ("MatMulInteger", "DynamicQuantizeMatMul") for node in self.nodes):
            return f"dynamic int8, {spread}", scale
        if grid or any(before.op_type == "DequantizeLinear" for node in self.nodes for before in node.predecessors()):
            has_codes = any(tensor.dtype in _CODES and tensor.size > 1 for tensor in map(edit.tensor_of, constants))
            if has_codes or (grid and self.source.op_type in _ROUNDED):
                return f"int8, {spread}", scale
        return "float16" if self.twin.dtype == ir.DataType.FLOAT16 else "float", None


def match_layers(source: ir.Graph, quantized: ir.Graph) -> list[Layer]:
    """Quantizers keep the names of values, except those between fused nodes."""
    named = {output.name: output for node in quantized for output in node.outputs}
    varying, varying_there = edit.varying_values(source), edit.varying_values(quantized)
    layers = []
    for node in source:
        inputs = [value for value in node.inputs if value is not None and value in varying]
        is_weighted = node.op_type in _WEIGHTED and node.inputs[1] not in varying
        if not inputs or not (is_weighted or node.op_type in _ROUNDED):
            continue
        for fused, output in _followers(node):
            twin = _rounded(named.get(output.name))
            if twin is not None and twin in varying_there and (subgraph := _between(twin, inputs, varying_there)):
                layer = Layer(node, output, fused, twin, *subgraph)
                if is_weighted or layer.grid():
                    layers.append(layer)
                break
    return layers


def _followers(node: ir.Node) -> Iterator[tuple[list[str], ir.Value]]:
    """Its output, and then that of each node which may have been fused into it."""
    fused = ["BatchNorm"] if has_batch_norm(node) else []
    yield fused, node.outputs[0]
    while (after := edit.sole_consumer(node.outputs[0])) is not None:
        is_relu = clamp_bounds(after)
        if not is_relu and not (after.op_type == "Add" and edit.is_constant(after.inputs[1])):
            break
        fused = [*fused, "ReLU" if is_relu else "bias"]
        node = after
        yield fused, node.outputs[0]


def _rounded(value: ir.Value | None) -> ir.Value | None:
    """Other tools leave the name on the value before its rounding."""
    if value is None or (rounding := edit.sole_consumer(value)) is None or rounding.op_type != "QuantizeLinear":
        return value
    producer = value.producer()
    if (producer and producer.op_type == "DequantizeLinear") or str(rounding.name).endswith("/QuantizeLinear"):
        return value
    readers = rounding.outputs[0].consumers()
    return next((node.outputs[0] for node in readers if node.op_type == "DequantizeLinear"), value)


def _between(
    twin: ir.Value, inputs: list[ir.Value], varying: set[ir.Value]
) -> tuple[list[ir.Node], dict[ir.Value, ir.Value]] | None:
    def made_by(value: ir.Value) -> tuple[str, int | None] | None:
        if (node := value.producer()) is None:
            return None
        # The node that picks the last token is named after what follows it, which quantizing renames.
        return node.op_type if node.op_type == "GatherND" else label(node), value.index()

    nodes: dict[ir.Node, None] = {}
    ends = {}
    frontier = [twin]
    while frontier:
        value = frontier.pop()
        maker = made_by(value)
        same = [source for source in inputs if source.name == value.name or (maker and made_by(source) == maker)]
        if same and value is not twin:
            ends[value] = same[0]
        elif (node := value.producer()) is not None and len(nodes) < _MOST_NODES and not edit.subgraphs_of(node):
            if node not in nodes:
                frontier += filter(None, node.inputs)
            nodes[node] = None
        elif value in varying:
            return None
    return list(nodes), ends
