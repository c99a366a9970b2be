"""What sample images show: the range of each activation, and the patches that each layer sees."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import track
from olivepress.graph import edit
from olivepress.graph.edit import label, operand
from olivepress.graph.feeds import Feeds
from olivepress.quantize.rounding import round_on_scales
from olivepress.runtime.ranges import open_session

_COVERED = 97
_PATCHES_PER_IMAGE, _WIDEST = 96, 8192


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


def observe(
    graph: Path, names: Iterable[str], cases: Sequence[Feeds], also: Callable[[Feeds], None]
) -> dict[str, Seen]:
    seen = {name: Seen([], []) for name in names}
    made = [name for name in seen if name not in cases[0]]
    session = open_session(onnx.load(graph, load_external_data=False), made, graph.parent)
    for case in track(cases, "Calibrating"):
        also(values := case | dict(zip(made, session.run(made, case), strict=True)))
        for name, x in values.items():
            if name in seen:
                seen[name].lows.append(float(x.min(initial=0)))
                seen[name].highs.append(float(x.max(initial=0)))
                seen[name].channel_sums += x.reshape(*x.shape[:2], -1).mean((0, 2)) if x.ndim > 1 else 0
    if broken := [name for name, own in seen.items() if not np.isfinite([own.lows, own.highs]).all()]:
        raise OlivepressError(f"The value {broken[0]} is infinite or NaN on these samples, so it cannot be quantized.")
    return seen


class PatchFeedback:
    """A grouped layer has too few inputs for each output to gain, and is rounded to the nearest."""

    def __init__(self, layers: Iterable[ir.Node]) -> None:
        self._layers = [own for own in layers if edit.attributes(own).get("group", 1) == 1]
        self._patches: dict[str, list[np.ndarray]] = {}
        self._codes: dict[tuple[str, bytes], np.ndarray] = {}
        self._rng = np.random.default_rng(0)

    def add(self, values: Feeds) -> None:
        for layer in self._layers:
            x, (_, *shape) = np.moveaxis(values[str(operand(layer, 0).name)], 1, -1), edit.shape_of(operand(layer, 1))
            if np.prod(shape) > _WIDEST:
                continue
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
