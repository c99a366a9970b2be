"""Quantize a graph that ends in logits: calibrate, measure, allocate, round, distil, write.

Every slow step leaves its result in a StepCache. A second size reuses the statistics, and a killed run resumes.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from olivepress.basics import memory
from olivepress.basics.errors import OlivepressError, UsageError, nearest
from olivepress.basics.files import key_of
from olivepress.basics.progress import begin, say, track
from olivepress.graph import edit
from olivepress.graph.float16 import store_as_float16
from olivepress.graph.nbits import Blocks, Format
from olivepress.interfaces.task import Calibration
from olivepress.quantize import allocation, balance, statistics
from olivepress.quantize.allocation import Menu
from olivepress.quantize.distill import distill_scales
from olivepress.quantize.matrices import Matrix, ends_in_logits, find_matrices
from olivepress.quantize.operators import unsupported_operators
from olivepress.quantize.options import QuantizeOptions
from olivepress.quantize.per_matrix import move_into_graph, part_losses, round_parts
from olivepress.quantize.program import Program, Tensors, joined, tokens_in, window_feeds
from olivepress.quantize.step_cache import StepCache
from olivepress.runtime.processors import best_device, on_heavy_device

MEASURING, ROUNDING, DISTILLING = "measuring", "rounding", "distilling"
"""Phases of a build."""
# A narrow model has more activations for each weight, and gains less from long products.
_WIDE = 1500
_WORTH_HALVING = 16384
# The nodes that later passes add, as a share of the graph file, and in bytes.
_GRAPH_GROWTH = 1.15
_GRAPH_SLACK = 8000
_CURVE_POINTS = 16
# Without calibration there is no accuracy to spare, so more bytes are allowed and speed comes second.
# Large models bear rounding better, and need less of that.
_UNCALIBRATED_HEADROOM = 0.1
_MOST_UNCALIBRATED_BYTES = 60e6


@dataclass
class Job:
    graph: ir.Graph
    graph_path: Path
    calibration: Calibration | None
    """None for effort quick."""
    cache_folder: Path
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
        message = f"Calibration cannot run the operator {unknown[0]}. Build this model with --effort quick."
        raise OlivepressError(message)
    layout = [(matrix.name, len(matrix.parts)) for matrix in matrices]
    identity = key_of(job.calibration and job.calibration.identity, options.windows, options.seed, layout)
    step_cache = StepCache(job.cache_folder / identity, best_device())
    try:
        return _quantize_matrices(job, options, matrices, menus, fixed, step_cache)
    finally:
        # The windows are excerpts of the samples, which may be private.
        if options.samples:
            step_cache.discard("windows")


def _quantize_matrices(
    job: Job, options: QuantizeOptions, matrices: list[Matrix], menus: list[Menu], fixed: int, step_cache: StepCache
) -> dict[str, Any]:
    notes: dict[str, Any] = {"effort": options.effort}
    measured: StepCache | None = None
    if job.calibration is not None:
        if "measured" in step_cache:
            say("Reusing the calibration of an earlier build")
        else:
            begin(MEASURING)
            on_heavy_device(partial(_measure, job, options, matrices, step_cache))
        measured = step_cache
        notes[balance.NOTE] = statistics.balance_neurons(step_cache, matrices)
        notes |= {"calibration": job.calibration.description, "tokens": int(step_cache["measured"]["tokens"])}
    begin(ROUNDING)
    losses = [
        menu.losses(part_losses(matrix, index, menu, measured, step_cache.device))
        for index, (matrix, menu) in enumerate(zip(track(matrices, "Trying each format"), menus, strict=True))
    ]
    allocation.tie_experts(matrices, menus, losses)
    chosen = _choose(menus, losses, fixed, options)
    chosen = [chosen[index - matrix.is_second_of_mixture] for index, matrix in enumerate(matrices)]
    formats = [[menu.formats[index] for index in menu.plans[plan]] for menu, plan in zip(menus, chosen, strict=True)]
    rounded: dict[Matrix, list[Blocks]] = {}
    distils = options.effort == "best" and ends_in_logits(job.graph)
    for index, matrix in enumerate(track(matrices, "Rounding")):
        rounded[matrix] = round_parts(matrix, index, formats[index], measured, step_cache.device)
        if not distils and (matrix.is_second_of_mixture or not matrix.mixture):
            move_into_graph(rounded)
    if distils:
        begin(DISTILLING)
        windows = _windows(job, options, step_cache)
        notes["distillation"] = on_heavy_device(
            lambda device: distill_scales(
                Program(job.graph, matrices, device), rounded, windows, options.windows[1], step_cache.on(device)
            )
        )
        move_into_graph(rounded)
    notes["matrices"] = list(map(_describe, matrices, formats, strict=True))
    if measured is not None:
        notes["predicted_kl"] = float(allocation.total(losses, chosen))
        notes["curve"] = _curve(menus, losses, fixed)
    return notes


def _measure(
    job: Job, options: QuantizeOptions, matrices: list[Matrix], step_cache: StepCache, device: torch.device
) -> None:
    windows = _windows(job, options, step_cache)
    at_once = 2 if np.median([matrix.columns for matrix in matrices]) > _WIDE else 1
    groups = itertools.batched(windows[: options.windows[0]], at_once, strict=False)
    batches = [batch for group in groups for batch in joined(group)]
    statistics.measure(Program(job.graph, matrices, device), matrices, batches, step_cache.on(device))
    step_cache["measured"] = {"tokens": torch.tensor(sum(map(tokens_in, windows)))}
    memory.release()


def _selected(matrices: list[Matrix], options: QuantizeOptions) -> list[Matrix]:
    names = [matrix.name for matrix in matrices]
    for pattern in options.exclude:
        if not any(pattern in name for name in names):
            raise UsageError(f"exclude: no weight has {pattern!r} in its name. {nearest(pattern, names)}"[:400])
    excluded = [matrix for matrix in matrices if any(pattern in matrix.name for pattern in options.exclude)]
    spared = {matrix.mixture or matrix for matrix in excluded}
    wanted = [matrix for matrix in matrices if (matrix.mixture or matrix) not in spared]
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


def _windows(job: Job, options: QuantizeOptions, step_cache: StepCache) -> list[Tensors]:
    """The graph's inputs for each window."""
    if "windows" not in step_cache:
        assert job.calibration is not None
        drawn = enumerate(job.calibration.windows(max(options.windows), options.seed))
        step_cache["windows"] = {f"{index}.{name}": window[name] for index, window in drawn for name in window}
    windows: dict[int, Tensors] = {}
    for key, tensor in step_cache["windows"].items():
        index, name = key.split(".")
        windows.setdefault(int(index), {})[name] = tensor
    return [window_feeds(job.graph, window, job.head_size) for _, window in sorted(windows.items())]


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
        by_matrix = [(menu.size[plan], loss[plan]) for menu, loss, plan in zip(menus, losses, chosen, strict=True)]
        size, loss = np.sum(by_matrix, 0)
        points.append((round((size + fixed) / 1e6, 2), float(f"{loss:.3g}")))
    return points
