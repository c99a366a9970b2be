"""Run a quantized graph beside its float source, and compare them after each layer."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.graph import io
from olivepress.graph.edit import label
from olivepress.graph.feeds import Feeds
from olivepress.runtime.ranges import open_session
from olivepress.runtime.sessions import numpy_type
from olivepress.trace.layers import match_layers

_PERFECT_DB = 150.0


class _Probe:
    """A graph that also gives the named values."""

    def __init__(self, model: ir.Model, names: Sequence[str], folder: Path) -> None:
        self.outputs = [str(value.name) for value in model.graph.outputs]
        self.names = list(dict.fromkeys([*names, *self.outputs]))
        self._session = open_session(ir.to_proto(model), self.names, folder)

    def run(self, feeds: Feeds) -> Feeds:
        given = {spec.name: np.asarray(feeds[spec.name], numpy_type(spec.type)) for spec in self._session.get_inputs()}
        return feeds | dict(zip(self.names, self._session.run(self.names, given), strict=True))


class GraphTrace:
    def __init__(self, source: Path, quantized: Path) -> None:
        self.source, self.quantized = io.load(source), io.load(quantized)
        self.layers = match_layers(self.source.graph, self.quantized.graph)
        wanted = [value for layer in self.layers for value in (layer.output, *layer.inputs.values())]
        names = [str(value.name) for value in wanted if not value.is_graph_input()]
        self._float = _Probe(self.source, names, source.parent)
        self._whole = _Probe(self.quantized, [str(layer.twin.name) for layer in self.layers], quantized.parent)
        self._alone = _cut_apart(self.source.graph, quantized) if self.layers else None
        self._sums = [np.zeros(5) for _ in self.layers]
        self._ranges: list[list[float]] = [[] for _ in self.layers]
        self._shapes: list[list[int]] = []

    def add(self, theirs: Feeds, ours: Feeds) -> tuple[Feeds, Feeds]:
        """Each side has its own feeds, since an earlier graph may have made them. Returns each side's outputs."""
        theirs, ours = self._float.run(theirs), self._whole.run(ours)
        alone = self._alone.run({f"float:{name}": array for name, array in theirs.items()}) if self._alone else {}
        self._shapes = self._shapes or [list(theirs[str(layer.output.name)].shape) for layer in self.layers]
        for layer, sums, ends in zip(self.layers, self._sums, self._ranges, strict=True):
            want = theirs[str(layer.output.name)].astype(np.float32)
            grid = layer.grid()
            errors = [np.square(side[str(layer.twin.name)] - want, dtype=np.float64).sum() for side in (alone, ours)]
            clipped = np.count_nonzero((want < grid[1] - grid[0] / 2) | (want > grid[2] + grid[0] / 2)) if grid else 0
            sums += np.array([np.square(want, dtype=np.float64).sum(), *errors, clipped, want.size])
            ends += [float(want.min()), float(want.max())] if want.size else []
        return {name: theirs[name] for name in self._float.outputs}, {name: ours[name] for name in self._whole.outputs}

    def rows(self) -> list[dict[str, Any]]:
        measured = zip(self.layers, self._shapes, self._ranges, self._sums, strict=True)
        return [
            {
                "layer": label(layer.source),
                "operator": layer.source.op_type,
                "fused": layer.fused,
                **dict(zip(("scheme", "scale"), layer.scheme(), strict=True)),
                "shape": shape,
                "range": [min(ends, default=0), max(ends, default=0)],
                "clipped": float(clipped / max(count, 1)),
                "snr_alone_db": _decibels(signal, alone),
                "snr_accumulated_db": _decibels(signal, accumulated),
            }
            for layer, shape, ends, (signal, alone, accumulated, clipped, count) in measured
        ]


def _cut_apart(float_graph: ir.Graph, quantized: Path) -> _Probe:
    """Every layer reads the float model's values, so that it shows its own error alone."""
    model = io.load(quantized)
    layers = match_layers(float_graph, model.graph)
    fresh: dict[str, ir.Value] = {}
    for layer in layers:
        uses = [(node, index, value) for node in layer.nodes for index, value in enumerate(node.inputs)]
        for node, index, value in uses:
            if value in layer.inputs:
                name = f"float:{layer.inputs[value].name}"
                source = fresh.setdefault(name, ir.val(name, ir.DataType.FLOAT))
                if value.dtype == ir.DataType.FLOAT16:
                    cast = ir.node("Cast", [source], {"to": value.dtype})
                    model.graph.insert_before(node, cast)
                    source = cast.outputs[0]
                    source.name = f"{name}:{len(model.graph)}"
                node.replace_input_with(index, source)
    # No layer holds control flow, and its branches would keep what they read alive after it is gone.
    for inner in [inner for graph in model.graph.subgraphs() for inner in graph]:
        inner.resize_inputs(0)
    model.graph.inputs.extend(fresh.values())
    model.graph.outputs[:] = list(dict.fromkeys(layer.twin for layer in layers))
    io.remove_unused(model, inputs_too=True)
    return _Probe(model, [], quantized.parent)


def _decibels(signal: float, noise: float) -> float:
    if not math.isfinite(noise) or not signal:
        return -_PERFECT_DB if noise else _PERFECT_DB
    return round(min(10 * math.log10(signal / noise), _PERFECT_DB), 1) if noise else _PERFECT_DB
