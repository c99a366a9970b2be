"""Round each layer's weights so that their errors cancel on the patches that the layer sees."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from olivepress.graph import edit
from olivepress.graph.edit import label, operand
from olivepress.methods.quantize.rounding import round_on_scales
from olivepress.runtime.sessions import Feeds

_PATCHES_PER_IMAGE, _WIDEST = 96, 8192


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
