"""Store RoPE's frequencies instead of its tables, which take up to 64 MB in a long-context model."""

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import Builder, operand

_COS = 7
_SIN = 8
_TOLERANCE = 1e-5


def compute_rotary_tables(graph: ir.Graph) -> None:
    """The runtime folds the new nodes while loading. Tables that they would not reproduce are kept."""
    users: dict[tuple[ir.Value, ir.Value], list[ir.Node]] = {}
    for node in graph:
        if node.op_type == "GroupQueryAttention" and edit.is_constant(edit.optional_operand(node, _COS)):
            users.setdefault((operand(node, _COS), operand(node, _SIN)), []).append(node)
    for (cos, sin), nodes in users.items():
        table = edit.read(cos).astype(np.float64) + 1j * edit.read(sin)
        positions = np.arange(len(table), dtype=np.float32)
        amplitude = np.float32(table[0, 0].real)
        frequencies = positions @ np.unwrap(np.angle(table), axis=0) / np.square(positions, dtype=float).sum()
        frequencies = frequencies.astype(np.float32)
        angles = (positions[:, None] * frequencies).astype(np.float64)
        if np.abs(amplitude * np.exp(1j * angles) - table).max() > _TOLERANCE:
            continue
        tables = rotary_tables(Builder(nodes[0], "rotary"), frequencies, float(amplitude), len(table))
        for node in nodes:
            node.replace_input_with(_COS, tables[0])
            node.replace_input_with(_SIN, tables[1])


def rotary_tables(build: Builder, frequencies: np.ndarray, amplitude: float, length: int) -> list[ir.Value]:
    """Cosines and sines."""
    steps = build.op("Range", build.scalar(0), build.scalar(length), build.scalar(1))
    angle = build.op("Mul", build.op("Unsqueeze", steps, build.integers([1])), build.constant(frequencies))
    size = build.scalar(amplitude)
    return [build.op("Mul", build.op(function, angle), size) for function in ("Cos", "Sin")]
