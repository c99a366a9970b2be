"""Quantize a graph that ends in logits: calibrate, measure, allocate, round, distil, write.

Every slow step leaves its result on a shelf. A second size reuses the statistics, and a killed run resumes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
import torch

from olivepress.basics.errors import OlivepressError, UsageError, nearest
from olivepress.basics.files import key_of
from olivepress.basics.progress import say, track
from olivepress.graph import edit
from olivepress.graph.float16 import store_as_float16
from olivepress.graph.nbits import Blocks, Format
from olivepress.graph.nbits_nodes import replace_with_blocks
from olivepress.methods.quantize import allocation, statistics
from olivepress.methods.quantize.allocation import Menu
from olivepress.methods.quantize.distill import distill_scales
from olivepress.methods.quantize.grid import round_to_nearest
from olivepress.methods.quantize.matrices import Matrix, ends_in_logits, find_matrices
from olivepress.methods.quantize.options import QuantizeOptions
from olivepress.methods.quantize.program import (
    Program,
    Tensors,
    best_device,
    joined,
    tokens_in,
    unsupported_operators,
    window_feeds,
)
from olivepress.methods.quantize.rounding import round_matrix
from olivepress.methods.quantize.shelf import Shelf

_WINDOWS_PER_BATCH = 2
_WORTH_HALVING = 16384
# The nodes that later passes add, as a share of the graph file, and in bytes.
_GRAPH_GROWTH, _GRAPH_SLACK = 1.15, 8000
_CURVE_POINTS = 16
# Without calibration there is no accuracy to spare, so more bytes are allowed and speed comes second.
# Large models bear rounding better, and need less of that.
_UNCALIBRATED_HEADROOM, _MOST_UNCALIBRATED_BYTES = 0.1, 60e6


class Calibration(Protocol):
    description: str
    identity: str
    """Changes whenever the windows would."""

    def windows(self, count: int, seed: int) -> list[Tensors]:
        """Up to `count` batches of one, in an order that makes any first few a fair sample."""


@dataclass
class Job:
    graph: ir.Graph
    graph_path: Path
    calibration: Calibration
    shelves: Path
    """For this graph alone."""
    head_size: int = 0
    """Where the graph leaves it open."""
    reserve: int = 0
    """Bytes that later passes add."""


@torch.no_grad()
def quantize(job: Job, options: QuantizeOptions) -> dict[str, Any]:
    """Edits `job.graph`. Returns notes for the manifest and the report."""
    matrices = _selected(find_matrices(job.graph, options.split_vocabulary), options)
    menus = [allocation.menu_for(matrix, options) for matrix in matrices]
    fixed = _shrink_the_rest(job, matrices) + job.reserve + round(options.other_graphs_size * 1e6)
    _require_fit(allocation.smallest_size(menus) + fixed, options.max_size)

    if options.effort != "quick" and (unknown := unsupported_operators(job.graph)):
        raise OlivepressError(
            f"Calibration cannot run the operator {unknown[0]}. Build this model with --effort quick."
        )
    layout = [(matrix.name, len(matrix.parts)) for matrix in matrices]
    shelf = Shelf(job.shelves / key_of(job.calibration.identity, options.windows, options.seed, layout), best_device())
    try:
        return _quantize_matrices(job, options, matrices, menus, fixed, shelf)
    finally:
        # The windows are excerpts of the samples, which may be private.
        if options.samples:
            shelf.discard("windows")


def _quantize_matrices(
    job: Job, options: QuantizeOptions, matrices: list[Matrix], menus: list[Menu], fixed: int, shelf: Shelf
) -> dict[str, Any]:
    notes: dict[str, Any] = {"effort": options.effort}
    measured: Shelf | None = None
    if options.effort != "quick":
        program = Program(job.graph, matrices, shelf.device)
        if "measured" in shelf:
            say("Reusing the calibration of an earlier build")
        else:
            windows = _windows(job, options, shelf)
            starts = range(0, len(first := windows[: options.windows[0]]), _WINDOWS_PER_BATCH)
            batches = [batch for at in starts for batch in joined(first[at : at + _WINDOWS_PER_BATCH])]
            statistics.measure(program, matrices, batches, shelf)
            shelf["measured"] = {"tokens": torch.tensor(sum(map(tokens_in, windows)))}
        measured = shelf
        notes |= {"calibration": job.calibration.description, "tokens": int(shelf["measured"]["tokens"])}
    losses = [
        menu.losses(_part_losses(matrix, index, menu, measured, shelf.device))
        for index, (matrix, menu) in enumerate(zip(track(matrices, "Trying each format"), menus, strict=True))
    ]
    chosen = _choose(menus, losses, fixed, options)
    formats = [[menu.formats[at] for at in menu.plans[plan]] for menu, plan in zip(menus, chosen, strict=True)]
    rounded = {
        matrix: _round(matrix, index, formats[index], measured, shelf.device)
        for index, matrix in enumerate(track(matrices, "Rounding"))
    }
    if options.effort == "best" and ends_in_logits(job.graph):
        notes["distillation"] = distill_scales(
            program, rounded, _windows(job, options, shelf), options.windows[1], shelf
        )
    notes["matrices"] = [_describe(matrix, own) for matrix, own in zip(matrices, formats, strict=True)]
    if measured is not None:
        notes["predicted_kl"] = float(sum(loss[plan] for loss, plan in zip(losses, chosen, strict=True)))
        notes["curve"] = _curve(menus, losses, fixed)
    for matrix in matrices:
        replace_with_blocks(matrix.name, rounded.pop(matrix), matrix.columns, matrix.product, matrix.lookup)
    return notes


def _selected(matrices: list[Matrix], options: QuantizeOptions) -> list[Matrix]:
    names = [matrix.name for matrix in matrices]
    for pattern in options.exclude:
        if not any(pattern in name for name in names):
            raise UsageError(f"exclude: no weight has {pattern!r} in its name. {nearest(pattern, names)}"[:400])
    wanted = [matrix for matrix in matrices if not any(pattern in matrix.name for pattern in options.exclude)]
    selected = [matrix for matrix in wanted if allocation.formats_for(matrix, options)]
    if not selected:
        raise OlivepressError("The graph has no weights left to quantize.")
    return selected


def _shrink_the_rest(job: Job, matrices: Sequence[Matrix]) -> int:
    """Store large leftovers, such as position tables, in float16. Returns the bytes of all but the matrices."""
    quantized = {matrix.weight for matrix in matrices}

    def others() -> list[ir.Value]:
        return [value for value in job.graph.initializers.values() if value not in quantized and value.uses()]

    for value in others():
        tensor = edit.tensor_of(value)
        if tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) > 1 and tensor.size >= _WORTH_HALVING:
            store_as_float16(job.graph, value)
    inner = [value for graph in job.graph.subgraphs() for value in graph.initializers.values()]
    graph_bytes = job.graph_path.stat().st_size * _GRAPH_GROWTH + _GRAPH_SLACK
    return int(graph_bytes + sum(edit.tensor_of(value).nbytes for value in others() + inner))


def _require_fit(smallest: int, max_size: float | None) -> None:
    if max_size is not None and max_size * 1e6 < smallest:
        needed = np.ceil(smallest / 1e4) / 100
        raise OlivepressError(f"This model cannot fit in {max_size:g} MB. The smallest possible size is {needed:g} MB.")


def _choose(menus: Sequence[Menu], losses: Sequence[np.ndarray], fixed: int, options: QuantizeOptions) -> list[int]:
    if options.max_size is not None:
        return allocation.within_size(menus, losses, options.max_size * 1e6 - fixed)
    if options.effort == "quick":
        smallest = allocation.smallest_size(menus)
        extra = min(_UNCALIBRATED_HEADROOM * smallest, _MOST_UNCALIBRATED_BYTES)
        return allocation.within_size(menus, losses, (1 + options.headroom) * smallest + extra)
    return allocation.within_headroom(menus, losses, options.headroom, options.enough_kl)


def _windows(job: Job, options: QuantizeOptions, shelf: Shelf) -> list[Tensors]:
    """The graph's inputs for each window."""
    if "windows" not in shelf:
        made = job.calibration.windows(max(options.windows), options.seed)
        shelf["windows"] = {f"{at}.{name}": x for at, window in enumerate(made) for name, x in window.items()}
    given: dict[int, Tensors] = {}
    for key, x in shelf["windows"].items():
        at, name = key.split(".")
        given.setdefault(int(at), {})[name] = x
    return [window_feeds(job.graph, window, job.head_size) for _, window in sorted(given.items())]


