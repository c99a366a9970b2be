"""The weights to quantize, found by how the graph uses them."""

import itertools
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from olivepress.graph import edit, experts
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
    is_in_encoder: bool = False
    """Then it multiplies many positions at once, and arithmetic sets its speed, not memory."""
    mixture: ir.Node | None = None
    """The node that has it as the weights of its experts. Each part is then one expert."""
    column_factors: Tensor | None = None
    row_factors: Tensor | None = None
    """What it is multiplied by when it is read. Another matrix undoes them."""

    @property
    def name(self) -> str:
        return self.weight.name or ""

    @property
    def columns(self) -> int:
        return edit.shape_of(self.weight)[0 if self.product else -1]

    @property
    def rows(self) -> int:
        return self.parts[-1].stop

    @property
    def is_second_of_mixture(self) -> bool:
        return self.mixture is not None and self.weight is self.mixture.inputs[experts.DOWN]

    def read(self, device: torch.device) -> Tensor:
        data = torch.from_numpy(edit.read(self.weight)).to(device, torch.float32)
        data = data.T if self.product else data.flatten(0, -2)
        if self.column_factors is not None:
            data *= self.column_factors.to(device)
        if self.row_factors is not None:
            data *= self.row_factors.to(device)[:, None]
        return data

    def read_parts(self, device: torch.device) -> tuple[Tensor, ...]:
        return self.read(device).split(list(map(len, self.parts)))


def find_matrices(graph: ir.Graph, split_vocabulary: bool = True) -> list[Matrix]:
    """In the order of the graph. A weight with any use that is not understood stays in float."""
    tied = tied_table(graph)
    decoded = edit.downstream(graph, (value for value in graph.inputs if value.name == "input_ids"))

    def vocabulary_parts(rows: int) -> list[range]:
        cuts = {int(rows * share) // _SMALLEST_CUT * _SMALLEST_CUT for share in _VOCABULARY_CUTS if split_vocabulary}
        return _runs(sorted(cuts - {0} | {rows}))

    matrices = []
    for lookup in token_lookups(graph):
        table = operand(lookup, 0)
        if table.is_initializer() and edit.sole_consumer(table):
            matrices.append(Matrix(table, None, lookup, vocabulary_parts(edit.shape_of(table)[0]), True))
    vocabulary = graph.outputs[0].shape[-1] if ends_in_logits(graph) and graph.outputs[0].shape else None
    # Calibration can say nothing about a product that the logits do not depend on.
    needed = _needed_nodes(graph)
    # A router is small, and an error in it sends tokens to other experts.
    measured = set(filter(edit.is_linear, needed)) - experts.routers(graph)
    products = [node for node in graph if node in measured and min(edit.shape_of(operand(node, 1))) >= _SMALLEST_SIDE]
    for node in graph:
        if node in needed and experts.is_mixture(node):
            matrices += [_expert_matrix(node, index) for index in (experts.UP, experts.DOWN)]
        if node not in products:
            continue
        weight = operand(node, 1)
        rows = edit.shape_of(weight)[1]
        if tied is not None and node is tied.head:
            matrices.append(Matrix(weight, node, tied.lookup, vocabulary_parts(rows), True))
        elif edit.sole_consumer(weight):
            is_head = node is products[-1] and rows == vocabulary
            parts = vocabulary_parts(rows) if is_head else _runs(list(itertools.accumulate(output_sections(node))))
            matrices.append(Matrix(weight, node, None, parts, is_head, node.outputs[0] not in decoded))
    return matrices


def _expert_matrix(mixture: ir.Node, index: int) -> Matrix:
    weight = operand(mixture, index)
    count, rows, _ = edit.shape_of(weight)
    return Matrix(weight, None, None, _runs([rows * (expert + 1) for expert in range(count)]), False, mixture=mixture)


def ends_in_logits(graph: ir.Graph) -> bool:
    """If not, it ends in features, and relative squared error stands in for KL."""
    return graph.outputs[0].name == "logits"


def _needed_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Those that the graph's first output depends on."""
    needed = {graph.outputs[0].producer()}
    for node in reversed(graph):
        if node in needed:
            needed.update(node.predecessors())
    return set(filter(None, needed))


def _runs(ends: list[int]) -> list[range]:
    return [range(start, end) for start, end in itertools.pairwise([0, *ends])]
