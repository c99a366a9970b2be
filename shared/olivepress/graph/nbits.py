"""Block-quantized weights in the layout of MatMulNBits and GatherBlockQuantized.

The runtime has fast kernels for 4 and 8 bits only. Widths in between come from helper codes: after each group of
weights stands one more 4-bit code, which shifts the grid of every weight in the group by its own fraction. The
best of those 16 shifted grids is worth 4 / group bits a weight, and the kernel only sees a wider matrix.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import MICROSOFT, Builder, operand

# By group size, how far one step of the helper code moves each weight. From a random search on Gaussian weights.
HELPER_SHIFTS = {
    2: (0.352, 0.468),
    3: (0.188, 0.314, 0.437),
    4: (0.147, 0.213, 0.312, 0.411),
    6: (0.067, 0.126, 0.185, 0.286, 0.346, 0.425),
    8: (0.101, 0.139, 0.183, 0.214, 0.257, 0.291, 0.324, 0.384),
    9: (0.110, 0.118, 0.160, 0.189, 0.236, 0.273, 0.304, 0.370, 0.437),
    12: (0.122, 0.138, 0.163, 0.175, 0.216, 0.285, 0.321, 0.351, 0.358, 0.416, 0.425, 0.459),
    16: (0.10, 0.121, 0.136, 0.14, 0.159, 0.177, 0.212, 0.228, 0.252, 0.272, 0.306, 0.325, 0.36, 0.363, 0.402, 0.461),
}
# For DynamicQuantizeMatMul. With 8 bits, its sums saturate on x86 processors that lack VNNI.
PER_CHANNEL_BITS = 7
INT8_COMPUTE = 4


@dataclass(frozen=True)
class Format:
    bits: int
    block: int
    group: int = 0
    """Weights for each helper code; 0 for none."""
    symmetric: bool = True

    @property
    def is_per_channel(self) -> bool:
        """A byte for each weight and one block for each row."""
        return self.bits == PER_CHANNEL_BITS

    def stored(self, columns: int) -> int:
        return columns + (columns // self.group if self.group else 0)

    def blocks(self, columns: int) -> int:
        return -(-self.stored(columns) // self.block)

    def row_bytes(self, columns: int) -> int:
        if self.is_per_channel:
            return columns + 2
        blocks = self.blocks(columns)
        return blocks * (self.block * self.bits // 8 + 2) + (0 if self.symmetric else -(-blocks * self.bits // 8))

    def spread(self) -> np.ndarray:
        """[group, group + 1]: turns a group of inputs into the inputs of its stored columns."""
        return np.column_stack([np.eye(self.group), HELPER_SHIFTS[self.group]]).astype(np.float32)

    def __str__(self) -> str:
        if self.is_per_channel:
            return f"{self.bits} bits, per channel"
        helper = f" + 4/{self.group}" if self.group else ""
        return f"{self.bits}{helper} bits, block {self.block}"


@dataclass
class Blocks:
    """Rows in one format. A stored column's value is (code - zero) * scale."""

    format: Format
    codes: np.ndarray
    """uint8 [rows, blocks, block]"""
    scales: np.ndarray
    """float16 [rows, blocks]"""
    zeros: np.ndarray
    """uint8 [rows, blocks]"""


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Pack the last axis into bytes, low bits first."""
    per_byte = 8 // bits
    if missing := -codes.shape[-1] % per_byte:
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, missing)])
    packed = codes[..., ::per_byte].copy(order="K")
    for position in range(1, per_byte):
        packed |= codes[..., position::per_byte] * np.uint8(1 << position * bits)
    return np.ascontiguousarray(packed)


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    codes = [(packed >> position * bits) & (2**bits - 1) for position in range(8 // bits)]
    return np.stack(codes, -1).reshape(*packed.shape[:-1], -1)


@dataclass
class Stored:
    format: Format
    rows: int
    codes: ir.Value
    scales: ir.Value
    zeros: ir.Value | None
    dtype: ir.DataType
    """That the graph computes in."""

    def spread(self) -> np.ndarray:
        return self.format.spread().astype(self.dtype.numpy())


def matmul_nbits(
    build: Builder,
    x: ir.Value,
    weights: Sequence[ir.Value],
    shape: tuple[int, int],
    bits: int,
    block: int,
    accuracy_level: int | None = INT8_COMPUTE,
) -> ir.Value:
    """`weights` are the codes, the scales and any zero points. `shape` is inputs by outputs."""
    sizes = {"K": shape[0], "N": shape[1], "bits": bits, "block_size": block}
    level = {} if accuracy_level is None else {"accuracy_level": accuracy_level}
    return build.op("MatMulNBits", x, *weights, domain=MICROSOFT, **sizes, **level)


def replace_with_blocks(
    name: str, parts: Sequence[Blocks], columns: int, product: ir.Node | None, lookup: ir.Node | None
) -> None:
    """Neighbouring parts of one format share a node. A tied table is stored once for both its uses."""
    first = lookup or product
    assert first is not None
    runs = [list(run) for _, run in itertools.groupby(parts, lambda part: part.format)]
    dtype = edit.tensor_of(operand(product, 1) if product else operand(first, 0)).dtype
    stored = [store(Builder(first), f"{name}.{index}", run, dtype) for index, run in enumerate(runs)]
    if lookup is not None:
        edit.replace(lookup, _look_up(Builder(lookup), operand(lookup, 1), stored, columns))
    if product is None:
        return
    bias = edit.bias_after(product)
    if bias is not None and len(stored) == 1 and stored[0].format.is_per_channel:
        # The runtime does not fuse this bias by itself, and a separate sum is one more pass over a long output.
        (add,) = bias.consumers()
        edit.replace(add, _multiply_per_channel(Builder(product), operand(product, 0), stored[0], bias))
        product.graph.remove(product, safe=True)  # type: ignore[union-attr]
    else:
        edit.replace(product, _multiply(Builder(product), operand(product, 0), stored, columns))


def store(
    build: Builder, name: str, run: Sequence[Blocks], dtype: ir.DataType, layout: tuple[int, ...] | None = None
) -> Stored:
    """`layout` is another shape for the codes, the scales and the zero points than that of MatMulNBits."""
    fmt = run[0].format
    if fmt.is_per_channel:
        signed = np.concatenate([part.codes[:, 0].view(np.int8) - part.zeros.view(np.int8) for part in run])
        halves = build.constant(np.concatenate([part.scales[:, 0] for part in run]), f"{name}.scales")
        scales = build.op("Cast", halves, to=ir.DataType.FLOAT)
        return Stored(fmt, len(signed), build.constant(signed.T, f"{name}.codes"), scales, None, dtype)

    def constant(data: np.ndarray, suffix: str) -> ir.Value:
        return build.constant(data.reshape(layout or data.shape), f"{name}.{suffix}")

    packed = np.concatenate([pack(part.codes, fmt.bits) for part in run])
    halves = constant(np.concatenate([part.scales for part in run]), "scales")
    codes = constant(packed, "codes")
    # The runtime folds this Cast while loading, so half-size scales cost nothing afterwards.
    scales = halves if dtype == halves.dtype else build.op("Cast", halves, to=dtype)
    packed_zeros = pack(np.concatenate([part.zeros for part in run]), fmt.bits)
    zeros = None if fmt.symmetric else constant(packed_zeros, "zeros")
    return Stored(fmt, len(packed), codes, scales, zeros, dtype)


def _multiply_per_channel(build: Builder, x: ir.Value, part: Stored, bias: ir.Value | None = None) -> ir.Value:
    return build.op("DynamicQuantizeMatMul", x, part.codes, part.scales, None, bias, domain=MICROSOFT)


def _multiply(build: Builder, x: ir.Value, stored: list[Stored], columns: int) -> ir.Value:
    input_by_group = {0: x}
    outputs = []
    for part in stored:
        fmt = part.format
        if fmt.is_per_channel:
            outputs.append(_multiply_per_channel(build, x, part))
            continue
        if fmt.group not in input_by_group:
            input_by_group[fmt.group] = _by_groups(build, x, part.spread(), columns // fmt.group)
        weights = [value for value in (part.codes, part.scales, part.zeros) if value is not None]
        shape = fmt.stored(columns), part.rows
        outputs.append(matmul_nbits(build, input_by_group[fmt.group], weights, shape, fmt.bits, fmt.block))
    return outputs[0] if len(outputs) == 1 else build.op("Concat", *outputs, axis=-1)


def _look_up(build: Builder, ids: ir.Value, stored: list[Stored], columns: int) -> ir.Value:
    """Look in every part, and keep the answer of the one that holds the id."""
    answers: list[ir.Value] = []
    start = 0
    for part in stored:
        fmt = part.format
        row_ids = ids
        if len(stored) > 1:
            # Clip has no 64-bit kernel on WebGPU.
            shifted = build.op("Sub", build.op("Cast", ids, to=ir.DataType.INT32), build.scalar(start, np.int32))
            row_ids = build.op("Clip", shifted, build.scalar(0, np.int32), build.scalar(part.rows - 1, np.int32))
        table = build.op("Reshape", part.codes, build.integers([part.rows, -1]))
        inputs = filter(None, [table, row_ids, part.scales, part.zeros])
        layout = {"bits": fmt.bits, "block_size": fmt.block, "gather_axis": 0, "quantize_axis": 1}
        rows = build.op("GatherBlockQuantized", *inputs, domain=MICROSOFT, **layout)
        if fmt.stored(columns) % fmt.block:
            rows = build.op("Slice", rows, *(build.integers([bound]) for bound in (0, fmt.stored(columns), -1)))
        if fmt.group:
            rows = _by_groups(build, rows, part.spread().T, columns // fmt.group)
        if answers:
            is_here = build.op("GreaterOrEqual", shifted, build.scalar(0, np.int32))
            rows = build.op("Where", build.op("Unsqueeze", is_here, build.integers([-1])), rows, answers[-1])
        answers.append(rows)
        start += part.rows
    return answers[-1]


def _by_groups(build: Builder, x: ir.Value, mix: np.ndarray, groups: int) -> ir.Value:
    """Multiply each group of channels of a [batch, length, channels] value by a small matrix."""
    grouped = build.op("Reshape", x, build.integers([0, 0, groups, len(mix)]))
    mixed = build.op("MatMul", grouped, build.constant(mix))
    return build.op("Reshape", mixed, build.integers([0, 0, groups * mix.shape[1]]))