def _part_losses(matrix: Matrix, index: int, menu: Menu, shelf: Shelf | None, device: torch.device) -> np.ndarray:
    key = f"losses-{index}-{key_of(list(map(repr, menu.formats)))}"
    if shelf is not None and key in shelf:
        return shelf[key]["losses"].cpu().numpy()
    known = [None] * len(matrix.parts) if shelf is None else statistics.read_sensitivity(shelf, matrix, index)
    parts = zip(matrix.read_parts(device), known, strict=True)
    losses = torch.stack([allocation.measure_losses(weight, menu.formats, own) for weight, own in parts])
    if shelf is not None:
        shelf[key] = {"losses": losses}
    return losses.cpu().numpy()


def _round(
    matrix: Matrix, index: int, formats: list[Format], shelf: Shelf | None, device: torch.device
) -> list[Blocks]:
    if shelf is None:
        parts = zip(matrix.read_parts(device), formats, strict=True)
        return [round_to_nearest(weight.contiguous(), fmt, torch.ones_like(weight[0]))[0] for weight, fmt in parts]
    keys = [f"rounded-{index}-{part}-{key_of(repr(fmt))}" for part, fmt in enumerate(formats)]
    if not all(key in shelf for key in keys):
        known = statistics.read_sensitivity(shelf, matrix, index)
        for key, weight, fmt, own in zip(keys, matrix.read_parts(device), formats, known, strict=True):
            if key not in shelf:
                blocks = round_matrix(weight, fmt, own)
                shelf[key] = {name: torch.from_numpy(getattr(blocks, name)) for name in ("codes", "scales", "zeros")}
    return [
        Blocks(fmt, **{name: x.cpu().numpy() for name, x in shelf[key].items()})
        for key, fmt in zip(keys, formats, strict=True)
    ]


def _describe(matrix: Matrix, formats: list[Format]) -> dict[str, Any]:
    size = sum(fmt.row_bytes(matrix.columns) * len(part) for fmt, part in zip(formats, matrix.parts, strict=True))
    return {
        "name": matrix.name,
        "shape": [matrix.rows, matrix.columns],
        "formats": list(dict.fromkeys(map(str, formats))),
        "bits_per_weight": round(8 * size / (matrix.rows * matrix.columns), 2),
    }


def _curve(menus: Sequence[Menu], losses: Sequence[np.ndarray], fixed: int) -> list[tuple[float, float]]:
    """MB against predicted KL, over the sizes worth having."""
    points = []
    for ratio in np.linspace(1.02, 1.5, _CURVE_POINTS):
        chosen = allocation.within_size(menus, losses, ratio * allocation.smallest_size(menus))
        size, loss = np.sum([(m.size[plan], own[plan]) for m, own, plan in zip(menus, losses, chosen, strict=True)], 0)
        points.append((round((size + fixed) / 1e6, 2), float(f"{loss:.3g}")))
    return points
