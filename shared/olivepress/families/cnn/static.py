"""Quantize a convolutional network to static int8."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from olivepress.basics.errors import CheckFailed, OlivepressError, UsageError, nearest
from olivepress.basics.progress import track
from olivepress.families.cnn import static_int8
from olivepress.families.cnn.passes import StaticOptions
from olivepress.families.cnn.prepare import is_standard
from olivepress.families.cnn.static_int8 import Grid, StaticInt8
from olivepress.graph import edit, io
from olivepress.graph.edit import clamp_bounds, label, operand
from olivepress.graph.feeds import Feeds
from olivepress.quantize.rounding import round_on_scales
from olivepress.runtime.ranges import open_session, value_types
from olivepress.search.smooth import search_graph
from olivepress.tasks.image.samples import image_feeds

_SEARCHED_CASES = 16
# On drawn pictures, a classifier's KL can be ten times what it is on photographs.
_ENOUGH_KL = 0.15
_ENOUGH_ERROR = 0.02
_COVERED = 97
_PATCHES_PER_IMAGE = 96
_WIDEST = 8192


def write_static(path: Path, folder: Path, options: StaticOptions) -> dict[str, Any]:
    model = io.load(path)
    cases = image_feeds(path, options.cases, Path(options.samples) if options.samples else None)
    notes = quantize_static(model, path, cases, options)
    io.save(model, folder / io.GRAPH_FILE)
    return notes | {"calibration": "samples" if options.samples else "built-in pictures"}


def quantize_static(model: ir.Model, path: Path, cases: Sequence[Feeds], options: StaticOptions) -> dict[str, Any]:
    """Edits the model, which is the one at `path`. Returns notes."""
    graph = model.graph
    floats = {name for name, dtype in value_types(model).items() if dtype == ir.DataType.FLOAT}
    varying = {str(value.name) for value in edit.varying_values(graph)} & floats
    able = [node for node in graph if static_int8.can_quantize(node, varying)]
    asked = _asked(able, options)
    nodes = [node for node in able if asked.get(label(node)) != "float"]
    layers = {label(node) for node in nodes if is_standard(node)}
    if not layers:
        raise OlivepressError("Nothing would be quantized: the graph has no float32 Conv or linear layer left.")
    names = set(map(label, nodes))
    per_channel = {name for name in names if asked.get(name, options.weights) == "per_channel"}
    scheme = _calibrated(nodes, per_channel, path, cases)

    # The search may raise a per-tensor layer to per-channel, unless the config chose for that layer.
    finer = replace(scheme, nodes=layers - per_channel - set(asked), per_channel=names)
    limits = replace(options.limits(), fixed=set(asked))
    if options.enough_kl is None:
        limits.enough = _ENOUGH_KL if graph.outputs[0].name == "logits" else _ENOUGH_ERROR
    searched = list(cases[:_SEARCHED_CASES])
    choices, choice, notes = search_graph(model, scheme, searched, limits, options.workers, options.scheduler, finer)
    if failure := notes.pop("failure"):
        raise CheckFailed(f"Static int8 does not work for this model: {failure}.")

    raised = notes.pop("nodes_in_blocks")
    lowered = names - set(notes["nodes_to_exclude"])
    untouched = [node for node in graph if node.outputs[0].name in varying and label(node) not in lowered]
    choices.apply(model, choice)
    fused = static_int8.fuse(graph)
    io.remove_unused(model)
    by_channel = per_channel.union(raised)
    schemes = ("per_channel" if name in by_channel else "per_tensor" for name in sorted(layers & lowered))
    return notes | {
        "fused": dict(fused),
        "layers": dict(Counter(schemes)),
        "raised_to_per_channel": raised,
        "left_in_float": {label(node): node.op_type for node in untouched if node.graph is not None},
    }


def _calibrated(nodes: Sequence[ir.Node], per_channel: set[str], path: Path, cases: Sequence[Feeds]) -> StaticInt8:
    homes = {value: _measured_at(value) for node in nodes for value in (*static_int8.data_inputs(node), *node.outputs)}
    layers = [node for node in nodes if is_standard(node)]
    feedback = PatchFeedback(layers)
    inputs = {label(node): str(operand(node, 0).name) for node in layers}
    seen = _observe(path, [*(str(home.name) for home in homes.values()), *inputs.values()], cases, feedback)
    exact = {node.outputs[0] for node in layers if node.op_type == "Gemm" and node.outputs[0].is_graph_output()}
    grids = {str(value.name): _grid(home, seen) for value, home in homes.items() if value not in exact}
    means = {layer: seen[name].channel_means for layer, name in inputs.items()}
    return StaticInt8(grids, set(map(label, nodes)), per_channel, means, feedback.round)


def _asked(nodes: Sequence[ir.Node], options: StaticOptions) -> dict[str, str]:
    """A whole name wins over a part of one, and a later entry over an earlier."""
    names = list(map(label, nodes))
    asked: dict[str, str] = {}
    for pattern, scheme in options.layers.items():
        matches = [pattern] if pattern in names else [name for name in names if pattern in name]
        if not matches:
            raise UsageError(f"layers: no layer has {pattern!r} in its name. {nearest(pattern, names)}"[:400])
        asked |= dict.fromkeys(matches, scheme)
    return asked | {name: scheme for name, scheme in options.layers.items() if name in names}


def _measured_at(value: ir.Value) -> ir.Value:
    """The value whose grid this one shares: that before an operator that only moves numbers, or that after a ReLU."""
    while (producer := value.producer()) is not None and producer.op_type in static_int8.MOVING:
        value = operand(producer, 0)
    after = edit.sole_consumer(value)
    return after.outputs[0] if after is not None and producer is not None and clamp_bounds(after) else value


def _grid(value: ir.Value, seen: Mapping[str, Seen]) -> Grid:
    record = seen[str(value.name)]
    if value.is_graph_input():
        return Grid.over(min(record.lows), max(record.highs))
    low, high = record.bounds()
    add = edit.sole_consumer(value)
    if add is not None and add.op_type == "Add" and clamp_bounds(edit.sole_consumer(add.outputs[0])):
        # What the other term cannot lift above zero, the ReLU after the sum drops anyway.
        other = seen.get(str(_measured_at(operand(add, int(add.inputs[0] is value))).name))
        low = low if other is None else max(low, -other.bounds()[1])
    return Grid.over(low, min(high, (clamp_bounds(value.producer()) or (0, high))[1]))


@dataclass
class Seen:
    """What one value held."""

    lows: list[float]
    highs: list[float]
    channel_sums: np.ndarray | float = 0.0

    @property
    def channel_means(self) -> np.ndarray:
        return np.asarray(self.channel_sums) / len(self.lows)

    def bounds(self) -> tuple[float, float]:
        """Those that nearly every image stays within."""
        return float(np.percentile(self.lows, 100 - _COVERED)), float(np.percentile(self.highs, _COVERED))


def _observe(graph: Path, names: Iterable[str], cases: Sequence[Feeds], feedback: PatchFeedback) -> dict[str, Seen]:
    seen = {name: Seen([], []) for name in names}
    computed = [name for name in seen if name not in cases[0]]
    session = open_session(onnx.load(graph, load_external_data=False), computed, graph.parent)
    for case in track(cases, "Calibrating"):
        values = case | dict(zip(computed, session.run(computed, case), strict=True))
        feedback.add(values)
        for name, record in seen.items():
            x = values[name]
            record.lows.append(float(x.min(initial=0)))
            record.highs.append(float(x.max(initial=0)))
            record.channel_sums += x.reshape(*x.shape[:2], -1).mean((0, 2)) if x.ndim > 1 else 0
    if broken := [name for name, record in seen.items() if not np.isfinite([record.lows, record.highs]).all()]:
        raise OlivepressError(f"The value {broken[0]} is infinite or NaN on these samples, so it cannot be quantized.")
    return seen


class PatchFeedback:
    """A grouped layer has too few inputs for each output to gain, and is rounded to the nearest."""

    def __init__(self, layers: Iterable[ir.Node]) -> None:
        self._layers = [layer for layer in layers if edit.attributes(layer).get("group", 1) == 1]
        self._patches: dict[str, list[np.ndarray]] = {}
        self._codes: dict[tuple[str, bytes], np.ndarray] = {}
        self._rng = np.random.default_rng(0)

    def add(self, values: Feeds) -> None:
        for layer in self._layers:
            _, *shape = edit.shape_of(operand(layer, 1))
            if np.prod(shape) > _WIDEST:
                continue
            x = np.moveaxis(values[str(operand(layer, 0).name)], 1, -1)
            steps = edit.attributes(layer).get("dilations", [1] * len(shape[1:]))
            spans = [(size - 1) * step + 1 for size, step in zip(shape[1:], steps, strict=True)]
            padded = np.pad(x, [(0, 0), *((span // 2,) * 2 for span in spans), (0, 0)])
            windows: Any = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(1, x.ndim - 1)))
            places = windows.shape[: x.ndim - 1]
            chosen = np.unravel_index(self._rng.permutation(np.prod(places))[:_PATCHES_PER_IMAGE], places)
            patches = windows[chosen][(..., *(slice(None, None, step) for step in steps))]
            self._patches.setdefault(label(layer), []).append(np.moveaxis(patches, 1, -1).reshape(len(patches), -1))

    def round(self, name: str, rows: np.ndarray, scales: np.ndarray) -> np.ndarray:
        if name not in self._patches:
            return np.rint(rows / scales[:, None])
        if (key := (name, scales.tobytes())) not in self._codes:
            seen = torch.from_numpy(np.concatenate(self._patches[name]))
            covariance = seen.T @ seen + 1e-20 * torch.eye(seen.shape[1])
            self._codes[key] = round_on_scales(torch.tensor(rows), torch.tensor(scales), covariance).numpy()
        return self._codes[key]
