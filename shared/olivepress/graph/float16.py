"""Convert a float32 graph to float16, except for chosen nodes."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import Builder, label

HALF = ir.DataType.FLOAT16
FULL = ir.DataType.FLOAT
LARGEST = float(np.finfo(np.float16).max)
# Other inputs can drive a value higher than the scan saw.
SAFE_MAGNITUDE = LARGEST / 4
# Below this, float16 loses digits, and a GPU may round to zero.
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_GUARDS = ("Add", "Clip", "Max")
_STILL_TINY = ("Cast", "Expand", "Pow", "Reciprocal", "Reshape", "Sqrt", "Unsqueeze")
# An attribute sets the type of their output.
_SELF_TYPED = ("ConstantOfShape", "EyeLike", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
# Inputs of ONNX Runtime's own operators, which have no schema in ONNX.
_ALWAYS_FULL = {"LinearAttentionGate": (1, 2)}


def takes_half(node: ir.Node, index: int) -> bool:
    """By ONNX's schema. Resize, for one, wants its scales in float32."""
    if node.domain or not onnx.defs.has(node.op_type):
        return index not in _ALWAYS_FULL.get(node.op_type, ())
    formal = onnx.defs.get_schema(node.op_type).inputs
    return "tensor(float16)" in formal[min(index, len(formal) - 1)].types


def convertible(graph: ir.Graph, floats: Container[str]) -> list[ir.Node]:
    """`floats` names the float32 values. What depends on no input is left alone: the runtime folds it while
    loading, and it may need the precision, as RoPE's angles do.
    """
    varying = edit.varying_values(graph)

    def can_convert(node: ir.Node) -> bool:
        if node.op_type in (*_SELF_TYPED, "Range") or edit.subgraphs_of(node):
            return False
        float_inputs = [index for index, value in enumerate(node.inputs) if value is not None and value.name in floats]
        if float_inputs and not takes_half(node, float_inputs[0]):
            return False
        is_weight = node.op_type == "Transpose" and edit.is_constant(node.inputs[0])
        has_floats = bool(float_inputs) or (node.op_type == "Cast" and node.outputs[0].name in floats)
        return has_floats and (is_weight or bool(varying.intersection(node.inputs)))

    return list(filter(can_convert, graph))


def near_overflow(graph: ir.Graph, peaks: Mapping[str, float]) -> list[str]:
    """The nodes that read or write a value too large for comfort. `peaks` has every float32 value."""
    return [
        label(node)
        for node in convertible(graph, peaks)
        if not all(peaks.get(str(value.name), 0) < SAFE_MAGNITUDE for value in (*node.inputs, *node.outputs) if value)
    ]


def near_underflow(graph: ir.Graph, floats: Container[str]) -> list[str]:
    """The nodes that guard a division with a tiny epsilon, up to that division. In float16 it would be zero."""
    candidates = convertible(graph, floats)
    guards = [node for node in candidates if node.op_type in _GUARDS and any(map(_is_tiny, node.inputs))]
    kept = set(guards)
    for node in candidates:
        makers = (value.producer() for value in node.inputs if value is not None)
        if any(maker in kept and (maker in guards or maker.op_type in _STILL_TINY) for maker in makers if maker):
            kept.add(node)
    return [label(node) for node in candidates if node in kept]


def _is_tiny(value: ir.Value | None) -> bool:
    if value is None or not edit.is_constant(value) or edit.tensor_of(value).size != 1:
        return False
    return edit.tensor_of(value).dtype == FULL and 0 < abs(edit.read(value).item()) < _SMALLEST


def convert_to_float16(
    graph: ir.Graph, floats: Container[str], kept: Container[str], full_ends: Container[str] = ()
) -> None:
    """Inputs become float16, and outputs take their node's type. Those named in `full_ends` stay float32."""
    halved = {node for node in convertible(graph, floats) if label(node) not in kept}
    types: dict[ir.Value, ir.DataType] = {}
    for graph_input in graph.inputs:
        if graph_input.dtype == FULL and graph_input.name not in full_ends and not graph_input.is_initializer():
            graph_input.dtype = types[graph_input] = HALF
    converted: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        for user in edit.with_inner_nodes(node):
            for index, value in enumerate(user.inputs):
                wanted = HALF if node in halved and takes_half(node, index) else FULL
                if value is not None and value.name in floats and types.get(value, FULL) != wanted:
                    if value not in converted:
                        converted[value] = as_type(Builder(node), value, wanted)
                    user.replace_input_with(index, converted[value])
        for output in (output for output in node.outputs if output.name in floats):
            output.dtype = types[output] = HALF if node in halved else FULL
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", types[output])
    for output in [output for output in graph.outputs if output.name in full_ends and types.get(output) == HALF]:
        cast_output(graph, output, FULL)


