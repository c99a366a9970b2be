"""Ministral's inputs and image features in PyTorch, with transformers' own preprocessing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from olivepress.basics.errors import OlivepressError
from olivepress.basics.samples import Sample
from olivepress.checks import reference
from olivepress.families.ministral.model import PLACEHOLDER
from olivepress.families.ministral.settings import image_processor, source_config


class PixtralPreparer:
    def __init__(self, checkpoint: Path) -> None:
        config = source_config(checkpoint)
        self.tokenizer = reference.load_tokenizer(checkpoint)
        if not self.tokenizer.chat_template:
            raise OlivepressError("The checkpoint has no chat template. Build from an instruct model.")
        token = self.tokenizer.convert_tokens_to_ids(PLACEHOLDER)
        if token != config.image_token_id:
            raise OlivepressError(f"The image token is {config.image_token_id}, but {PLACEHOLDER} is {token}.")
        self.cell = config.vision_config.patch_size * config.spatial_merge_size
        self.longest_edge = config.vision_config.image_size
        self.image_processor = image_processor(checkpoint, config)

    def inputs(self, images: Sequence[Image.Image], prompt: Sample, system: str | None = None) -> dict[str, Tensor]:
        """What PixtralProcessor does, which cannot be used without torchvision."""
        batch = self.image_processor(list(images), patch_size=self.cell, return_tensors="pt")
        sizes = torch.as_tensor(batch["image_sizes"])
        grids = ("[IMG_BREAK]".join([PLACEHOLDER * columns] * rows) for rows, columns in (sizes // self.cell).tolist())
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(dict, prompt))
        first = next(turn for turn in chat if turn["role"] == "user")
        first["content"] = "".join(f"{grid}[IMG_END]" for grid in grids) + first["content"]
        if system and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": system})
        ids = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        return {"input_ids": torch.tensor([ids]), "pixel_values": batch["pixel_values"], "image_sizes": sizes}

    @torch.inference_mode()
    def image_features(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        pixels = inputs["pixel_values"].to(model.device)
        output = model.get_image_features(pixel_values=pixels, image_sizes=inputs["image_sizes"], return_dict=True)
        return torch.cat(list(output.pooler_output)).float().cpu()
