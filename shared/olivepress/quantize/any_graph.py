"""Quantize any graph, uncalibrated: `survey` picks the products without reading a weight, and `rewrite` rounds them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.basics.errors import OlivepressError, UsageError, nearest
from olivepress.basics.progress import track
from olivepress.graph import edit, io
from olivepress.graph.edit import MICROSOFT, Builder, label, operand
from olivepress.graph.io import constant_bytes
from olivepress.graph.nbits import matmul_nbits, pack, unpack
from olivepress.quantize.nearest import round_blocks
from olivepress.quantize.options import GraphOptions

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
# The first with blocks and 4 bits in DequantizeLinear.
_QDQ_OPSET = 21
_QDQ_IR_VERSION = 10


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


def allow_qdq(model: ir.Model) -> None:
    if (opset := model.opset_imports.get("", _QDQ_OPSET)) < _QDQ_OPSET:
        from onnxscript import version_converter

        version_converter.convert_version(model, _QDQ_OPSET, fallback=True)
        if model.opset_imports[""] != _QDQ_OPSET:
            message = f"QDQ needs opset {_QDQ_OPSET}, and the graph's {opset} does not convert. Use QOperator."
            raise OlivepressError(message)
    model.ir_version = max(model.ir_version, _QDQ_IR_VERSION)


def survey(graph: ir.Graph, options: GraphOptions) -> Survey:
    products = [node for node in graph.all_nodes() if node.op_type in ("MatMul", "Gemm") and not node.domain]
    _require_matches(list(map(label, products)), options)
    plan = Survey(len(products))
    for node in products:
        name = label(node)
        is_named = name in options.exclude_nodes or any(pattern in name for pattern in options.exclude_patterns)
        if is_named or (options.include_nodes and name not in options.include_nodes):
            plan.excluded += 1
            continue
        match _weight_of(node, options):
            case Weight() as weight:
                plan.chosen.setdefault(weight, []).append(node)
                plan.foldable += weight.value is not node.inputs[1]
            case reason if name in options.include_nodes:
                raise UsageError(f"{name} is to be included, but {reason}.")
            case reason:
                plan.skipped[reason] += 1
    if not plan.chosen:
        reasons = [f"{plan.excluded} are excluded", *(f"in {count}, {why}" for why, count in plan.skipped.items())]
        raise OlivepressError(f"Nothing would be quantized. Of {plan.products} MatMuls, {'; '.join(reasons)}.")
    return plan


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
    value, is_transposed = edit.weight_of(node)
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
    return Weight(value, is_transposed, edit.attributes(node).get("alpha", 1.0))


def summary(graph: ir.Graph, found: Survey, options: GraphOptions) -> dict[str, Any]:
    """Bytes are those of the graph's constants."""
    nodes = {node for users in found.chosen.values() for node in users}
    values = {weight.value for weight in found.chosen}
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
    inputs, outputs = weight.shape
    blocks = -(-inputs // options.block_size)

    def packed(count: int) -> int:
        return -(-count * options.bits // 8)

    if options.quant_format == "QDQ":
        codes, zeros = packed(inputs * outputs), packed(blocks * outputs)
    else:
        codes, zeros = outputs * packed(blocks * options.block_size), outputs * packed(blocks)
    return codes + blocks * outputs * int(weight.dtype.itemsize) + (0 if options.symmetric else zeros)


def rewrite(model: ir.Model, found: Survey, options: GraphOptions) -> None:
    """Inputs, outputs and all other nodes stay as they are."""
    taken = {name for graph in model.graphs() for name in graph.initializers}
    for weight, nodes in track(list(found.chosen.items()), "Rounding"):
        # ONNX Runtime fuses a DequantizeLinear in a subgraph wrongly: it fails to load, or gives zeros in float16.
        home = model.graph if options.quant_format == "QDQ" else weight.value.graph
        assert isinstance(home, ir.Graph)
        tensors = _tensors(weight, options).items()
        stored = [_add(home, f"{weight.value.name}.{kind}", tensor, taken) for kind, tensor in tensors]
        if options.quant_format == "QDQ":
            build = Builder(home[0], weight.value.name)
            stored = [build.op("DequantizeLinear", *stored, axis=0, block_size=options.block_size)]
        for node in nodes:
            old = operand(node, 1)
            _replace(node, weight, stored, options)
            _drop_if_unused(old)
    if options.quant_format == "QOperator":
        model.opset_imports.setdefault(MICROSOFT, 1)
    io.name_what_is_new(list(model.graph.all_nodes()))


def _tensors(weight: Weight, options: GraphOptions) -> dict[str, ir.TensorProtocol]:
    bits = options.bits
    data = edit.tensor_of(weight.value).numpy()
    rows = data if weight.is_transposed else data.T
    try:
        codes, scales, zeros = round_blocks(rows, bits, options.block_size, options.symmetric)
    except OlivepressError as error:
        raise OlivepressError(f"The weight {weight.value.name} {error}.") from None
    scales = (scales * weight.factor).astype(weight.dtype.numpy())
    if options.quant_format == "QOperator":
        arrays = {"codes": codes, "scales": scales} | ({} if options.symmetric else {"zeros": pack(zeros, bits)})
        return {kind: ir.Tensor(array) for kind, array in arrays.items()}
    dtype = ir.DataType[f"{'' if options.symmetric else 'U'}INT{bits}"]

    def integers(values: np.ndarray) -> ir.TensorProtocol:
        # Flipping the top bit turns a code around the middle into a signed number.
        flat = pack(values.T.ravel() ^ np.uint8(options.symmetric << (bits - 1)), bits)
        if bits == 8:
            return ir.Tensor(flat.view(dtype.numpy()).reshape(values.T.shape))
        return ir.PackedTensor(flat, dtype, shape=ir.Shape(values.T.shape))

    whole = unpack(codes, bits).reshape(len(codes), -1)[:, : weight.shape[0]]
    tensors = {"codes": integers(whole), "scales": ir.Tensor(np.ascontiguousarray(scales.T))}
    return tensors if options.symmetric else tensors | {"zeros": integers(zeros)}


def _add(graph: ir.Graph, name: str, tensor: ir.TensorProtocol, taken: set[str]) -> ir.Value:
    while name in taken:
        name += "_"
    taken.add(name)
    tensor.name = name
    value = ir.val(name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
    graph.register_initializer(value)
    return value


def _replace(node: ir.Node, weight: Weight, stored: list[ir.Value], options: GraphOptions) -> None:
    build = Builder(node, label(node))
    attrs = edit.attributes(node)
    x = operand(node, 0)
    if attrs.get("transA"):
        x = build.op("Transpose", x, perm=[1, 0])
    if options.quant_format == "QDQ":
        y = build.op("MatMul", x, *stored)
    else:
        y = matmul_nbits(build, x, stored, weight.shape, options.bits, options.block_size, options.accuracy_level)
    if (bias := edit.optional_operand(node, 2)) is not None:
        if attrs.get("beta", 1) != 1:
            beta = build.op("Cast", build.op("Constant", value_float=attrs["beta"]), to=weight.dtype)
            bias = build.op("Mul", bias, beta)
        y = build.op("Add", y, bias)
    edit.replace(node, y)


def _drop_if_unused(value: ir.Value) -> None:
    graph = value.graph
    if value.uses() or value.is_graph_output() or not isinstance(graph, ir.Graph):
        return
    if (producer := value.producer()) is None:
        del graph.initializers[value.name or ""]
    else:
        sources = list(filter(None, producer.inputs))
        graph.remove(producer, safe=True)
        for source in sources:
            _drop_if_unused(source)
