"""The grid of each activation, from what it holds on sample images."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.examples import Example, read_examples
from olivepress.basics.progress import track
from olivepress.graph import io
from olivepress.methods.image.pictures import scene
from olivepress.methods.ranges import open_session
from olivepress.runtime.classifier import Preprocessing
from olivepress.runtime.sessions import Feeds

_COVERED = 97


def require_images(examples: Sequence[Example]) -> Sequence[Example]:
    if not all(example.image for example in examples):
        raise UsageError('This model takes images, so each sample needs an "image".')
    return examples


def image_feeds(graph: Path, count: int, samples: Path | None) -> list[Feeds]:
    """For a graph that has its settings beside it."""
    preprocessing, name = Preprocessing.of(graph.parent), str(io.load(graph).graph.inputs[0].name)
    if samples is None:
        return [{name: preprocessing.pixels(scene(seed))[None]} for seed in range(count)]
    examples = require_images(read_examples(samples))
    return [
        {name: preprocessing.read(Path(str(own.image)))[None]}
        for own in random.Random(0).sample(examples, min(count, len(examples)))
    ]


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
