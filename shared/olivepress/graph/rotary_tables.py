"""Store RoPE's frequencies instead of its tables, which take up to 64 MB in a long-context model."""

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import Builder, operand

COS = 7
SIN = 8
"""Among GroupQueryAttention's inputs."""
_TOLERANCE = 1e-5
_COS_INPUT = {"GroupQueryAttention": COS, "MRotaryEmbedding": 2}


def compute_rotary_tables(graph: ir.Graph) -> None:
    """The runtime folds the new nodes while loading. Tables that they would not reproduce are kept."""
    users: dict[tuple[ir.Value, ...], list[ir.Node]] = {}
    for node in graph:
        first = _COS_INPUT.get(node.op_type)
        if first is not None and edit.optional_operand(node, first) is not None:
            users.setdefault((operand(node, first), operand(node, first + 1)), []).append(node)
    for pair, nodes in users.items():
        choice = pair[0].producer()
        if choice is not None and choice.op_type == "If" and tuple(choice.outputs) == pair:
            # LongRoPE has a pair for short sequences and one for long.
            for branch in edit.subgraphs_of(choice):
                if tables := _computed(Builder(branch[0], f"rotary.{branch.name}", graph), *branch.outputs):
                    for old, new in zip(list(branch.outputs), tables, strict=True):
                        new.type = old.type
                        old.replace_all_uses_with(new, replace_graph_outputs=True)
        elif tables := _computed(Builder(nodes[0], "rotary"), *pair):
            for node in nodes:
                node.replace_input_with(_COS_INPUT[node.op_type], tables[0])
                node.replace_input_with(_COS_INPUT[node.op_type] + 1, tables[1])


def _computed(build: Builder, cos: ir.Value, sin: ir.Value) -> list[ir.Value] | None:
    if not (edit.is_constant(cos) and edit.is_constant(sin)):
        return None
    table = edit.read(cos).astype(np.float64) + 1j * edit.read(sin)
    positions = np.arange(len(table), dtype=np.float32)
    amplitude = np.float32(table[0, 0].real)
    frequencies = positions @ np.unwrap(np.angle(table), axis=0) / np.square(positions, dtype=float).sum()
    frequencies = frequencies.astype(np.float32)
    angles = (positions[:, None] * frequencies).astype(np.float64)
    if np.abs(amplitude * np.exp(1j * angles) - table).max() > _TOLERANCE:
        return None
    return rotary_tables(build, frequencies, float(amplitude), len(table))


def rotary_tables(build: Builder, frequencies: np.ndarray, amplitude: float, length: int) -> list[ir.Value]:
    """Cosines and sines."""
    steps = build.op("Range", build.scalar(0), build.scalar(length), build.scalar(1))
    angle = build.op("Mul", build.op("Unsqueeze", steps, build.integers([1])), build.constant(frequencies))
    size = build.scalar(amplitude)
    return [build.op("Mul", build.op(function, angle), size) for function in ("Cos", "Sin")]
