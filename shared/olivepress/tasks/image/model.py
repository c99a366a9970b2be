"""Prepare an image as a checkpoint's own processor does, and classify it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from olivepress.basics.devices import Device
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json
from olivepress.basics.pictures import open_image
from olivepress.bundle import plain
from olivepress.runtime.sessions import Session

_TIMED_IMAGES = 20
_ROUNDED_SUM = 0.02
_LEAST_PROBABILITY = 1e-7
Scorer = Callable[[np.ndarray], list[np.ndarray]]
"""A source or a bundle: from a batch of pixels to the outputs."""


@dataclass
class Preprocessing:
    """Sizes are [height, width]. The defaults are torchvision's for ImageNet."""

    size: list[int]
    resize: int | list[int]
    """The shorter side, or both. The middle `size` is then cut out."""
    resample: int = Image.Resampling.BILINEAR.value
    rounds_crop: bool = True
    """Whether an odd margin is rounded to even, as torchvision does, or down."""
    rescale: float = 1 / 255
    mean: list[float] = field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: list[float] = field(default_factory=lambda: [0.229, 0.224, 0.225])

    @classmethod
    def of(cls, folder: Path | None, shape: Any = None) -> Preprocessing:
        """From a bundle or a checkpoint, or else from the graph's input shape."""
        if folder and plain.is_plain(folder):
            return cls(**plain.read(folder)["preprocessing"])
        if folder and (folder / "preprocessor_config.json").exists():
            return cls._of_transformers(read_json(folder / "preprocessor_config.json"))
        if folder and (settings := read_json(folder / "config.json").get("pretrained_cfg")):
            return cls._of_timm(settings)
        dims = zip(list(shape or [None] * 4)[1:], (3, 224, 224), strict=False)
        sizes = [dim if isinstance(dim, int) else usual for dim, usual in dims]
        if len(shape or range(4)) != 4 or sizes[0] not in (1, 3):
            raise OlivepressError(f"The model's input is {shape}. An image's is [batch, 1 or 3, height, width].")
        channels, *size = sizes
        if channels == 1:
            return cls(size, size, mean=[0.0], std=[1.0])
        return cls(size, round(size[0] / 0.875) if size[0] == size[1] else size)

    @classmethod
    def _of_timm(cls, settings: dict[str, Any]) -> Preprocessing:
        size = list(settings["input_size"][1:])
        mode = settings.get("crop_mode", "center")
        if mode not in ("center", "squash") or (mode == "center" and size[0] != size[1]):
            raise OlivepressError(f"The crop mode {mode!r} for images of {size} is not supported.")
        larger = [int(side / settings.get("crop_pct", 0.875)) for side in size]
        resize = larger if mode == "squash" else larger[0]
        resample = Image.Resampling[settings.get("interpolation", "bilinear").upper()].value
        return cls(size, resize, resample, mean=list(settings["mean"]), std=list(settings["std"]))

    @classmethod
    def _of_transformers(cls, settings: dict[str, Any]) -> Preprocessing:
        def sides(given: Any) -> list[int]:
            given = {"shortest_edge": given} if isinstance(given, int) else given
            return [given.get(key) or given["shortest_edge"] for key in ("height", "width")]

        if settings.get("do_flip_channel_order"):
            raise OlivepressError("This model takes its colours as blue, green and red, which is not supported.")
        given = settings.get("size", 224)
        size = sides(given)
        is_cropped = bool(settings.get("do_center_crop"))
        by_shorter = "shortest_edge" in given if isinstance(given, dict) else is_cropped
        resize: int | list[int] = size[0] if by_shorter else size
        if settings.get("crop_pct"):
            # ConvNext's processor stops cropping at this size.
            resize = int(size[0] / settings["crop_pct"]) if size[0] < 384 else size
        elif is_cropped:
            size = sides(settings["crop_size"])
        mean, std = (np.resize(settings.get(key, 0.5), 3).tolist() for key in ("image_mean", "image_std"))
        normalization = (mean, std) if settings.get("do_normalize", True) else ([0.0] * 3, [1.0] * 3)
        rescale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        resample = settings.get("resample", Image.Resampling.BILINEAR.value)
        return cls(size, resize, resample, False, rescale, *normalization)

    def pixels(self, image: Image.Image) -> np.ndarray:
        sides = self.resize
        if not isinstance(sides, list):
            sides = [int(sides * side / min(image.size)) for side in (image.height, image.width)]
        if sides[0] * sides[1] > (Image.MAX_IMAGE_PIXELS or np.inf):
            raise OlivepressError(f"An image of {image.width} by {image.height} pixels is too narrow to classify.")
        rounded = round if self.rounds_crop else int
        top, left = (rounded((side - kept) / 2) for side, kept in zip(sides, self.size, strict=True))
        resized = image.convert("L" if len(self.mean) == 1 else "RGB").resize((sides[1], sides[0]), self.resample)
        cropped = resized.crop((left, top, left + self.size[1], top + self.size[0]))
        values = np.atleast_3d(np.asarray(cropped, np.float32))
        return np.ascontiguousarray(((values * self.rescale - self.mean) / self.std).transpose(2, 0, 1), np.float32)

    def read(self, path: Path) -> np.ndarray:
        return self.pixels(open_image(path))


def class_logits(outputs: Sequence[np.ndarray]) -> np.ndarray | None:
    """From one image's outputs, if they are one score for each class. A model may end in Softmax."""
    if len(outputs) != 1 or outputs[0].shape[1:2] != (outputs[0].size,):
        return None
    scores = outputs[0].astype(np.float64).ravel()
    are_probabilities = scores.min() >= 0 and abs(scores.sum() - 1) < _ROUNDED_SUM
    return np.log(np.maximum(scores, _LEAST_PROBABILITY)) if are_probabilities else scores


class Classifier:
    def __init__(self, bundle: Path, device: Device, threads: int | None = None) -> None:
        self.labels: list[str] = plain.read(bundle)["labels"]
        self.preprocessing = Preprocessing.of(bundle)
        self.provider = device.provider
        self.session = Session(bundle / plain.graph_names(bundle)[0], device, threads)

    def outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        return self.session.run(dict.fromkeys(self.session.inputs, pixels[None]))

    def label(self, index: int) -> str:
        return self.labels[index] if index < len(self.labels) else str(index)

    def classify(self, path: Path, top: int) -> list[dict[str, Any]]:
        outputs = self.outputs(self.preprocessing.read(path))
        if (logits := class_logits(list(outputs.values()))) is None:
            raise OlivepressError("This model's output is not one score for each class.")
        if not np.isfinite(logits).all():
            raise OlivepressError("The model's logits are infinite or NaN; does float16 overflow?")
        chances = np.exp(logits - np.logaddexp.reduce(logits))
        return [
            {"class": index, "label": self.label(index), "probability": round(float(chances[index]), 5)}
            for index in np.argsort(-logits, kind="stable")[:top].tolist()
        ]

    def rate(self) -> float:
        """Images a second, one at a time and already prepared."""
        pixels = self.preprocessing.pixels(Image.new("RGB", (64, 64), "grey"))
        self.outputs(pixels)
        start = time.perf_counter()
        for _ in range(_TIMED_IMAGES):
            self.outputs(pixels)
        return _TIMED_IMAGES / (time.perf_counter() - start)
