"""Loading and saving graphs of any size, with the weights in one file beside them."""

import itertools
from collections import Counter
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from olivepress.graph.edit import UNNAMED

GRAPH_FILE = "model.onnx"


def load(path: Path) -> ir.Model:
    """Weights stay on disk until they are read."""
    return ir.load(path)


def remove_unused(model: ir.Model) -> None:
    """Drop the nodes, functions and initializers that no output depends on, in subgraphs too."""
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedFunctionsPass()(model)
    for node in model.graph.all_nodes():
        for statistic in node.outputs[1:3] if node.op_type.startswith("Skip") else ():
            if not (statistic.uses() or statistic.is_graph_output()):
                statistic.name = ""
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


def name_what_is_new(nodes: list[ir.Node]) -> None:
    """Outputs with an empty name keep it: that tells the runtime not to compute them."""
    taken = {output.name for node in nodes for output in node.outputs}
    free = (name for number in itertools.count() if (name := f"v{number}") not in taken)
    seen: Counter[str | None] = Counter()
    for node in nodes:
        while node.name and seen[node.name]:
            seen[node.name] += 1
            node.name = f"{node.name}_{seen[node.name]}"
        seen[node.name] += 1
        for output in node.outputs:
            if (output.name or "").startswith(UNNAMED):
                output.name = next(free)


def tidy(model: ir.Model) -> None:
    remove_unused(model)
    name_what_is_new(list(model.graph.all_nodes()))
    # Exporters record stack traces and checkpoint folders here, which must not travel with a bundle.
    common.ClearMetadataAndDocStringPass()(model)
    model.graph.name = "main"


def save_in_place(model: ir.Model, path: Path) -> None:
    """Beside the graph that it was cut from, whose weight file it goes on reading."""
    tidy(model)
    ir.save(model, path)


def save(model: ir.Model, path: Path) -> None:
    tidy(model)
    ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=256)
