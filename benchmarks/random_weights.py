"""Checkpoints of published shapes, for models whose weights are not at hand."""

from pathlib import Path

import torch
import transformers


def save_random(model: transformers.PreTrainedModel, folder: Path) -> None:
    """Cutting every matrix out of one pool of noise is many times quicker than drawing them all."""
    model.to_empty(device="cpu").tie_weights()
    noise = (0.01 * torch.randn(max(map(torch.numel, model.parameters())) + 1000)).bfloat16()
    for at, weight in enumerate(model.parameters()):
        weight.data.copy_(noise[at : at + weight.numel()].view_as(weight) + (weight.ndim == 1))
    model.save_pretrained(folder)
