"""Seeded pictures of many kinds, so that neither calibration nor the checks need a data set."""

import colorsys
import string

import numpy as np
from matplotlib import cbook
from PIL import Image, ImageDraw, ImageFont

PROMPTS = ("Describe this image.", "What colours do you see?", "Read out any text.", "What is in the middle?")
# Calibration counts up from its seed, and never gets here.
HELD_OUT_SEED = 10**9


def picture(seed: int, size: tuple[int, int]) -> Image.Image:
    """In turn: shapes on clouds, a page, a chart, a photograph."""
    rng = np.random.default_rng(seed)
    return (_shapes, _page, _chart, _photograph)[seed % 4](rng, size)


def _colour(rng: np.random.Generator) -> tuple[int, ...]:
    return tuple(int(255 * part) for part in colorsys.hsv_to_rgb(rng.random(), *rng.uniform(0.4, 1, 2)))


def _shapes(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """The clouds have detail at every scale, as photographs do."""
    noise = (rng.integers(256, size=(2**octave, 2**octave, 3), dtype=np.uint8) for octave in range(1, 9))
    layers = [Image.fromarray(pixels).resize(size) for pixels in noise]
    clouds = np.average(np.array(layers), 0, 0.6 ** np.arange(len(layers)))
    image = Image.fromarray(clouds.astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(2, 7)):
        centre = (rng.random(2) * size).tolist()
        draw.regular_polygon((*centre, min(size) * rng.uniform(0.1, 0.3)), int(rng.integers(3, 12)), 0, _colour(rng))
    return image


def _page(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    paper, ink = ("white", "black") if rng.random() < 0.7 else ("black", "lightgreen")
    image = Image.new("RGB", size, paper)
    draw = ImageDraw.Draw(image)
    height = int(rng.integers(12, 30))
    words = " ".join((*PROMPTS, string.digits, "Total Price Date Name 12.50 2031 Page")).split()
    for top in range(4, size[1], height * 3 // 2):
        draw.text((6, top), " ".join(rng.choice(words, 12)), ink, ImageFont.load_default(height))
    return image


def _chart(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    step = size[0] / rng.integers(3, 9)
    for left in np.arange(4, size[0], step).tolist():
        top = size[1] * rng.uniform(0.1, 0.8)
        draw.rectangle((left, top, left + 0.7 * step, size[1] * 0.95), _colour(rng), "black")
        draw.text((left, top - 16), str(round(size[1] - top)), "black", ImageFont.load_default(14))
    return image


def _photograph(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """Part of Matplotlib's sample portrait, which is in the public domain."""
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as photo:
        left, top, right, bottom = (rng.uniform(0, 0.3, 4) * (photo.size * 2)).tolist()
        return photo.resize(size, box=(left, top, photo.width - right, photo.height - bottom))
