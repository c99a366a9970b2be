"""Bring a network into the form that integer kernels take. The model is unchanged."""

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import FOLDED, Builder, has_batch_norm, has_weight, operand

Spreads = dict[ir.Value, tuple[np.ndarray, np.ndarray]]
"""The mean and deviation of each channel of a value, as BatchNorm saw them in training."""


def set_weights(node: ir.Node, weight: np.ndarray, bias: np.ndarray | None, is_folded: bool = False) -> None:
    """As new constants, since the old ones may be shared."""
    build, is_folded = Builder(node), is_folded or has_batch_norm(node)
    node.resize_inputs(2 if bias is None else 3)
    for at, (kind, data) in enumerate((("weight", weight), ("bias", bias)), 1):
        if data is not None:
            node.replace_input_with(
                at, build.constant(data.astype(np.float32), f"{edit.label(node)}.{FOLDED * is_folded}{kind}")
            )


def weights_of(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """Outputs come first, and a missing bias is zeros."""
    weight, bias = edit.read(operand(node, 1)), edit.optional_operand(node, 2)
    return weight, np.zeros(len(weight), np.float32) if bias is None else edit.read(bias)


def standardize(graph: ir.Graph) -> None:
    """Linear layers become Gemm with [outputs, inputs] weights, and a mean over the image becomes pooling."""
    for node in list(graph):
        attrs, build = edit.attributes(node), Builder(node, edit.label(node))
        rank = (
            len(node.inputs[0].shape) if node.inputs and node.inputs[0] and node.inputs[0].shape is not None else None
        )
        if node.op_type == "MatMul" and rank == 2 and edit.is_linear(node):
            node.op_type = "Gemm"
        if node.op_type == "Gemm" and has_weight(node):
            weight, bias = edit.read(operand(node, 1)), edit.optional_operand(node, 2)
            weight = attrs.get("alpha", 1) * (weight if attrs.get("transB") else weight.T)
            shift = np.zeros(1) if bias is None else attrs.get("beta", 1) * np.squeeze(edit.read(bias))
            if shift.ndim < 2:
                set_weights(node, weight, np.broadcast_to(shift, len(weight)))
                node.attributes.update(
                    {
                        "alpha": ir.AttrFloat32("alpha", 1),
                        "beta": ir.AttrFloat32("beta", 1),
                        "transB": ir.AttrInt64("transB", 1),
                    }
                )
        elif node.op_type == "ReduceMean" and rank == 4:
            given = edit.optional_operand(node, 1)
            axes = edit.read(given).ravel() if given is not None and edit.is_constant(given) else attrs.get("axes", ())
            if sorted(axis % 4 for axis in axes) == [2, 3]:
                pooled = build.op("GlobalAveragePool", operand(node, 0))
                edit.replace(node, pooled if attrs.get("keepdims", 1) else build.op("Flatten", pooled))


def is_standard(node: ir.Node) -> bool:
    attrs, bias = edit.attributes(node), edit.optional_operand(node, 2)
    is_plain = attrs.get("transB") and not attrs.get("transA") and attrs.get("alpha", 1) == attrs.get("beta", 1) == 1
    return (
        has_weight(node)
        and bool(node.op_type == "Conv" or is_plain)
        and (bias is None or len(edit.shape_of(bias)) == 1)
    )


def fold_batch_norms(graph: ir.Graph) -> Spreads:
    """Into the Conv or Gemm before each. Returns what the folded ones knew."""
    spreads: Spreads = {}
    for norm in [node for node in graph if node.op_type == "BatchNormalization"]:
        layer = operand(norm, 0).producer()
        if layer is None or not is_standard(layer) or not edit.sole_consumer(operand(norm, 0)):
            continue
        if not all(map(edit.is_constant, norm.inputs[1:])) or edit.attributes(norm).get("training_mode"):
            continue
        gain, shift, mean, variance = (edit.read(operand(norm, at)).astype(np.float64) for at in range(1, 5))
        factor, (weight, bias) = (
            gain / np.sqrt(variance + edit.attributes(norm).get("epsilon", 1e-5)),
            weights_of(layer),
        )
        set_weights(layer, (weight.T * factor).T, (bias - mean) * factor + shift, is_folded=True)
        edit.replace(norm, layer.outputs[0])
        spreads[layer.outputs[0]] = shift, np.abs(factor) * np.sqrt(variance)
    return spreads
