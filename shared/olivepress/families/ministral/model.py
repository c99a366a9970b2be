"""Prepare images as transformers does, and hand them to GenAI with a prompt."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime_genai as og
from PIL import Image

from olivepress.basics.errors import UsageError
from olivepress.basics.files import read_json
from olivepress.basics.pictures import open_image
from olivepress.bundle import genai_config

PLACEHOLDER = "[IMG]"


class ImageInputs:
    placeholder = PLACEHOLDER

    def __init__(self, bundle: Path, tokenizer: og.Tokenizer) -> None:
        vision = genai_config.read(bundle)["model"]["vision"]
        transforms = read_json(bundle / vision["config_filename"])["processor"]["transforms"]
        self._steps = {step["operation"]["type"]: step["operation"].get("attrs") for step in transforms}
        self._cell = vision["patch_size"] * vision["spatial_merge_size"]
        self.token, self._row_end, self._end = map(tokenizer.to_token_id, (PLACEHOLDER, "[IMG_BREAK]", "[IMG_END]"))
        self._graph = bundle / vision["filename"]

    def read(self, path: Path) -> np.ndarray:
        return self.pixels(open_image(path))

    def pixels(self, image: Image.Image) -> np.ndarray:
        """Shrunk to the longest edge, then each side stretched to whole cells."""
        ratio = max(1, max(image.size) / self._steps["Resize"]["height"])
        width, height = (-(-max(1, math.floor(side / ratio)) // self._cell) * self._cell for side in image.size)
        values = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC), np.float32)
        mean, deviation = (np.array(self._steps["Normalize"][name], np.float32) for name in ("mean", "std"))
        return ((values * self._steps["Rescale"]["rescale_factor"] - mean) / deviation).transpose(2, 0, 1)

    def expand(self, ids: Sequence[int], pixels: Sequence[np.ndarray]) -> list[int]:
        """Each placeholder becomes its image's rows of tokens."""
        if list(ids).count(self.token) != len(pixels):
            raise UsageError(f"{PLACEHOLDER} stands for an image, so it cannot be part of a prompt.")
        expanded: list[int] = []
        waiting = iter(pixels)
        for token in ids:
            if token == self.token:
                rows, columns = (side // self._cell for side in next(waiting).shape[1:])
                expanded += [*(([token] * columns + [self._row_end]) * rows)[:-1], self._end]
            else:
                expanded.append(token)
        return expanded

    def tensors(self, ids: Sequence[int], pixels: Sequence[np.ndarray]) -> og.NamedTensors:
        """`ids` are already expanded."""
        sizes = np.array([image.shape[1:] for image in pixels], np.int64)
        stacked = np.zeros((len(pixels), 3, *sizes.max(0)), self._pixel_type)
        for slot, image in zip(stacked, pixels, strict=True):
            slot[:, : image.shape[1], : image.shape[2]] = image
        tensors = og.NamedTensors()
        tensors["input_ids"] = np.array([ids], np.int32)
        tensors["pixel_values"] = stacked
        tensors["image_sizes"] = sizes
        tensors["num_image_tokens"] = np.array([list(ids).count(self.token)], np.int64)
        return tensors

    @functools.cached_property
    def _pixel_type(self) -> np.dtype:
        from olivepress.graph import io

        dtype = io.load(self._graph).graph.inputs[0].dtype
        assert dtype is not None
        return dtype.numpy()
