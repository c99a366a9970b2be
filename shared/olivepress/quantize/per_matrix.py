"""The steps that take one matrix at a time. With a StepCache they are calibrated, and keep their results."""

import numpy as np
import torch

from olivepress.basics.files import key_of
from olivepress.graph.experts import replace_experts
from olivepress.graph.nbits import Blocks, Format, pack, replace_with_blocks, unpack
from olivepress.quantize import allocation, statistics
from olivepress.quantize.allocation import Menu
from olivepress.quantize.grid import round_to_nearest
from olivepress.quantize.matrices import Matrix
from olivepress.quantize.rounding import round_matrix
from olivepress.quantize.step_cache import StepCache


def part_losses(
    matrix: Matrix, index: int, menu: Menu, step_cache: StepCache | None, device: torch.device
) -> np.ndarray:
    key = f"losses-{index}-{key_of(list(map(repr, menu.formats)))}"
    if step_cache is not None and key in step_cache:
        return step_cache[key]["losses"].cpu().numpy()
    known = [None] * len(matrix.parts) if step_cache is None else statistics.read_sensitivity(step_cache, matrix, index)
    parts = zip(matrix.read_parts(device), known, strict=True)
    losses = torch.stack([allocation.measure_losses(part, menu.formats, sensitivity) for part, sensitivity in parts])
    if step_cache is not None:
        step_cache[key] = {"losses": losses}
    return losses.cpu().numpy()


def round_parts(
    matrix: Matrix, index: int, formats: list[Format], step_cache: StepCache | None, device: torch.device
) -> list[Blocks]:
    if step_cache is None:
        parts = zip(matrix.read_parts(device), formats, strict=True)
        return [round_to_nearest(weight, fmt, torch.ones_like(weight[0]))[0] for weight, fmt in parts]
    keys = [f"rounded-{index}-{part}-{key_of(repr(fmt))}" for part, fmt in enumerate(formats)]
    if not all(key in step_cache for key in keys):
        known = statistics.read_sensitivity(step_cache, matrix, index)
        for key, weight, fmt, sensitivity in zip(keys, matrix.read_parts(device), formats, known, strict=True):
            if key not in step_cache:
                blocks = round_matrix(weight, fmt, sensitivity)
                fields = {"codes": pack(blocks.codes, fmt.bits), "scales": blocks.scales, "zeros": blocks.zeros}
                step_cache[key] = {name: torch.from_numpy(data) for name, data in fields.items()}
    saved = ({name: tensor.cpu().numpy() for name, tensor in step_cache[key].items()} for key in keys)
    return [
        Blocks(fmt, unpack(fields["codes"], fmt.bits), fields["scales"], fields["zeros"])
        for fmt, fields in zip(formats, saved, strict=True)
    ]


def move_into_graph(rounded: dict[Matrix, list[Blocks]]) -> None:
    """Empties `rounded`. In the graph, codes take half the memory."""
    matrices = list(rounded)
    for index, matrix in enumerate(matrices):
        if matrix.mixture is None:
            replace_with_blocks(matrix.name, rounded.pop(matrix), matrix.columns, matrix.product, matrix.lookup)
        elif matrix.is_second_of_mixture:
            replace_experts(matrix.mixture, rounded.pop(matrices[index - 1]), rounded.pop(matrix))
