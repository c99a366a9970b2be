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
_MIDDLE, _BLOCK = 128, 32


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


@dataclass
class DynamicInt8:
    signed: bool = False
    per_channel: bool = True
    _rounded: dict[tuple[ir.TensorProtocol, int], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    _stored: dict[tuple[ir.Value, int], tuple[ir.Value, ir.Value]] = field(default_factory=dict)

    def weight(self, node: ir.Node) -> ir.Value | None:
        found = _weight_and_axis(node)
        return found and found[0]

    def applies_to(self, node: ir.Node) -> bool:
        return _weight_and_axis(node) is not None

    def saved_bytes(self, weight: ir.Value) -> int:
        return 3 * edit.tensor_of(weight).size

    def lowered(self, build: Builder, node: ir.Node) -> list[ir.Value]:
        found = _weight_and_axis(node)
        assert found is not None
        (codes, scales), axis = self._store(build, *found), found[1]
        if node.op_type == "Gather":
            ids = operand(node, 1)
            rows, own = (
                build.op("Cast", build.op("Gather", codes, ids, axis=axis), to=_FLOAT),
                build.op("Gather", scales, ids),
            )
            rows = rows if self.signed else build.op("Sub", rows, build.constant(np.array(_MIDDLE, np.float32)))
            if axis == 0:
                own = build.op("Gather", build.op("Reshape", scales, build.integers([-1, 1])), ids)
            return [build.op("Mul", rows, own)]
        small, step, zero = build.node("DynamicQuantizeLinear", _left(build, node), outputs=3).outputs
        middle = build.constant(np.array(0, np.int8) if self.signed else np.array(_MIDDLE, np.uint8))
        sums = build.op("MatMulInteger", small, codes if axis else build.op("Transpose", codes), zero, middle)
        return [_finish(build, node, build.op("Mul", build.op("Cast", sums, to=_FLOAT), build.op("Mul", step, scales)))]

    def _store(self, build: Builder, weight: ir.Value, axis: int) -> tuple[ir.Value, ir.Value]:
        """A weight is rounded once, however many nodes and copies of its graph use it."""
        if (key := (edit.tensor_of(weight), axis)) not in self._rounded:
            data = edit.read(weight)
            codes, scales = round_channels(data.T if axis else data, self.per_channel, guard_pairs=self.signed)
            codes = codes if self.signed else codes.view(np.uint8) ^ np.uint8(_MIDDLE)
            self._rounded[key] = np.ascontiguousarray(codes.T if axis else codes), scales
        if (weight, axis) not in self._stored:
            codes, scales = self._rounded[key]
            pair = build.constant(codes, f"{weight.name}.codes"), build.constant(scales, f"{weight.name}.scales")
            self._stored[weight, axis] = pair
        return self._stored[weight, axis]


@dataclass
class BlockInt8:
    """The same bytes, nearly, but weights and inputs have a scale for each 32 channels, so an outlier harms few."""

    _stored: dict[tuple[ir.Value, int], tuple[ir.Value, ir.Value]] = field(default_factory=dict)

    def weight(self, node: ir.Node) -> ir.Value | None:
        return DynamicInt8().weight(node)

    def applies_to(self, node: ir.Node) -> bool:
        found = _weight_and_axis(node)
        return found is not None and edit.shape_of(found[0])[1 - found[1]] % _BLOCK == 0

    def saved_bytes(self, weight: ir.Value) -> int:
        return (size := edit.tensor_of(weight).size) * 3 - 4 * size // _BLOCK

    def lowered(self, build: Builder, node: ir.Node) -> list[ir.Value]:
        found = _weight_and_axis(node)
        assert found is not None
        (weight, axis), shape = found, edit.shape_of(found[0])
        if found not in self._stored:
            blocks = (edit.read(weight).T if axis else edit.read(weight)).reshape(-1, _BLOCK)
            signed, steps = round_channels(blocks, per_channel=True, guard_pairs=False)
            data = (signed.view(np.uint8) ^ np.uint8(_MIDDLE)).reshape(shape[axis], -1, _BLOCK)
            self._stored[found] = (
                build.constant(data, f"{weight.name}.codes"),
                build.constant(steps.reshape(len(data), -1), f"{weight.name}.scales"),
            )
        (codes, scales), width = self._stored[found], shape[1 - axis]
        if node.op_type != "Gather":
            product = matmul_nbits(build, _left(build, node), [codes, scales], (width, shape[axis]), 8, _BLOCK)
            return [_finish(build, node, product)]
        ids, places = build.op("Reshape", operand(node, 1), build.integers([-1])), build.op("Shape", operand(node, 1))
        rows = build.op(
            "Sub",
            build.op("Cast", build.op("Gather", codes, ids), to=_FLOAT),
            build.constant(np.array(_MIDDLE, np.float32)),
        )
        rows = build.op("Mul", rows, build.op("Reshape", build.op("Gather", scales, ids), build.integers([0, -1, 1])))
        rows, sizes = build.op("Reshape", rows, build.integers([0, -1])), [places, build.integers([width])]
        rows, sizes = (build.op("Transpose", rows), sizes[::-1]) if axis else (rows, sizes)
        return [build.op("Reshape", rows, build.op("Concat", *sizes, axis=0))]


def _left(build: Builder, product: ir.Node) -> ir.Value:
    return build.op("Transpose", operand(product, 0)) if edit.attributes(product).get("transA") else operand(product, 0)


def _finish(build: Builder, product: ir.Node, y: ir.Value) -> ir.Value:
    """With a Gemm's factors and bias."""
    attrs, bias = edit.attributes(product), edit.optional_operand(product, 2)
    y = _times(build, y, attrs.get("alpha", 1))
    return y if bias is None else build.op("Add", y, _times(build, bias, attrs.get("beta", 1)))


def _times(build: Builder, x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else build.op("Mul", x, build.constant(np.array(factor, np.float32)))


def _weight_and_axis(node: ir.Node) -> tuple[ir.Value, int] | None:
    """The axis is that of the outputs or the table's entries, which have a scale each."""
    if node.domain or node.op_type not in ("MatMul", "Gemm", "Gather"):
        return None
    if node.op_type == "Gather":
        weight, axis = operand(node, 0), edit.attributes(node).get("axis", 0) % 2
    else:
        weight, is_transposed = edit.weight_of(node)
        axis = int(not is_transposed)
    if not edit.is_constant(weight) or weight.is_graph_input():
        return None
    tensor = edit.tensor_of(weight)
    is_large = tensor.size >= (_SMALLEST_TABLE if node.op_type == "Gather" else 1)
    return (weight, axis) if tensor.dtype == _FLOAT and len(tensor.shape) == 2 and is_large else None
