"""Images to calibrate on: the user's, or seeded pictures with the statistics of photographs."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from olivepress.basics.errors import UsageError
from olivepress.basics.samples import Example, read_examples
from olivepress.graph import io
from olivepress.graph.feeds import Feeds
from olivepress.tasks.image.model import Preprocessing
from olivepress.tasks.vision import pictures

SIDE = 320


def scene(seed: int) -> Image.Image:
    """In turn: overlapping textured shapes of every size, three times, and then one of the plainer pictures."""
    if seed % 4 == 3:
        return pictures.picture(seed - seed % 4 + (0, 3, 1, 3)[seed // 4 % 4], (SIDE, SIDE))
    rng = np.random.default_rng(seed)
    palette = (rng.uniform(0, 255, (6, 1)) + rng.normal(0, rng.uniform(10, 70), (6, 3))).clip(0, 255)
    image = _texture(rng, palette)
    for radius in np.sort(SIDE / 2 * rng.uniform(0.02, 1, rng.integers(4, 60)) ** 2 + 3)[::-1].tolist():
        x, y = (rng.random(2) * SIDE).tolist()
        turns = np.linspace(0, 2 * np.pi, rng.choice([4, 5, 9, 40]))
        reach = radius * rng.uniform(0.4, 1.6, 2)
        turns += rng.random() * np.pi
        corners = np.column_stack([x + reach[0] * np.cos(turns), y + reach[1] * np.sin(turns)])
        mask = Image.new("L", image.size)
        ImageDraw.Draw(mask).polygon(corners.ravel().tolist(), 255)
        image.paste(_texture(rng, palette), mask=mask)
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 2)))


def _texture(rng: np.random.Generator, palette: np.ndarray) -> Image.Image:
    """A blend of two colours by noise of some grain, which may repeat."""
    grain = rng.integers(256, size=(2 ** rng.integers(1, 8, 2)).tolist(), dtype=np.uint8)
    tile = grain[: rng.choice([2, 3, 128]), : rng.choice([2, 3, 128])]
    repeated = np.tile(tile, grain.shape)[: len(grain), : grain.shape[1]]
    blend = Image.fromarray(repeated).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    first, second = (Image.new("RGB", blend.size, tuple(rgb)) for rgb in rng.choice(palette, 2).astype(int).tolist())
    return Image.composite(first, second, blend)


def require_images(examples: Sequence[Example]) -> Sequence[Example]:
    if not all(example.image for example in examples):
        raise UsageError('This model takes images, so each sample needs an "image".')
    return examples


def image_feeds(graph: Path, count: int, samples: Path | None) -> list[Feeds]:
    """For a graph that has its settings beside it."""
    preprocessing = Preprocessing.of(graph.parent)
    name = str(io.load(graph).graph.inputs[0].name)
    if samples is None:
        return [{name: preprocessing.pixels(scene(seed))[None]} for seed in range(count)]
    examples = require_images(read_examples(samples))
    chosen = random.Random(0).sample(examples, min(count, len(examples)))
    return [{name: preprocessing.read(Path(str(example.image)))[None]} for example in chosen]
