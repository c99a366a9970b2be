"""Join an encoder and a decoder into one graph, and cut one graph into stages that run one after another."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from olivepress.graph import edit, io
from olivepress.graph.edit import label


def take_branch(graph: ir.Graph, condition: str, taken: bool) -> None:
    """Put one branch in the place of each If that turns on this input."""
    for node in [node for node in graph if node.op_type == "If" and edit.operand(node, 0).name == condition]:
        branch = node.attributes["then_branch" if taken else "else_branch"].as_graph()
        nodes = list(branch)
        results = list(branch.outputs)
        branch.outputs.clear()
        branch.remove(nodes)
        for name in list(branch.initializers):
            graph.register_initializer(branch.initializers.pop(name))
        graph.insert_before(node, nodes)
        for result in results:
            if result.producer() in nodes:
                # They may have the names of the If's own outputs.
                result.name = edit.fresh_name()
        copies = [edit.Builder(node).op("Identity", result) for result in results]
        ir.convenience.replace_nodes_and_values(graph, node, [node], [], node.outputs, copies)


def join(parts: Mapping[str, ir.Model], links: Mapping[str, str]) -> ir.Model:
    """Uses the parts up. Names become `part:name`, and `links` gives the output that feeds an input."""
    nodes: list[ir.Node] = []
    inputs: list[ir.Value] = []
    weights: list[ir.Value] = []
    output_named: dict[str, ir.Value] = {}
    for part, model in parts.items():
        graph = model.graph
        part_inputs = list(graph.inputs)
        outputs = list(graph.outputs)
        weights += graph.initializers.values()
        values = {*graph.inputs, *graph.initializers.values()}
        graph.inputs.clear()
        graph.outputs.clear()
        graph.initializers.clear()
        for node in graph.all_nodes():
            node.name = f"{part}:{label(node)}"
            values.update(output for output in node.outputs if output.name)
        for value in values:
            value.name = f"{part}:{value.name}"
        for value in part_inputs:
            if value.name in links:
                value.replace_all_uses_with(output_named[links[str(value.name)]])
            elif value.const_value is None:
                inputs.append(value)
        output_named |= {str(value.name): value for value in outputs}
        nodes += graph
        graph.remove(list(graph))
    opsets = {domain: version for model in parts.values() for domain, version in model.opset_imports.items()}
    joined = ir.Graph(inputs, outputs, nodes=nodes, initializers=weights, opset_imports=opsets, name="main")
    functions = {key: function for model in parts.values() for key, function in model.functions.items()}
    ir_version = max(model.ir_version for model in parts.values())
    return ir.Model(joined, ir_version=ir_version, functions=list(functions.values()))


def cut(model: ir.Model, starts: Sequence[int], types: Mapping[str, ir.DataType]) -> Iterator[ir.Model]:
    """Each stage begins at a node's index. It takes what earlier ones computed, and repeats what is constant."""
    for start, end in itertools.pairwise([*starts, len(model.graph)]):
        stage = model.clone()
        graph = stage.graph
        nodes = list(graph)
        varying = edit.varying_values(graph)
        later = {value for node in nodes[end:] for value in edit.reads(node)} | set(graph.outputs)
        computed = [output for node in nodes[start:end] for output in node.outputs if output in varying]
        graph.outputs[:] = [value for value in computed if value in later]
        earlier = [output for node in nodes[:start] for output in node.outputs if output in varying and output.uses()]
        for value in earlier:
            graph.inputs.append(ir.val(value.name, types[str(value.name)]))
            value.replace_all_uses_with(graph.inputs[-1])
        io.remove_unused(stage, inputs_too=True)
        yield stage
