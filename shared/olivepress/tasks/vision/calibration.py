"""What the vision graph and the decoder are calibrated on: the user's questions, made up with built-in pictures."""

import functools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor

from olivepress.basics.files import key_of, remembered_digest
from olivepress.basics.pictures import open_image
from olivepress.basics.progress import track
from olivepress.basics.samples import Sample
from olivepress.checks import reference
from olivepress.graph.feeds import EMBEDS_INPUT
from olivepress.interfaces import registry
from olivepress.interfaces.task import Calibration
from olivepress.quantize.program import Tensors
from olivepress.runtime.processors import best_device, fast_dtype
from olivepress.runtime.ranges import input_names
from olivepress.tasks.text.calibration import TextCalibration
from olivepress.tasks.vision import VisionFamily, pictures
from olivepress.tasks.vision.samples import read_questions

# In cells of one token. The shapes take turns.
_SHAPES = ((16, 12), (12, 16), (14, 14))
_LONGEST_SIDE = 20
_REPLY_TOKENS = 48
# The real chat template's own system prompt has 500 tokens, which would be most of each probe.
SHORT_SYSTEM = "Be brief."


class Preparer(Protocol):
    tokenizer: Any
    cell: int
    """The side of the square of pixels that one token stands for."""
    longest_edge: int

    def inputs(self, images: Sequence[Image.Image], prompt: Sample, system: str | None = None) -> dict[str, Tensor]:
        """As transformers' own processor makes them. The images open the user's first turn."""

    def image_features(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """One row for each image token."""


def preparer_for(checkpoint: Path) -> Preparer:
    family = registry.family_of(checkpoint)
    assert isinstance(family, VisionFamily)
    return family.preparer(checkpoint)


class ImageCalibration:
    """For the vision graph."""

    def __init__(self, checkpoint: Path, samples: Path | None) -> None:
        self.checkpoint = checkpoint
        self.questions = [row for row in read_questions(samples) if not row.is_held_out] if samples else []
        self.description = "samples" if samples else "built-in pictures"
        self.identity = key_of([(row.image and remembered_digest(row.image), row.prompt) for row in self.questions])

    @functools.cached_property
    def preparer(self) -> Preparer:
        return preparer_for(self.checkpoint)

    def inputs(self, count: int, seed: int) -> Iterator[Tensors]:
        preparer = self.preparer
        chosen = random.Random(seed).sample(self.questions, min(count, len(self.questions)))
        for question in chosen:
            assert question.image
            image = open_image(question.image)
            # Attention over a large image would take most of the time and memory.
            image.thumbnail((_LONGEST_SIDE * preparer.cell,) * 2)
            yield preparer.inputs([image], question.prompt, SHORT_SYSTEM)
        for index in range(len(chosen), count):
            width, height = (cells * preparer.cell for cells in _SHAPES[index % len(_SHAPES)])
            image = pictures.picture((seed + index) % pictures.HELD_OUT_SEED, (width, height))
            prompt = pictures.PROMPTS[index // len(_SHAPES) % len(pictures.PROMPTS)]
            yield preparer.inputs([image], prompt, SHORT_SYSTEM)

    def windows(self, count: int, seed: int) -> list[Tensors]:
        return [{"pixel_values": inputs["pixel_values"]} for inputs in self.inputs(count, seed)]


class MixedCalibration(ImageCalibration):
    """For the decoder: a third of the windows are an image, a question and the source's reply, the others its text."""

    def __init__(self, checkpoint: Path, samples: Path | None, text: TextCalibration) -> None:
        super().__init__(checkpoint, samples)
        self.text = text
        self.description += f", and text {self.text.description}"

    def windows(self, count: int, seed: int) -> list[Tensors]:
        image_windows = self.with_images(-(-count // 3), seed)
        windows = self.text.windows(count - len(image_windows), seed) if count > len(image_windows) else []
        for index, window in enumerate(image_windows):
            windows.insert(3 * index, window)
        return windows

    def with_images(self, count: int, seed: int) -> list[Tensors]:
        model = reference.load_model(self.checkpoint, fast_dtype(best_device())).to(best_device())
        stops = reference.stop_ids(self.checkpoint, reference.load_tokenizer(self.checkpoint))
        windows = []
        for inputs in track(list(self.inputs(count, seed)), "Describing images with the source model"):
            (reply,) = reference.greedy_replies(model, inputs["input_ids"].tolist(), _REPLY_TOKENS, stops, **inputs)
            ids = torch.cat([inputs["input_ids"], torch.tensor([reply])], 1)
            features = self.preparer.image_features(model, inputs)
            embedded = torch.zeros(*ids.shape, features.shape[1])
            embedded[0, (inputs["input_ids"][0] == model.config.image_token_id).nonzero()[:, 0]] = features
            windows.append({"input_ids": ids, EMBEDS_INPUT: embedded})
        return windows


def calibration_for(graph: Path, checkpoint: Path, samples: Path | None) -> Calibration:
    inputs = input_names(graph)
    if "pixel_values" in inputs:
        return ImageCalibration(checkpoint, samples)
    text = TextCalibration.for_graph(graph, checkpoint, None)
    return MixedCalibration(checkpoint, samples, text) if EMBEDS_INPUT in inputs else text
