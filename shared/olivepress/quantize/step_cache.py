"""Intermediate results on disk."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save

from olivepress.basics.files import atomic_file
from olivepress.quantize.program import Tensors, moved


class StepCache:
    """Tensors kept on disk by key. A key is there whole or not at all, so work can resume from it."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.device = device

    def on(self, device: torch.device) -> StepCache:
        return StepCache(self.folder, device)

    def __contains__(self, key: str) -> bool:
        return (self.folder / f"{key}.safetensors").exists()

    def __getitem__(self, key: str) -> Tensors:
        return moved(load_file(self.folder / f"{key}.safetensors"), self.device)

    def __setitem__(self, key: str, tensors: Tensors) -> None:
        with atomic_file(self.folder / f"{key}.safetensors") as new:
            new.write_bytes(save({name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}))

    def discard(self, prefix: str) -> None:
        for path in self.folder.glob(f"{prefix}*.safetensors"):
            path.unlink()
