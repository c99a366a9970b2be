"""The weights to quantize, found by how the graph uses them."""

import itertools
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from olivepress.graph import edit
from olivepress.graph.attention import output_sections
from olivepress.graph.edit import operand
from olivepress.graph.embeddings import tied_table, token_lookups

_SMALLEST_SIDE = 16
# Tokenizers number frequent tokens first, so the start of a vocabulary can earn more bits than its tail.
_VOCABULARY_CUTS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
_SMALLEST_CUT = 256


@dataclass(eq=False)
class Matrix:
    """A weight seen as [rows, columns], where a row is an output of the product or an entry of the table."""

    weight: ir.Value
    product: ir.Node | None
    lookup: ir.Node | None
    parts: list[range]
    """Runs of rows that have their own statistics and may have their own format."""
    is_vocabulary: bool

    @property
    def name(self) -> str:
        return self.weight.name or ""

    @property
    def columns(self) -> int:
        return edit.shape_of(self.weight)[0 if self.product else 1]

    @property
    def rows(self) -> int:
        return self.parts[-1].stop

    def read(self, device: torch.device) -> Tensor:
        data = torch.from_numpy(edit.read(self.weight)).to(device, torch.float32)
        return data.T if self.product else data

    def read_parts(self, device: torch.device) -> tuple[Tensor, ...]:
        return self.read(device).split(list(map(len, self.parts)))


def find_matrices(graph: ir.Graph) -> list[Matrix]:
    """In the order of the graph. A weight with any use that is not understood stays in float."""
    tied, matrices = tied_table(graph), []
    for lookup in token_lookups(graph):
        table = operand(lookup, 0)
        if table.is_initializer() and edit.sole_consumer(table):
            matrices.append(Matrix(table, None, lookup, _vocabulary_parts(edit.shape_of(table)[0]), True))
    vocabulary = graph.outputs[0].shape[-1] if graph.outputs[0].shape else None
    products = [
        node for node in graph if edit.is_linear(node) and min(edit.shape_of(operand(node, 1))) >= _SMALLEST_SIDE
    ]
    for node in products:
        weight = operand(node, 1)
        rows = edit.shape_of(weight)[1]
        if tied is not None and node is tied.head:
            matrices.append(Matrix(weight, node, tied.lookup, _vocabulary_parts(rows), True))
        elif edit.sole_consumer(weight):
            is_head = node is products[-1] and rows == vocabulary
            parts = _vocabulary_parts(rows) if is_head else _runs(list(itertools.accumulate(output_sections(node))))
            matrices.append(Matrix(weight, node, None, parts, is_head))
    return matrices


def _vocabulary_parts(rows: int) -> list[range]:
    cuts = {int(rows * share) // _SMALLEST_CUT * _SMALLEST_CUT for share in _VOCABULARY_CUTS}
    return _runs(sorted(cuts - {0} | {rows}))


def _runs(ends: list[int]) -> list[range]:
    return [range(start, end) for start, end in itertools.pairwise([0, *ends])]
