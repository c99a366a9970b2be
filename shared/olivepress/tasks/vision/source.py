"""A vision-language model in PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor

from olivepress.interfaces import registry
from olivepress.tasks.vision import VisionFamily

# The real chat template's own system prompt has 500 tokens, which would be most of each probe.
SHORT_SYSTEM = "Be brief."


class Preparer(Protocol):
    tokenizer: Any
    cell: int
    """The side of the square of pixels that one token stands for."""
    longest_edge: int

    def inputs(self, images: Sequence[Image.Image], prompt: str, system: str | None = None) -> dict[str, Tensor]:
        """As transformers' own processor makes them."""

    def image_features(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """One row for each image token."""


def preparer_for(checkpoint: Path) -> Preparer:
    family = registry.family_of(checkpoint)
    assert isinstance(family, VisionFamily)
    return family.preparer(checkpoint)


@torch.inference_mode()
def reply(model: Any, inputs: dict[str, Tensor], limit: int, stops: list[int]) -> list[int]:
    """Greedy, with its stop token if it has one."""
    given = {name: x.to(model.device) for name, x in inputs.items()}
    settings = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "pad_token_id": stops[0]}
    mask = torch.ones_like(given["input_ids"])
    written = model.generate(**given, attention_mask=mask, max_new_tokens=limit, eos_token_id=stops, **settings)
    return list(written[0, mask.shape[1] :].tolist())
