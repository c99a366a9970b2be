"""Convert a float32 graph to float16, except for chosen nodes."""

from collections.abc import Container, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import Builder, label

HALF, FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT
LARGEST = float(np.finfo(np.float16).max)
# Other inputs can drive a value higher than the scan saw.
SAFE_MAGNITUDE = LARGEST / 4
# An attribute sets the type of their output.
_SELF_TYPED = ("ConstantOfShape", "EyeLike", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def takes_half(node: ir.Node, index: int) -> bool:
    """By ONNX's schema. Resize, for one, wants its scales in float32."""
    if node.domain or not onnx.defs.has(node.op_type):
        return True
    formal = onnx.defs.get_schema(node.op_type).inputs
    return "tensor(float16)" in formal[min(index, len(formal) - 1)].types


def convertible(graph: ir.Graph, floats: Container[str]) -> list[ir.Node]:
    """`floats` names the float32 values. What depends on no input is left alone: the runtime folds it while
    loading, and it may need the precision, as RoPE's angles do.
    """
    varying = edit.varying_values(graph)

    def can_convert(node: ir.Node) -> bool:
        given = [at for at, value in enumerate(node.inputs) if value is not None and value.name in floats]
        if (
            node.op_type in (*_SELF_TYPED, "Range")
            or edit.subgraphs_of(node)
            or (given and not takes_half(node, given[0]))
        ):
            return False
        is_weight = node.op_type == "Transpose" and edit.is_constant(node.inputs[0])
        has_floats = bool(given) or (node.op_type == "Cast" and node.outputs[0].name in floats)
        return has_floats and (is_weight or bool(varying.intersection(node.inputs)))

    return list(filter(can_convert, graph))


def near_overflow(graph: ir.Graph, peaks: Mapping[str, float]) -> list[str]:
    """The nodes that read or write a value too large for comfort. `peaks` has every float32 value."""
    return [
        label(node)
        for node in convertible(graph, peaks)
        if not all(peaks.get(str(value.name), 0) < SAFE_MAGNITUDE for value in (*node.inputs, *node.outputs) if value)
    ]


def convert_to_float16(
    graph: ir.Graph, floats: Container[str], kept: Container[str], full_ends: Container[str] = ()
) -> None:
    """Inputs become float16, and outputs take their node's type. Those named in `full_ends` stay float32."""
    halved = {node for node in convertible(graph, floats) if label(node) not in kept}
    types: dict[ir.Value, ir.DataType] = {}
    for given in graph.inputs:
        if given.dtype == FULL and given.name not in full_ends and not given.is_initializer():
            given.dtype = types[given] = HALF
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
    graph.append(cast := ir.node("Cast", [output], {"to": dtype}))
    graph.outputs[graph.outputs.index(output)] = new = cast.outputs[0]
    new.name, new.dtype, new.shape, output.name = output.name, dtype, output.shape, edit.fresh_name()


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
