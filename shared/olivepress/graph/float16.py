"""Convert a float32 graph to float16, except for the nodes whose values would overflow."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from olivepress.basics.errors import OlivepressError
from olivepress.graph import edit
from olivepress.graph.edit import Builder

HALF, FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT
# Other text can drive a value higher than the scan saw.
SAFE_MAGNITUDE = float(np.finfo(np.float16).max) / 4


def convert_to_float16(graph: ir.Graph, peaks: Mapping[str, float]) -> list[str]:
    """`peaks` has the largest magnitude of every float32 node output. Returns the nodes kept in float32."""
    varying = edit.varying_values(graph)
    types = {value: HALF for value in graph.inputs if value.dtype == FULL}
    for graph_input in types:
        graph_input.dtype = HALF
    types |= {value: FULL for value in graph.initializers.values() if edit.tensor_of(value).dtype == FULL}
    converted: dict[ir.Value, ir.Value] = {}
    kept = []
    for node in list(graph):
        outputs = [output for output in node.outputs if output.name in peaks]
        if not varying.intersection(node.inputs) or node.op_type == "If":
            # The runtime folds these while loading, and they may need the precision: RoPE's angles do.
            types |= dict.fromkeys(outputs, FULL)
            continue
        floats = [value for value in node.inputs if value in types]
        wanted = HALF if all(_peak(value, peaks) < SAFE_MAGNITUDE for value in floats + outputs) else FULL
        if wanted is FULL:
            if any(output.is_graph_output() and output is not graph.outputs[0] for output in outputs):
                raise OlivepressError(f"The attention at {node.name} overflows float16. Remove the Float16 pass.")
            kept.append(node.name or "")
        for index, value in enumerate(node.inputs):
            if value is not None and types.get(value, wanted) != wanted:
                if value not in converted:
                    converted[value] = _as_type(Builder(node), value, wanted)
                node.replace_input_with(index, converted[value])
        if node.op_type == "Cast" and outputs:
            node.attributes["to"] = ir.AttrInt64("to", wanted)
        for output in outputs:
            output.dtype = types[output] = wanted
    return kept


def _peak(value: ir.Value, peaks: Mapping[str, float]) -> float:
    if value.is_initializer():
        return float(np.abs(edit.read(value)).max(initial=0))
    return peaks.get(value.name or "", 0)


def _as_type(build: Builder, value: ir.Value, wanted: ir.DataType) -> ir.Value:
    if value.is_initializer():
        return build.constant(edit.read(value).astype(wanted.numpy()), f"{value.name}.half")
    widening = value.producer()
    if widening is not None and widening.op_type == "Cast":
        narrow = edit.operand(widening, 0)
        if narrow.is_initializer() and edit.tensor_of(narrow).dtype == wanted:
            return narrow
    return build.op("Cast", value, to=wanted)


def store_as_float16(graph: ir.Graph, weight: ir.Value) -> None:
    """Halve a weight on disk. The runtime widens it again while loading."""
    data = edit.read(weight)
    if np.abs(data).max() < SAFE_MAGNITUDE:
        build = Builder(graph[0], weight.name)
        half = build.constant(data.astype(np.float16), f"{weight.name}.half")
        weight.replace_all_uses_with(build.op("Cast", half, to=FULL))
