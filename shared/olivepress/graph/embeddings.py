"""Embedding tables: find them, store tied ones once, and put them in the basis that rounds best."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import Builder, operand
from olivepress.graph.orthogonal import random_orthogonal

# The names of the two small matrices around a whitened table.
RESTORE = "embedding.restore"
PROJECT = "head.project"
# The matrix that takes the features of images or audio into a rotated stream.
IMAGE_ENTRY = "image.entry"
_ROWS_AT_ONCE = 8192
# Directions that the table barely uses are not stretched beyond this share of the mean variance.
_VARIANCE_FLOOR = 0.01


@dataclass
class TiedTable:
    """One [width, vocabulary] weight, used by the output head and, through a Transpose, by the lookup."""

    weight: ir.Value
    lookup: ir.Node
    head: ir.Node


def token_lookups(graph: ir.Graph) -> list[ir.Node]:
    return [
        node
        for node in graph
        if node.op_type == "Gather" and operand(node, 1).name == "input_ids" and not edit.attributes(node).get("axis")
    ]


def tied_table(graph: ir.Graph) -> TiedTable | None:
    for lookup in token_lookups(graph):
        transpose = operand(lookup, 0).producer()
        if transpose is not None and transpose.op_type == "Transpose":
            weight = operand(transpose, 0)
            others = [node for node in weight.consumers() if node is not transpose]
            if len(others) == 1 and edit.is_linear(others[0]):
                return TiedTable(weight, lookup, others[0])
    return None


def share_tied_table(graph: ir.Graph) -> None:
    """Where the head holds a transposed copy of the embedding table, drop the table."""
    for lookup in token_lookups(graph):
        table = operand(lookup, 0)
        if not table.is_initializer():
            continue
        for head in filter(edit.is_linear, list(graph)):
            weight = operand(head, 1)
            same_size = edit.shape_of(weight) == edit.shape_of(table)[::-1]
            if same_size and np.array_equal(edit.read(weight).T, edit.read(table)):
                lookup.replace_input_with(0, Builder(lookup).op("Transpose", weight, perm=[1, 0]))
                break


def whiten_tied_table(graph: ir.Graph, rng: np.random.Generator) -> None:
    """Centre and whiten the table, and undo that with a small matrix on each side. The model is unchanged.

    Rounding noise follows the mean variance of a row, which a few directions dominate. The two small
    matrices also cut the table loose from the residual stream, so that the stream can be rotated.
    """
    tied = tied_table(graph)
    if tied is None:
        return
    rows = edit.read(tied.weight).T
    mean = rows.mean(0, dtype=np.float64).astype(np.float32)
    rows -= mean
    chunks = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
    variances, directions = np.linalg.eigh(sum((chunk.T @ chunk).astype(np.float64) for chunk in chunks))
    spread = np.sqrt(np.maximum(variances / variances.mean(), _VARIANCE_FLOOR))
    mixing = random_orthogonal(len(mean), rng)
    whiten = ((directions / spread) @ mixing).astype(np.float32)
    restore = (mixing.T @ (directions * spread).T).astype(np.float32)
    edit.transform(tied.weight, lambda weight: whiten.T @ (weight - mean[:, None]))

    def restore_embedding(build: Builder, row: ir.Value) -> ir.Value:
        restored = build.op("MatMul", row, build.constant(restore, RESTORE))
        return build.op("Add", restored, build.constant(mean, "embedding.mean"))

    edit.append(tied.lookup, restore_embedding)
    build = Builder(tied.head)
    hidden = operand(tied.head, 0)
    projected = build.op("MatMul", hidden, build.constant(restore.T, PROJECT))
    # Softmax ignores this offset, but repetition penalties and soft caps do not.
    offset = build.op("MatMul", hidden, build.constant(mean[:, None], "head.offset"))
    edit.replace(tied.head, build.op("Add", build.op("MatMul", projected, tied.weight), offset))
