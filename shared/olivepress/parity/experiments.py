"""The mixed-precision recipes that are compared."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import label
from olivepress.graph.float16 import convert_to_float16, store_as_float16

_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits")
_FAMILIES = {"Add": ("Add",), "layer norms": ("LayerNorm", "RMSNorm"), "Gelu": ("Gelu",)}
_FUSED = ("Norm", "Gelu", "Attention", "Softmax", "Rotary")


@dataclass
class Experiment:
    name: str
    kept: list[str] = field(default_factory=list)
    """The nodes that stay in float32."""
    ends: Literal["none", "logits", "all"] = "logits"
    """The inputs and outputs that stay in float32."""
    weights_only: bool = False

    def apply(self, graph: ir.Graph, floats: set[str]) -> None:
        ends = {"none": [], "logits": graph.outputs[:1], "all": [*graph.inputs, *graph.outputs]}[self.ends]
        if self.weights_only:
            for weight in [value for value in graph.initializers.values() if value.name in floats and value.uses()]:
                if len(edit.shape_of(weight)) > 1:
                    store_as_float16(graph, weight)
        else:
            convert_to_float16(graph, floats, set(self.kept), {str(value.name) for value in ends})


def _of_types(nodes: Sequence[ir.Node], types: Sequence[str]) -> list[str]:
    return [label(node) for node in nodes if node.op_type in types]


def _types(nodes: Sequence[ir.Node], parts: Sequence[str] = ("",)) -> list[str]:
    return sorted({node.op_type for node in nodes if any(part in node.op_type for part in parts)})


def _mixed(nodes: Sequence[ir.Node]) -> list[str]:
    return _of_types(nodes, _PRODUCTS)[-1:]


def default_experiments(nodes: Sequence[ir.Node]) -> list[Experiment]:
    """`nodes` are those that could be float16."""
    mixed = _mixed(nodes)
    families = {name: own for name, parts in _FAMILIES.items() if (own := _of_types(nodes, _types(nodes, parts)))}
    if len(families) > 1:
        families[", ".join(families)] = [name for own in families.values() for name in own]
    return [
        Experiment("fp32", list(map(label, nodes)), "all"),
        Experiment("fp16", ends="none"),
        Experiment("fp16, logits in fp32"),
        Experiment("fp16, inputs and outputs in fp32", ends="all"),
        Experiment("fp16 weights, fp32 compute", weights_only=True),
        Experiment("mixed: last MatMul in fp32", mixed),
        *(Experiment(f"mixed, {name} in fp32", mixed + own) for name, own in families.items()),
    ]


def sweeps(nodes: Sequence[ir.Node]) -> list[Experiment]:
    """Each op type alone in float16, and each fused one in float32."""
    alone = {kind: [label(node) for node in nodes if node.op_type != kind] for kind in _types(nodes)}
    return [Experiment(f"only {kind} in fp16", kept, "all") for kind, kept in alone.items()] + on_top(
        Experiment("mixed", _mixed(nodes)), nodes
    )


def on_top(base: Experiment, nodes: Sequence[ir.Node]) -> list[Experiment]:
    """One more fused op type in float32."""
    more = {kind: _of_types(nodes, [kind]) for kind in _types(nodes, _FUSED)}
    return [
        Experiment(f"{base.name} + {kind}", base.kept + own) for kind, own in more.items() if set(own) - set(base.kept)
    ]
