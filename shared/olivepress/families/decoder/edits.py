"""Edits that make a decoder faster: fused projections, and logits for the last token only."""

from functools import partial

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import Builder, operand

_PER_TOKEN = {
    *("Add", "Cast", "Div", "FastGelu", "Gelu", "Mul", "QuickGelu", "Relu", "Sigmoid", "Tanh", "MatMulNBits"),
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
}


def fuse_projections(graph: ir.Graph) -> None:
    """Products of equal size are joined: that saves quantizing the input again and one trip to the thread pool."""
    siblings: dict[tuple[ir.Value, tuple[int, ...]], list[ir.Node]] = {}
    for node in filter(edit.is_linear, graph):
        if edit.sole_consumer(operand(node, 1)) and not node.outputs[0].is_graph_output():
            siblings.setdefault((operand(node, 0), edit.shape_of(operand(node, 1))), []).append(node)
    for (source, (inputs, outputs)), nodes in siblings.items():
        if len(nodes) < 2:
            continue
        weights = [operand(node, 1) for node in nodes]
        tensors = [edit.tensor_of(weight) for weight in weights]
        joined = edit.deferred(partial(_side_by_side, tensors), (inputs, outputs * len(nodes)))
        build = Builder(nodes[0])
        product = build.op("MatMul", source, build.constant(joined, f"{weights[0].name}.fused"))
        split = build.node("Split", product, build.integers([outputs] * len(nodes)), outputs=len(nodes), axis=-1)
        for node, output in zip(nodes, split.outputs, strict=True):
            edit.replace(node, output)


def _side_by_side(weights: list[ir.TensorProtocol]) -> np.ndarray:
    return np.concatenate([edit.read_tensor(weight) for weight in weights], axis=1)


def keep_last_token(graph: ir.Graph) -> None:
    """Drop the other tokens right after the last attention, which also saves the last layer's MLP."""
    logits = graph.outputs[0]
    varying = edit.varying_values(graph)
    tail: dict[ir.Node, None] = {}
    for node in reversed(graph):
        private = all(
            (output is logits or not output.is_graph_output()) and all(user in tail for user in output.consumers())
            for output in node.outputs
        )
        if private and node.outputs[0] in varying and _is_per_token(node, varying):
            tail[node] = None
    tail_inputs = (value for node in tail for value in node.inputs)
    entering = dict.fromkeys(value for value in tail_inputs if value in varying and value.producer() not in tail)
    if not entering or logits.shape is None:
        raise ValueError(f"cannot tell how {logits.name} is computed")
    index = _last_token_index(graph)
    for value in entering:
        users = [use for use in value.uses() if use.node in tail]
        build = Builder(next(node for node in graph if node in tail and value in node.inputs))
        last = build.op("GatherND", value, index, batch_dims=1)
        for user, position in users:
            user.replace_input_with(position, last)
    for output in (output for node in tail for output in node.outputs if output is not logits):
        output.shape = None
    logits.shape = ir.Shape([logits.shape[0], 1, logits.shape[2]])


def _is_per_token(node: ir.Node, varying: set[ir.Value]) -> bool:
    if node.op_type in ("Concat", "Split"):
        return edit.attributes(node).get("axis") in (-1, 2)
    if node.op_type == "Reshape":
        return edit.is_constant(node.inputs[1]) and edit.read(edit.operand(node, 1))[:2].tolist() == [0, 0]
    if node.op_type == "MatMul":
        return node.inputs[1] not in varying
    return node.op_type in _PER_TOKEN


def _last_token_index(graph: ir.Graph) -> ir.Value:
    """[batch, 1, 1]. GenAI pads shorter prompts on the right, so the last token is not always at the end."""
    inputs = {value.name: value for value in graph.inputs}
    mask = inputs["attention_mask"]
    build = Builder(graph[0], "last_token")
    real = build.op("ReduceSum", mask, build.integers([1]), keepdims=1)
    cached = build.op("Sub", build.op("Shape", mask, start=1), build.op("Shape", inputs["input_ids"], start=1))
    fresh = build.op("Max", build.op("Sub", real, cached), build.integers([1]))
    return build.op("Unsqueeze", build.op("Sub", fresh, build.integers([1])), build.integers([2]))
