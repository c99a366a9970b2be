"""A mixture of experts as one MoE node, and as QMoE once its weights are in blocks."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import MICROSOFT, Builder, operand, optional_operand
from olivepress.graph.nbits import INT8_COMPUTE, Blocks, store

ROUTER, UP, UP_BIAS, DOWN, DOWN_BIAS = range(1, 6)
"""MoE's inputs. Both weights are [experts, outputs, inputs], and UP's outputs alternate between gate and value."""
_RAW_LAYOUT = 0


def is_mixture(node: ir.Node) -> bool:
    """Of the one kind that every provider runs."""
    if node.op_type != "MoE":
        return False
    attrs = edit.attributes(node)
    is_swiglu = attrs.get("activation_type") == "swiglu" and attrs.get("swiglu_fusion") == 1
    return is_swiglu and not attrs.get("use_sparse_mixer")


def routers(graph: ir.Graph) -> set[ir.Node]:
    """The products that score the experts."""
    found = set()
    for mixture in filter(is_mixture, graph):
        node = operand(mixture, ROUTER).producer()
        while node is not None and not edit.is_linear(node):
            node = operand(node, 0).producer()
        found.add(node)
    return set(filter(None, found))


def mix(build: Builder, x: ir.Value, scores: ir.Value, up: ir.Value, down: ir.Value, k: int, rescale: bool) -> ir.Value:
    """With `rescale`, the shares of the `k` chosen experts add up to one."""
    by_token = build.op("Reshape", scores, build.integers([-1, edit.shape_of(up)[0]]))
    swiglu = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}
    routing = {"k": k, "normalize_routing_weights": int(rescale)}
    return build.op("MoE", x, by_token, up, None, down, None, domain=MICROSOFT, **swiglu, **routing)


def replace_experts(mixture: ir.Node, up: Sequence[Blocks], down: Sequence[Blocks]) -> None:
    """Each has one entry for each expert, and all share a format."""
    build = Builder(mixture)
    inputs = list(mixture.inputs[:UP])
    zeros = []
    for experts, index, bias_index in ((up, UP, UP_BIAS), (down, DOWN, DOWN_BIAS)):
        weight = operand(mixture, index)
        layout = (*edit.shape_of(weight)[:2], -1)
        stored = store(build, f"{weight.name}.0", experts, edit.tensor_of(weight).dtype, layout)
        inputs += [stored.codes, stored.scales, optional_operand(mixture, bias_index)]
        zeros.append(stored.zeros)
    fmt = up[0].format
    if not fmt.symmetric:
        inputs += [None, None, None, *zeros]
    attrs = edit.attributes(mixture) | {"expert_weight_bits": fmt.bits, "block_size": fmt.block}
    attrs |= {"weights_prepacked": _RAW_LAYOUT, "accuracy_level": INT8_COMPUTE}
    edit.replace(mixture, build.op("QMoE", *inputs, domain=MICROSOFT, **attrs))


def interleaved(gate_then_value: np.ndarray) -> np.ndarray:
    """From transformers' order of UP's outputs."""
    experts, _, inputs = gate_then_value.shape
    return gate_then_value.reshape(experts, 2, -1, inputs).swapaxes(1, 2).reshape(gate_then_value.shape)
