"""Cut the one graph in two. The encoder gives the keys and values that the decoder attends to, so it needs no If."""

from collections.abc import Iterator

import onnx_ir as ir

from olivepress.graph import edit, io
from olivepress.graph.seq2seq.assemble import CROSS_ATTENTIONS, DECODER_IDS
from olivepress.graph.whisper.assemble import PAST, PRESENT


def _crossing(graph: ir.Graph, pattern: str) -> Iterator[ir.Value]:
    """Names and types them."""
    attentions = [node for node in graph if node.op_type == "MultiHeadAttention"]
    cache = graph.outputs[-1].shape
    assert cache is not None
    for index, node in enumerate(
        node for node in attentions if str(node.name).split("/")[0].endswith(CROSS_ATTENTIONS)
    ):
        for at, kind in enumerate(("key", "value"), 1):
            value, name = edit.operand(node, at), pattern.format(kind, "cross", index)
            yield edit.declare(value, name, value.dtype or ir.DataType.FLOAT, "batch", cache[1], "source", cache[3])  # type: ignore[arg-type]


def keep_encoder(model: ir.Model) -> None:
    model.graph.outputs[:] = list(_crossing(model.graph, PRESENT))
    io.remove_unused(model, inputs_too=True)


def keep_decoder(model: ir.Model) -> None:
    graph = model.graph
    for value in list(_crossing(graph, PAST)):
        graph.inputs.append(ir.Value(name=value.name, type=value.type, shape=value.shape))
        value.replace_all_uses_with(graph.inputs[-1])
    io.remove_unused(model, inputs_too=True)
    for value in graph.inputs:
        value.name = {"attention_mask": "encoder_attention_mask", DECODER_IDS: "input_ids"}.get(
            str(value.name), value.name
        )
