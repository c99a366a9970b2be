"""Weights on their way to the quantizer wait in float16, which halves the disk that a build needs.

That is exact for nearly every weight of a 16-bit checkpoint, and far finer than the quantizer's 8 bits for the rest.
Only `io.load` reads such a file, and gives the weights back as float32.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from olivepress.basics.errors import OlivepressError
from olivepress.graph import edit, experts
from olivepress.graph.embeddings import token_lookups

_MARK = ":halved"
_FEWEST_WEIGHTS = 4096


def halve(graph: ir.Graph) -> None:
    """Its large matrices. Tables of positions need their precision, and a router decides by small differences."""
    products = set(filter(edit.is_linear, graph)) - experts.routers(graph)
    weights = {edit.operand(node, 1) for node in products} | {edit.operand(node, 0) for node in token_lookups(graph)}
    weights |= {
        edit.operand(node, at) for node in filter(experts.is_mixture, graph) for at in (experts.UP, experts.DOWN)
    }
    for weight in [value for value in graph.initializers.values() if value in weights]:
        tensor = edit.tensor_of(weight)
        if tensor.dtype == ir.DataType.FLOAT and tensor.size >= _FEWEST_WEIGHTS:
            _convert(weight, ir.DataType.FLOAT16, f"{weight.name}{_MARK}")


def widen(graph: ir.Graph) -> None:
    for name in [name for name in graph.initializers if name.endswith(_MARK)]:
        _convert(graph.initializers[name], ir.DataType.FLOAT, name.removesuffix(_MARK))


def _convert(weight: ir.Value, dtype: ir.DataType, name: str) -> None:
    tensor = edit.tensor_of(weight)
    weight.const_value = edit.deferred(partial(_converted, tensor, dtype), edit.shape_of(weight), dtype)
    weight.dtype = dtype
    weight.name = weight.const_value.name = name


def _converted(tensor: ir.TensorProtocol, dtype: ir.DataType) -> np.ndarray:
    """PyTorch converts several times as fast as NumPy."""
    import torch

    data = np.empty(tensor.shape.numpy(), dtype.numpy())
    converted = torch.from_numpy(data).copy_(torch.from_numpy(edit.read_tensor(tensor)))
    if dtype == ir.DataType.FLOAT16 and not all(end.isfinite() for end in converted.aminmax()):
        raise OlivepressError(f"The weight {tensor.name} has values that are NaN, infinite or beyond 65,504.")
    return data
