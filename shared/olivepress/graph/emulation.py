"""float16's rounding and overflow on the CPU, whose provider otherwise computes in float32 and hides both.

Each value is rounded as it passes from one node to the next. What a kernel does inside is not emulated.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import Builder, label
from olivepress.graph.float16 import FULL, HALF, cast_output, retyped, takes_half


def rounded(build: Builder, value: ir.Value) -> ir.Value:
    return build.op("Cast", build.op("Cast", value, to=HALF), to=FULL)


def emulate(graph: ir.Graph, types: Mapping[str, ir.DataType]) -> None:
    """Make a float16 graph compute in float32, and round. Its inputs and outputs keep their types."""
    halves = {name for name, dtype in types.items() if dtype == HALF}
    # Control flow keeps its types, and so do the nodes that an attribute gives a type.
    retypable = [n for n in graph if not edit.subgraphs_of(n) and n.op_type not in ("Constant", "ConstantOfShape")]
    widened: dict[ir.Value, ir.Value] = {}
    for node in retypable:
        build = Builder(node)
        for index, value in enumerate(node.inputs):
            if value is not None and value.name in halves:
                if value not in widened:
                    constant = edit.is_constant(value) and build.constant(retyped(edit.tensor_of(value), FULL))
                    widened[value] = constant or build.op("Cast", value, to=FULL)
                node.replace_input_with(index, widened[value])
        for output in (output for output in node.outputs if output.name in halves):
            users, is_output = list(output.uses()), output.is_graph_output()
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", FULL)
            if is_output:
                cast_output(graph, output, HALF)
            graph.insert_after(node, cast := ir.node("Cast", [output], {"to": HALF}))
            output.dtype, cast.outputs[0].name = FULL, edit.fresh_name()
            halves.add(cast.outputs[0].name)
            for user, index in users:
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
        weights = [v for v in node.inputs if v is not None and v.name in self.floats and edit.is_constant(v)]
        return next((value for value in weights if len(edit.shape_of(value)) > 1), None)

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
