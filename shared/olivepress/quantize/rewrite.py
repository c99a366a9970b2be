"""Put quantized weights in the place of those that a survey chose."""

import numpy as np
import onnx_ir as ir

from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import track
from olivepress.graph import edit, io
from olivepress.graph.edit import MICROSOFT, Builder, label, operand
from olivepress.graph.nbits import pack, unpack
from olivepress.graph.nbits_nodes import matmul_nbits
from olivepress.quantize.nearest import round_blocks
from olivepress.quantize.options import GraphOptions
from olivepress.quantize.survey import Survey, Weight

# The first with blocks and 4 bits in DequantizeLinear.
_QDQ_OPSET, _QDQ_IR_VERSION = 21, 10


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


def allow_qdq(model: ir.Model) -> None:
    if model.opset_imports.get("", _QDQ_OPSET) < _QDQ_OPSET:
        from onnxscript import version_converter

        before = model.opset_imports[""]
        version_converter.convert_version(model, _QDQ_OPSET, fallback=True)
        if model.opset_imports[""] != _QDQ_OPSET:
            raise OlivepressError(
                f"QDQ needs opset {_QDQ_OPSET}, and the graph's {before} does not convert. Use QOperator."
            )
    model.ir_version = max(model.ir_version, _QDQ_IR_VERSION)


def _tensors(weight: Weight, options: GraphOptions) -> dict[str, ir.TensorProtocol]:
    data, bits = edit.tensor_of(weight.value).numpy(), options.bits
    try:
        codes, scales, zeros = round_blocks(
            data if weight.is_transposed else data.T, bits, options.block_size, options.symmetric
        )
    except OlivepressError as error:
        raise OlivepressError(f"The weight {weight.value.name} {error}.") from None
    scales = (scales * weight.factor).astype(weight.dtype.numpy())
    if options.quant_format == "QOperator":
        tensors = {"codes": codes, "scales": scales} | ({} if options.symmetric else {"zeros": pack(zeros, bits)})
        return {kind: ir.Tensor(own) for kind, own in tensors.items()}
    dtype = ir.DataType[f"{'' if options.symmetric else 'U'}INT{bits}"]

    def integers(values: np.ndarray) -> ir.TensorProtocol:
        # Flipping the top bit turns a code around the middle into a signed number.
        flat = pack(values.T.ravel() ^ np.uint8(options.symmetric << (bits - 1)), bits)
        if bits == 8:
            return ir.Tensor(flat.view(dtype.numpy()).reshape(values.T.shape))
        return ir.PackedTensor(flat, dtype, shape=ir.Shape(values.T.shape))

    whole = unpack(codes, bits).reshape(len(codes), -1)[:, : weight.shape[0]]
    found = {"codes": integers(whole), "scales": ir.Tensor(np.ascontiguousarray(scales.T))}
    return found | ({} if options.symmetric else {"zeros": integers(zeros)})


def _add(graph: ir.Graph, name: str, tensor: ir.TensorProtocol, taken: set[str]) -> ir.Value:
    while name in taken:
        name += "_"
    taken.add(name)
    tensor.name = name
    graph.register_initializer(value := ir.val(name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor))
    return value


def _replace(node: ir.Node, weight: Weight, stored: list[ir.Value], options: GraphOptions) -> None:
    build, attrs, x = Builder(node, label(node)), edit.attributes(node), operand(node, 0)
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
    producer, graph = value.producer(), value.graph
    if value.uses() or value.is_graph_output() or not isinstance(graph, ir.Graph):
        return
    if producer is None:
        del graph.initializers[value.name or ""]
    else:
        sources = list(filter(None, producer.inputs))
        graph.remove(producer, safe=True)
        for source in sources:
            _drop_if_unused(source)
