"""Weights in 8 bits, and the schemes that round each product's input to 8 bits as it comes."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from olivepress.basics.errors import OlivepressError
from olivepress.graph import edit
from olivepress.graph.edit import Builder, operand
from olivepress.graph.nbits import matmul_nbits

_SMALLEST_SCALE = 1e-30
_FLOAT = ir.DataType.FLOAT
# A smaller table holds something like position biases, whose bytes do not matter.
_SMALLEST_TABLE = 4096
_MIDDLE = 128
_BLOCK = 32


def channel_scales(rows: np.ndarray, per_channel: bool, guard_pairs: bool) -> np.ndarray:
    """One for each row.

    An x86 processor without VNNI adds the products of two neighbouring codes in 16 bits, which saturate once the
    codes add up to more than 128. `guard_pairs` rules that out, at a cost of about a third of a bit.
    """
    if not np.isfinite(rows).all():
        raise OlivepressError("A weight holds values that are infinite or NaN.")
    peaks = np.abs(rows).max(1)
    if guard_pairs:
        peaks = np.maximum(peaks, np.abs(rows[:, 1:] + rows[:, :-1]).max(1, initial=0))
    return np.maximum((peaks if per_channel else np.full_like(peaks, peaks.max())) / 127, _SMALLEST_SCALE)


def round_channels(rows: np.ndarray, per_channel: bool, guard_pairs: bool) -> tuple[np.ndarray, np.ndarray]:
    scales = channel_scales(rows, per_channel, guard_pairs)
    return np.rint(rows / scales[:, None]).astype(np.int8), scales


def bound_pairs(codes: np.ndarray) -> np.ndarray:
    """For codes that were not rounded to the nearest, and so may pass what their scales allow."""
    codes = codes.astype(np.int16).clip(-127, 127)
    for first in (0, 1):
        left, right = codes[:, first:-1:2], codes[:, first + 1 :: 2]
        excess = left + right - (left + right).clip(-128, 128)
        left -= excess // 2
        right -= excess - excess // 2
    return codes


class _Int8:
    """Both schemes take the same weights."""

    def weight(self, node: ir.Node) -> ir.Value | None:
        if node.domain or node.op_type not in ("MatMul", "Gemm", "Gather"):
            return None
        weight, _ = _weight_and_axis(node)
        if not edit.is_constant(weight) or weight.is_graph_input():
            return None
        tensor = edit.tensor_of(weight)
        is_large = tensor.size >= (_SMALLEST_TABLE if node.op_type == "Gather" else 1)
        return weight if tensor.dtype == _FLOAT and len(tensor.shape) == 2 and is_large else None


@dataclass
class DynamicInt8(_Int8):
    signed: bool = False
    per_channel: bool = True
    _rounded: dict[tuple[ir.TensorProtocol, int], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    _stored: dict[tuple[ir.Value, int], tuple[ir.Value, ir.Value]] = field(default_factory=dict)

    def applies_to(self, node: ir.Node) -> bool:
        return self.weight(node) is not None

    def saved_bytes(self, weight: ir.Value) -> int:
        return 3 * edit.tensor_of(weight).size

    def lowered(self, build: Builder, node: ir.Node) -> list[ir.Value]:
        weight, axis = _weight_and_axis(node)
        codes, scales = self._store(build, weight, axis)
        if node.op_type == "Gather":
            ids = operand(node, 1)
            rows = build.op("Cast", build.op("Gather", codes, ids, axis=axis), to=_FLOAT)
            row_scales = build.op("Gather", scales, ids)
            if not self.signed:
                rows = build.op("Sub", rows, build.scalar(_MIDDLE))
            if axis == 0:
                row_scales = build.op("Gather", build.op("Reshape", scales, build.integers([-1, 1])), ids)
            return [build.op("Mul", rows, row_scales)]
        input_codes, step, zero = build.node("DynamicQuantizeLinear", _left(build, node), outputs=3).outputs
        middle = build.scalar(0, np.int8) if self.signed else build.scalar(_MIDDLE, np.uint8)
        sums = build.op("MatMulInteger", input_codes, codes if axis else build.op("Transpose", codes), zero, middle)
        return [_finish(build, node, build.op("Mul", build.op("Cast", sums, to=_FLOAT), build.op("Mul", step, scales)))]

    def _store(self, build: Builder, weight: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
        """A weight is rounded once, however many nodes and copies of its graph use it."""
        key = edit.tensor_of(weight), axis
        if key not in self._rounded:
            data = edit.read(weight)
            codes, scales = round_channels(data.T if axis else data, self.per_channel, guard_pairs=self.signed)
            codes = codes if self.signed else codes.view(np.uint8) ^ np.uint8(_MIDDLE)
            self._rounded[key] = np.ascontiguousarray(codes.T if axis else codes), scales
        if (weight, axis) not in self._stored:
            self._stored[weight, axis] = _constants(build, weight, *self._rounded[key])
        return self._stored[weight, axis]


@dataclass
class BlockInt8(_Int8):
    """The same bytes, nearly, but weights and inputs have a scale for each 32 channels, so an outlier harms few."""

    _stored: dict[tuple[ir.Value, int], tuple[ir.Value, ir.Value]] = field(default_factory=dict)

    def applies_to(self, node: ir.Node) -> bool:
        if self.weight(node) is None:
            return False
        weight, axis = _weight_and_axis(node)
        return edit.shape_of(weight)[1 - axis] % _BLOCK == 0

    def saved_bytes(self, weight: ir.Value) -> int:
        size = edit.tensor_of(weight).size
        return 3 * size - 4 * size // _BLOCK

    def lowered(self, build: Builder, node: ir.Node) -> list[ir.Value]:
        weight, axis = _weight_and_axis(node)
        height, width = edit.shape_of(weight)[axis], edit.shape_of(weight)[1 - axis]
        if (weight, axis) not in self._stored:
            blocks = (edit.read(weight).T if axis else edit.read(weight)).reshape(-1, _BLOCK)
            signed, steps = round_channels(blocks, per_channel=True, guard_pairs=False)
            unsigned = (signed.view(np.uint8) ^ np.uint8(_MIDDLE)).reshape(height, -1, _BLOCK)
            self._stored[weight, axis] = _constants(build, weight, unsigned, steps.reshape(height, -1))
        codes, scales = self._stored[weight, axis]
        if node.op_type != "Gather":
            product = matmul_nbits(build, _left(build, node), [codes, scales], (width, height), 8, _BLOCK)
            return [_finish(build, node, product)]
        ids = build.op("Reshape", operand(node, 1), build.integers([-1]))
        ids_shape = build.op("Shape", operand(node, 1))
        rows = build.op("Sub", build.op("Cast", build.op("Gather", codes, ids), to=_FLOAT), build.scalar(_MIDDLE))
        rows = build.op("Mul", rows, build.op("Reshape", build.op("Gather", scales, ids), build.integers([0, -1, 1])))
        rows = build.op("Reshape", rows, build.integers([0, -1]))
        sizes = [ids_shape, build.integers([width])]
        if axis:
            rows = build.op("Transpose", rows)
            sizes.reverse()
        return [build.op("Reshape", rows, build.op("Concat", *sizes, axis=0))]


def _constants(build: Builder, weight: ir.Value, codes: np.ndarray, scales: np.ndarray) -> tuple[ir.Value, ir.Value]:
    return build.constant(codes, f"{weight.name}.codes"), build.constant(scales, f"{weight.name}.scales")


def _left(build: Builder, product: ir.Node) -> ir.Value:
    return build.op("Transpose", operand(product, 0)) if edit.attributes(product).get("transA") else operand(product, 0)


def _finish(build: Builder, product: ir.Node, y: ir.Value) -> ir.Value:
    """With a Gemm's factors and bias."""
    attrs = edit.attributes(product)
    bias = edit.optional_operand(product, 2)
    y = _times(build, y, attrs.get("alpha", 1))
    return y if bias is None else build.op("Add", y, _times(build, bias, attrs.get("beta", 1)))


def _times(build: Builder, x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else build.op("Mul", x, build.scalar(factor))


def _weight_and_axis(node: ir.Node) -> tuple[ir.Value, int]:
    """The axis is that of the outputs or the table's entries, which have a scale each."""
    if node.op_type == "Gather":
        return operand(node, 0), edit.attributes(node).get("axis", 0) % 2
    weight, is_transposed = edit.weight_of(node)
    return weight, int(not is_transposed)
