"""Compute projections of one input, such as an MLP's gate and up, in a single product."""

from functools import partial

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import Builder, operand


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
        joined = edit.deferred(
            partial(_side_by_side, list(map(edit.tensor_of, weights))), (inputs, outputs * len(nodes))
        )
        build = Builder(nodes[0])
        product = build.op("MatMul", source, build.constant(joined, f"{weights[0].name}.fused"))
        split = build.node("Split", product, build.integers([outputs] * len(nodes)), outputs=len(nodes), axis=-1)
        for node, output in zip(nodes, split.outputs, strict=True):
            edit.replace(node, output)


def _side_by_side(weights: list[ir.TensorProtocol]) -> np.ndarray:
    return np.concatenate([edit.read_tensor(weight) for weight in weights], axis=1)
