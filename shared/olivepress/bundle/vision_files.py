"""The settings of a vision-language bundle, all from its checkpoint."""

from pathlib import Path
from typing import Any

import transformers

from olivepress.basics.files import write_json
from olivepress.bundle import genai_config
from olivepress.graph.decoder import PAST, PRESENT
from olivepress.graph.embeddings import IMAGE_INPUT
from olivepress.graph.io import GRAPH_FILE

PARTS = ("decoder", "vision", "embedding")
# GenAI refuses an image with a longer ratio of sides.
_LONGEST_RATIO = 200


def image_processor(checkpoint: Path, config: Any) -> Any:
    if any((checkpoint / name).exists() for name in ("preprocessor_config.json", "processor_config.json")):
        return transformers.PixtralImageProcessorPil.from_pretrained(checkpoint)
    return transformers.PixtralImageProcessorPil(size={"longest_edge": config.vision_config.image_size})


def _most_pixels(processor: Any, config: Any) -> int:
    """GenAI limits the area where transformers limits the longer side. This makes them agree on a 4:3 photo."""
    edge, cell = processor.size["longest_edge"], config.vision_config.patch_size * config.spatial_merge_size
    return int(edge * -(-edge * 3 // 4 // cell) * cell)


def longest_side(checkpoint: Path, config: Any) -> int:
    """In patches, of any image that GenAI or transformers prepares."""
    pixels = (_most_pixels(image_processor(checkpoint, config), config) * _LONGEST_RATIO) ** 0.5
    return int(pixels * 1.5 / config.vision_config.patch_size)


def decoder_config(text: Any, model_type: str) -> genai_config.Config:
    """For the decoder alone. `text` is transformers' text config."""

    def caches(role: str, pattern: str) -> dict[str, str]:
        return {f"{role}_{kind}_names": pattern.format("%d", kind) for kind in ("key", "value")}

    sizes = ("hidden_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers")
    decoder = {
        "filename": GRAPH_FILE,
        "head_size": text.head_dim,
        **{name: getattr(text, name) for name in sizes},
        "inputs": {name: name for name in ("input_ids", IMAGE_INPUT, "attention_mask")} | caches("past", PAST),
        "outputs": {"logits": "logits", **caches("present", PRESENT)},
    }
    model = {"context_length": text.max_position_embeddings, "vocab_size": text.vocab_size, "decoder": decoder}
    return {"model": {"type": model_type, **model}, "search": {"past_present_share_buffer": True}}


def add_images(folder: Path, checkpoint: Path) -> None:
    """Turn the decoder's settings in `folder` into those of the three graphs."""
    source = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    config, processor = genai_config.read(folder), image_processor(checkpoint, source)
    model, patch, merge = config["model"], source.vision_config.patch_size, source.spatial_merge_size
    model["image_token_id"] = source.image_token_id
    model["vision"] = {
        "config_filename": genai_config.IMAGE_PROCESSOR,
        "patch_size": patch,
        "spatial_merge_size": merge,
        "inputs": {"pixel_values": "pixel_values"},
        "outputs": {"image_features": "image_features"},
    }
    model["embedding"] = {
        "inputs": {"input_ids": "input_ids", "image_features": "image_features"},
        "outputs": {IMAGE_INPUT: IMAGE_INPUT},
    }
    for part in PARTS:
        model[part]["filename"] = f"{part}/{GRAPH_FILE}"
    genai_config.set_device(config, genai_config.device_of(config))
    genai_config.write(folder, config)

    edge, limits = processor.size["longest_edge"], ((patch * merge) ** 2, _most_pixels(processor, source))
    resize = {"height": edge, "width": edge, "smart_resize": 1, "patch_size": patch, "merge_size": merge}
    steps = {
        # A ConvertRGB step after this one would swap red and blue.
        "DecodeImage": {"color_space": "RGB"},
        "Resize": resize | dict(zip(("min_pixels", "max_pixels"), limits, strict=True)),
        "Rescale": {"rescale_factor": float(processor.rescale_factor)},
        "Normalize": {"mean": list(map(float, processor.image_mean)), "std": list(map(float, processor.image_std))},
        "Permute3D": {"dims": [2, 0, 1]},
        "PixtralImageSizes": {},
    }
    transforms = genai_config.operations(steps)
    write_json(folder / genai_config.IMAGE_PROCESSOR, {"processor": {"name": "pixtral", "transforms": transforms}})
