"""Decide what happens to each product of a graph, without reading a weight."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from olivepress.basics.errors import OlivepressError, UsageError, nearest
from olivepress.graph import edit
from olivepress.graph.edit import label
from olivepress.graph.io import constant_bytes
from olivepress.quantize.options import GraphOptions

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


@dataclass(frozen=True)
class Weight:
    """A constant as some products use it. Those that use it alike share one quantized copy."""

    value: ir.Value
    is_transposed: bool
    """Stored as [outputs, inputs]."""
    factor: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        """Inputs, outputs."""
        first, second = edit.shape_of(self.value)
        return (second, first) if self.is_transposed else (first, second)

    @property
    def dtype(self) -> ir.DataType:
        return edit.tensor_of(self.value).dtype


@dataclass
class Survey:
    products: int = 0
    excluded: int = 0
    foldable: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    chosen: dict[Weight, list[ir.Node]] = field(default_factory=dict)

    @property
    def nodes(self) -> set[ir.Node]:
        return {node for nodes in self.chosen.values() for node in nodes}


def survey(graph: ir.Graph, options: GraphOptions) -> Survey:
    products = [node for node in graph.all_nodes() if node.op_type in ("MatMul", "Gemm") and not node.domain]
    _require_matches(list(map(label, products)), options)
    found = Survey(len(products))
    for node in products:
        name = label(node)
        is_named = name in options.exclude_nodes or any(pattern in name for pattern in options.exclude_patterns)
        if is_named or (options.include_nodes and name not in options.include_nodes):
            found.excluded += 1
        elif isinstance(weight := _weight_of(node, options), str):
            if name in options.include_nodes:
                raise UsageError(f"{name} is to be included, but {weight}.")
            found.skipped[weight] += 1
        else:
            found.chosen.setdefault(weight, []).append(node)
            found.foldable += weight.value is not node.inputs[1]
    if not found.chosen:
        reasons = [f"{found.excluded} are excluded", *(f"in {count}, {why}" for why, count in found.skipped.items())]
        raise OlivepressError(f"Nothing would be quantized. Of {found.products} MatMuls, {'; '.join(reasons)}.")
    return found


def _require_matches(names: list[str], options: GraphOptions) -> None:
    for name in [*options.exclude_nodes, *options.include_nodes]:
        if name not in names:
            raise UsageError(f"No MatMul or Gemm is called {name!r}. {nearest(name, names)}"[:400])
    for pattern in options.exclude_patterns:
        if not any(pattern in name for name in names):
            pieces = {piece for name in names for piece in name.replace(".", "/").split("/")}
            raise UsageError(f"No MatMul or Gemm has {pattern!r} in its name. {nearest(pattern, pieces)}"[:400])


def _weight_of(node: ir.Node, options: GraphOptions) -> Weight | str:
    """Or why there is none."""
    attrs, (value, is_transposed) = edit.attributes(node), edit.weight_of(node)
    if value is not node.inputs[1] and not options.fold_transposed_weights:
        return "the weight is behind a Transpose, and folding is off"
    if not edit.is_constant(value):
        return "the second input is not a constant"
    if value.is_graph_input():
        return "the weight is also a graph input"
    if len(edit.shape_of(value)) != 2 or not all(edit.shape_of(value)):
        return "the weight is not a matrix"
    if edit.tensor_of(value).dtype not in _FLOATS:
        return f"the weight is {edit.tensor_of(value).dtype.name.lower()}"
    return Weight(value, is_transposed, attrs.get("alpha", 1.0))


def summary(graph: ir.Graph, found: Survey, options: GraphOptions) -> dict[str, Any]:
    """Bytes are those of the graph's constants."""
    nodes, values = found.nodes, {weight.value for weight in found.chosen}
    freed = {value for value in values if _only_feeds(value, nodes)}
    before = constant_bytes(graph)
    added = sum(_stored_bytes(weight, options) for weight in found.chosen)
    return {
        "matmuls": found.products,
        "excluded": found.excluded,
        "direct": len(nodes) - found.foldable,
        "foldable": found.foldable,
        "skipped": dict(found.skipped),
        "quantized": len(nodes),
        "kept_for_other_uses": sorted(value.name or "" for value in values - freed),
        "bytes_before": before,
        "bytes_after": before - sum(edit.tensor_of(value).nbytes for value in freed) + added,
    }


def _only_feeds(value: ir.Value, nodes: set[ir.Node]) -> bool:
    return not value.is_graph_output() and all(
        (user in nodes and index == 1) or (user.op_type == "Transpose" and _only_feeds(user.outputs[0], nodes))
        for user, index in value.uses()
    )


def _stored_bytes(weight: Weight, options: GraphOptions) -> int:
    (inputs, outputs), blocks = weight.shape, -(-weight.shape[0] // options.block_size)

    def packed(count: int) -> int:
        return -(-count * options.bits // 8)

    if options.quant_format == "QDQ":
        codes, zeros = packed(inputs * outputs), packed(blocks * outputs)
    else:
        codes, zeros = outputs * packed(blocks * options.block_size), outputs * packed(blocks)
    return codes + blocks * outputs * int(weight.dtype.itemsize) + zeros * (not options.symmetric)
