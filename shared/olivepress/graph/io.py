"""Loading and saving graphs of any size, with the weights in one file beside them."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from olivepress.graph import halved
from olivepress.graph.edit import UNNAMED, Builder, is_constant, replace, tensor_of

GRAPH_FILE = "model.onnx"
_LARGEST_PROTOBUF = 2e9


def load(path: Path) -> ir.Model:
    """Weights stay on disk until they are read."""
    model = ir.load(path, format="protobuf")
    _lift_external_constants(model, path.parent)
    halved.widen(model.graph)
    return model


def _lift_external_constants(model: ir.Model, folder: Path) -> None:
    """Only initializers are saved to a weight file. A Constant would go into the graph's, which holds 2 GB."""

    def external_constants(nodes: Iterable[ir.Node]) -> list[ir.Node]:
        constants = (node for node in nodes if node.op_type == "Constant" and "value" in node.attributes)
        return [node for node in constants if isinstance(node.attributes["value"].value, ir.ExternalTensor)]

    if any(external_constants(function.all_nodes()) for function in model.functions.values()):
        common.InlinePass()(model)
        ir.external_data.set_base_dir(model.graph, folder)
    for node in external_constants(model.graph.all_nodes()):
        build = Builder(node)
        weight = build.constant(node.attributes["value"].as_tensor(), f"{node.outputs[0].name}.value")
        if node.outputs[0].is_graph_output():
            replace(node, build.op("Identity", weight))
        else:
            weight.name = node.outputs[0].name
            node.outputs[0].replace_all_uses_with(weight)
            build.graph.remove(node, safe=True)
        # Before this version, every initializer had to be an input too.
        model.ir_version = max(model.ir_version, 4)


def remove_unused(model: ir.Model, inputs_too: bool = False) -> None:
    """Drop the nodes, functions and initializers that no output depends on, in subgraphs too."""
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedFunctionsPass()(model)
    for node in model.graph.all_nodes():
        if node.op_type.startswith("Skip"):
            for statistic in node.outputs[1:3]:
                if not _is_used(statistic):
                    statistic.name = ""
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (_is_used(value) or value.is_graph_input()):
                del graph.initializers[name]
    if inputs_too:
        model.graph.inputs[:] = [value for value in model.graph.inputs if _is_used(value) or value.is_initializer()]


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def name_new_values(nodes: list[ir.Node]) -> None:
    """Outputs with an empty name keep it: that tells the runtime not to compute them."""
    taken = {value.name for node in nodes for value in (*node.inputs, *node.outputs) if value is not None}
    # A name that an edit freed is not used again: a trace finds values by their names.
    last = max((int(name[1:]) for name in taken if name and re.fullmatch(r"v\d+", name)), default=-1)
    free = (f"v{number}" for number in itertools.count(last + 1))
    for output in (output for node in nodes for output in node.outputs if (output.name or "").startswith(UNNAMED)):
        output.name = next(free)


def name_nodes_apart(nodes: Iterable[ir.Node]) -> None:
    seen: Counter[str | None] = Counter()
    for node in nodes:
        while node.name and seen[node.name]:
            seen[node.name] += 1
            node.name = f"{node.name}_{seen[node.name]}"
        seen[node.name] += 1


def name_what_is_new(nodes: list[ir.Node]) -> None:
    name_nodes_apart(nodes)
    name_new_values(nodes)


def tidy(model: ir.Model) -> None:
    remove_unused(model)
    name_what_is_new(list(model.graph.all_nodes()))
    # Exporters record stack traces and checkpoint folders here, which must not travel with a bundle.
    common.ClearMetadataAndDocStringPass()(model)
    model.graph.name = "main"
    # GenAI's builder appends the commit of whichever repository it is installed in.
    model.producer_version = model.producer_version and model.producer_version.partition("+")[0]


def save_in_place(model: ir.Model, path: Path) -> None:
    """Beside the graph that it was cut from, whose weight file it goes on reading."""
    tidy(model)
    ir.save(model, path)


def save(model: ir.Model, path: Path, halve: bool = False) -> None:
    """`halve` is for a graph that only our passes will read, up to one that rounds its weights."""
    tidy(model)
    if halve:
        halved.halve(model.graph)
    save_as_it_is(model, path)


def save_as_it_is(model: ir.Model, path: Path, in_one_file: bool = False) -> None:
    """A model that is too large for one file gets a weight file in any case."""
    if in_one_file and constant_bytes(model.graph) < _LARGEST_PROTOBUF:
        ir.save(ir.external_data.load_to_model(model), path, format="protobuf")
    else:
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data", size_threshold_bytes=256)


def constant_bytes(graph: ir.Graph) -> int:
    stored = [value for scope in (graph, *graph.subgraphs()) for value in scope.initializers.values()]
    inline = [node.outputs[0] for node in graph.all_nodes() if node.op_type == "Constant"]
    return sum(tensor_of(value).nbytes for value in stored + inline if is_constant(value))
