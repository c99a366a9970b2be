"""Edits on the two graphs that mobius exports.

Its vision graph looks up each patch's angles in a table of a square grid. A taller image reads past the table, and a
wider one silently reads the next row. GenAI's image processor makes both, because it limits the area and not the sides.
"""

import numpy as np
import onnx_ir as ir

from olivepress.basics.errors import OlivepressError
from olivepress.graph import edit
from olivepress.graph.edit import Builder, operand
from olivepress.graph.embeddings import token_lookups


def free_patch_positions(graph: ir.Graph, longest_side: int, head_size: int, base: float) -> None:
    """One table for rows and one for columns, each of `longest_side` patches."""
    rows, columns = (node.outputs[0] for node in graph if node.op_type == "Range")
    frequencies = 1 / np.float32(base) ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)
    angles = np.arange(longest_side, dtype=np.float32)[:, None] * frequencies
    for name, function in (("cos_cache", np.cos), ("sin_cache", np.sin)):
        (lookup,) = (node for node in graph if node.op_type == "Gather" and name in str(operand(node, 0).name))
        build = Builder(lookup, f"patch_{name}")
        shape = build.op("Concat", build.op("Shape", rows), build.op("Shape", columns), build.integers([1]), axis=0)
        halves = []
        for axis, places in enumerate((rows, columns)):
            own = build.op("Gather", build.constant(function(angles[:, axis::2])), places)
            halves.append(build.op("Expand", build.op("Unsqueeze", own, build.integers([1 - axis])), shape))
        grid = build.op("Concat", *halves, axis=-1)
        edit.replace(lookup, build.op("Reshape", grid, build.integers([1, -1, head_size // 2])))


def drop_token_table(graph: ir.Graph) -> None:
    """Text positions become zeros, which a decoder that looks tokens up on its own never reads."""
    lookups = token_lookups(graph)
    if not lookups:
        raise OlivepressError("The graph has no token table to drop.")
    for lookup in lookups:
        zero = np.zeros(1, edit.tensor_of(operand(lookup, 0)).dtype.numpy())
        lookup.outputs[0].replace_all_uses_with(Builder(lookup).constant(zero))
