"""Find the parts of a graph that `assemble` wrote."""

import onnx_ir as ir

from olivepress.families.whisper.assemble import FEATURES, STREAM_ENTRY
from olivepress.graph import edit


def features(graph: ir.Graph) -> ir.Value:
    return next(value for value in graph.inputs if value.name == FEATURES)


def stream_entry(graph: ir.Graph) -> ir.Value:
    """The encoder's stream before positions are added."""
    return graph.initializers[STREAM_ENTRY].consumers()[0].outputs[0]


def encoder_nodes(graph: ir.Graph) -> list[ir.Node]:
    heard = edit.downstream(graph, [features(graph)]) - edit.downstream(graph, set(graph.inputs) - {features(graph)})
    return [node for node in graph if node.outputs[0] in heard]


def attentions(graph: ir.Graph) -> tuple[list[ir.Node], list[ir.Node]]:
    """Those that look at the audio: the encoder's own, and the decoder's."""
    encoder = set(encoder_nodes(graph))
    found = [n for n in graph if n.op_type == "MultiHeadAttention" and edit.operand(n, 1).producer() in encoder]
    return [node for node in found if node in encoder], [node for node in found if node not in encoder]