def cast_output(graph: ir.Graph, output: ir.Value, dtype: ir.DataType) -> None:
    cast = ir.node("Cast", [output], {"to": dtype})
    graph.append(cast)
    graph.outputs[graph.outputs.index(output)] = new = cast.outputs[0]
    new.name, new.dtype, new.shape = output.name, dtype, output.shape
    output.name = edit.fresh_name()


def as_type(build: Builder, value: ir.Value, wanted: ir.DataType) -> ir.Value:
    if edit.is_constant(value):
        return build.constant(retyped(edit.tensor_of(value), wanted), f"{value.name}.half")
    widening = value.producer()
    if widening is not None and widening.op_type == "Cast":
        narrow = edit.operand(widening, 0)
        if narrow.is_initializer() and edit.tensor_of(narrow).dtype == wanted:
            return narrow
    return build.op("Cast", value, to=wanted)


def retyped(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """Computed when the model is saved."""

    def compute() -> ir.TensorProtocol:
        with np.errstate(over="ignore"):
            return ir.Tensor(edit.read_tensor(tensor).astype(dtype.numpy()))

    return ir.LazyTensor(compute, dtype, ir.Shape(tensor.shape.numpy()))


def store_as_float16(graph: ir.Graph, weight: ir.Value) -> None:
    """Halve a weight on disk. The runtime widens it again while loading."""
    if np.abs(edit.read(weight)).max() < SAFE_MAGNITUDE:
        build = Builder(graph[0], weight.name)
        weight.replace_all_uses_with(build.op("Cast", as_type(build, weight, HALF), to=FULL))


def rounded(build: Builder, value: ir.Value) -> ir.Value:
    return build.op("Cast", build.op("Cast", value, to=HALF), to=FULL)


def emulate(graph: ir.Graph, types: Mapping[str, ir.DataType]) -> None:
    """Make a float16 graph compute in float32, and round. Its inputs and outputs keep their types."""
    halves = {name for name, dtype in types.items() if dtype == HALF}
    widened: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        # Control flow keeps its types, and so do the nodes that an attribute gives a type.
        if edit.subgraphs_of(node) or node.op_type in ("Constant", "ConstantOfShape"):
            continue
        build = Builder(node)
        for index, value in enumerate(node.inputs):
            if value is not None and value.name in halves:
                if value not in widened:
                    constant = edit.is_constant(value) and build.constant(retyped(edit.tensor_of(value), FULL))
                    widened[value] = constant or build.op("Cast", value, to=FULL)
                node.replace_input_with(index, widened[value])
        for output in (output for output in node.outputs if output.name in halves):
            uses = list(output.uses())
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", FULL)
            if output.is_graph_output():
                cast_output(graph, output, HALF)
            cast = ir.node("Cast", [output], {"to": HALF})
            graph.insert_after(node, cast)
            output.dtype = FULL
            cast.outputs[0].name = edit.fresh_name()
            halves.add(cast.outputs[0].name)
            for user, index in uses:
                user.replace_input_with(index, cast.outputs[0])


@dataclass
class EmulatedFloat16:
    """For the search, on a float32 graph."""

    nodes: Container[str]
    floats: Container[str]
    _constants: dict[ir.Value, ir.Value] = field(default_factory=dict)

    def applies_to(self, node: ir.Node) -> bool:
        return label(node) in self.nodes

    def weight(self, node: ir.Node) -> ir.Value | None:
        floats = [value for value in node.inputs if value is not None and value.name in self.floats]
        return next((value for value in floats if edit.is_constant(value) and len(edit.shape_of(value)) > 1), None)

    def saved_bytes(self, weight: ir.Value) -> int:
        return 2 * edit.tensor_of(weight).size

    def lowered(self, build: Builder, node: ir.Node) -> list[ir.Value]:
        copy = build.copy(node)
        for index, value in enumerate(node.inputs):
            if value is not None and value.name in self.floats and takes_half(node, index):
                if edit.is_constant(value) and value not in self._constants:
                    self._constants[value] = build.constant(retyped(retyped(edit.tensor_of(value), HALF), FULL))
                before = Builder(copy, build.prefix, build.home)
                copy.replace_input_with(index, self._constants.get(value) or rounded(before, value))
        pairs = zip(node.outputs, copy.outputs, strict=True)
        return [rounded(build, new) if old.name in self.floats else new for old, new in pairs]
