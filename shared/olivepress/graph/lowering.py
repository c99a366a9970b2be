"""Lower the precision of chosen nodes: for good, or behind switches that are set for each run."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import onnx_ir as ir

from olivepress.graph import io
from olivepress.graph.edit import Builder, label

SWITCHES = "switches"


class Scheme(Protocol):
    def applies_to(self, node: ir.Node) -> bool: ...

    def weight(self, node: ir.Node) -> ir.Value | None: ...

    def saved_bytes(self, weight: ir.Value) -> int: ...

    def lowered(self, build: Builder, node: ir.Node) -> list[ir.Value]:
        """What stands in for the node's outputs."""


@dataclass
class Unit:
    """Nodes that share a weight or a name, and so are lowered or spared together."""

    names: list[str]
    op_types: list[str]
    cost: int
    """The bytes that sparing them adds."""


def find_units(graph: ir.Graph, scheme: Scheme, subgraphs: bool = True) -> list[Unit]:
    """In the order of the graph."""
    group_of: dict[str | ir.Value, dict[ir.Node, None]] = {}
    nodes = [node for node in (graph.all_nodes() if subgraphs else graph) if scheme.applies_to(node)]

    def keys(node: ir.Node) -> list[str | ir.Value]:
        return [label(node), *filter(None, [scheme.weight(node)])]

    for node in nodes:
        group = {member: None for key in keys(node) for member in group_of.get(key, ())} | {node: None}
        group_of |= {key: group for member in group for key in keys(member)}
    units = []
    for group in {id(group_of[label(node)]): group_of[label(node)] for node in nodes}.values():
        names = list(dict.fromkeys(map(label, group)))
        weights = set(filter(None, map(scheme.weight, group)))
        units.append(Unit(names, sorted({node.op_type for node in group}), sum(map(scheme.saved_bytes, weights))))
    return units


def lower(model: ir.Model, scheme: Scheme, names: Container[str]) -> None:
    for node in _chosen(model, scheme, names):
        _stand_in(node, scheme.lowered(Builder(node, label(node), model.graph), node))
    _tidy(model)


def add_switches(model: ir.Model, scheme: Scheme, switch_of: Mapping[str, int]) -> None:
    """A new input of booleans says which units are lowered, so one session serves every trial."""
    if not model.graph.inputs or model.graph.inputs[-1].name != SWITCHES:
        model.graph.inputs.append(ir.val(SWITCHES, ir.DataType.BOOL, ir.Shape(["units"])))
    switches = model.graph.inputs[-1]
    for node in _chosen(model, scheme, switch_of):
        used = [index for index, output in enumerate(node.outputs) if output.name]
        branches: dict[str, Any] = {}
        for key in ("then_branch", "else_branch"):
            anchor = ir.node("Identity", [None])
            branch = branches[key] = ir.Graph([], [], nodes=[anchor], name=key)
            build = Builder(anchor, label(node), model.graph)
            if key == "then_branch":
                results = scheme.lowered(build, node)
            else:
                results = list(build.copy(node).outputs)
                # Under its own name, so that a second scheme can be switched in behind the first.
                branch[0].name = label(node)
            branch.outputs.extend(results[index] for index in used)
            branch.remove(anchor)
        build = Builder(node, label(node), model.graph)
        switch = build.op("Gather", switches, build.integers(switch_of[label(node)]))
        chosen = iter(build.node("If", switch, outputs=len(used), **branches).outputs)
        _stand_in(node, [next(chosen) if output.name else output for output in node.outputs])
    _tidy(model)


def _chosen(model: ir.Model, scheme: Scheme, names: Container[str]) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if label(node) in names and scheme.applies_to(node)]


def _stand_in(node: ir.Node, values: list[ir.Value]) -> None:
    assert node.graph is not None
    old, new = zip(*(pair for pair in zip(node.outputs, values, strict=True) if pair[0].name), strict=True)
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [], old, new)


def _tidy(model: ir.Model) -> None:
    """Nodes that were there keep their names, even where two branches of an If share one."""
    io.remove_unused(model)
    io.name_new_values(list(model.graph.all_nodes()))
    for graph in model.graphs():
        io.name_nodes_apart(graph)
