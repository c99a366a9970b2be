"""Even out a gated MLP's neurons. One that matters is made quieter, and the weights that read it larger.

The model is unchanged. Those weights are then rounded more finely, and a loud neuron no longer coarsens the 8-bit
inputs of its whole block.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from olivepress.graph import edit
from olivepress.graph.nbits import Format
from olivepress.quantize.grid import round_to_nearest
from olivepress.quantize.matrices import Matrix, find_matrices

_STRENGTHS = (0, 0.05, 0.1, 0.15, 0.2, 0.25)
_USUAL_STRENGTH = 0.15
_TRIAL_FORMAT = Format(4, 128)
_WEIGHTS_SAMPLED = 1 << 17
_PRIOR = 0.5
_LEAST, _MOST = 0.5, 16
NOTE = "neuron_factors"
"""In the pass's notes. By the reading matrix, a letter for each neuron: `e` is 1, and four letters on is twice that."""
_ONE = ord("e")
_STEPS = 4


def gated_pairs(matrices: Sequence[Matrix]) -> dict[Matrix, tuple[Matrix, slice]]:
    """For each matrix that reads such neurons, the matrix and the rows that they are proportional to."""
    made_by: dict[ir.Value | None, tuple[Matrix, slice]] = {}
    for matrix in matrices:
        if matrix.product and not matrix.is_vocabulary:
            output = matrix.product.outputs[0]
            made_by[output] = matrix, slice(0, matrix.rows)
            split = edit.sole_consumer(output)
            if split and split.op_type == "Split" and len(split.outputs) == len(matrix.parts):
                made_by |= {
                    value: (matrix, slice(part.start, part.stop))
                    for value, part in zip(split.outputs, matrix.parts, strict=True)
                }
    pairs: dict[Matrix, tuple[Matrix, slice]] = {}
    for matrix in matrices:
        gate = matrix.product and edit.operand(matrix.product, 0).producer()
        if gate and gate.op_type == "Mul" and edit.sole_consumer(gate.outputs[0]):
            for value in filter(None, gate.inputs):
                if value in made_by and edit.sole_consumer(value) and gate.inputs.count(value) == 1:
                    source, rows = made_by[value]
                    pairs |= {matrix: (source, rows)} if rows.stop - rows.start == matrix.columns else {}
    return pairs


def factors(loudness: Tensor, energy: Tensor, strength: float = _USUAL_STRENGTH) -> Tensor:
    """For each column, from the weighted mean square of its input and that of its weights."""
    ratio = _cost(loudness) / (energy + 0.01 * energy.mean() + 1e-30)
    return (ratio / ratio.median()).pow(strength).nan_to_num(1).clamp(_LEAST, _MOST)


def _cost(loudness: Tensor) -> Tensor:
    return loudness + _PRIOR * loudness.median() + 1e-30


def best_factors(weight: Tensor, loudness: Tensor) -> Tensor:
    """One large weight coarsens its whole block, so the strength is found by really rounding some rows."""
    energy = weight.square().sum(0)
    rows = weight[:: max(1, weight.numel() // _WEIGHTS_SAMPLED)].contiguous()

    def loss(tried: Tensor) -> float:
        return float(round_to_nearest(rows * tried, _TRIAL_FORMAT, _cost(loudness) / tried**2)[1].sum())

    return min((factors(loudness, energy, strength) for strength in _STRENGTHS), key=loss)


def as_text(column_factors: Tensor) -> str:
    return bytes((column_factors.log2() * _STEPS + _ONE).round().int().tolist()).decode()


def apply(matrices: Sequence[Matrix], note: Mapping[str, str], device: torch.device) -> None:
    """From now on, the matrices are read with these factors."""
    for reader, (source, rows) in gated_pairs(matrices).items():
        if reader.name in note:
            steps = torch.tensor(list(note[reader.name].encode()), device=device)
            reader.column_factors = 2 ** ((steps - _ONE) / _STEPS)
            if source.row_factors is None:
                source.row_factors = torch.ones(source.rows, device=device)
            source.row_factors[rows] = 1 / reader.column_factors


def apply_to_graph(graph: ir.Graph, note: Mapping[str, str]) -> None:
    """Give a float graph the neurons of its quantized form."""
    matrices = find_matrices(graph)
    apply(matrices, note, torch.device("cpu"))
    for matrix in matrices:
        if matrix.column_factors is not None:
            edit.transform(matrix.weight, partial(np.multiply, matrix.column_factors[:, None].numpy()))
        if matrix.row_factors is not None:
            edit.transform(matrix.weight, partial(np.multiply, matrix.row_factors.numpy()))
