"""The settings of a vision-language bundle, all from its checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from olivepress.basics.devices import Device
from olivepress.basics.errors import UsageError
from olivepress.basics.files import copy_plain, write_json
from olivepress.bundle import contents, genai_config
from olivepress.families.decoder.assemble import decoder_config
from olivepress.families.decoder.export import describe_tokens
from olivepress.graph import io
from olivepress.graph.feeds import EMBEDS_INPUT
from olivepress.graph.io import GRAPH_FILE

PARTS = ("decoder", "vision", "embedding")
# GenAI refuses an image with a longer ratio of sides.
_LONGEST_RATIO = 200


def source_config(checkpoint: Path) -> Any:
    return transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)


def image_processor(checkpoint: Path, config: Any) -> Any:
    if any((checkpoint / name).exists() for name in ("preprocessor_config.json", "processor_config.json")):
        return transformers.PixtralImageProcessorPil.from_pretrained(checkpoint)
    return transformers.PixtralImageProcessorPil(size={"longest_edge": config.vision_config.image_size})


def _most_pixels(processor: Any, config: Any) -> int:
    """GenAI limits the area where transformers limits the longer side. This makes them agree on a 4:3 photo."""
    edge = processor.size["longest_edge"]
    cell = config.vision_config.patch_size * config.spatial_merge_size
    return int(edge * -(-edge * 3 // 4 // cell) * cell)


def longest_side(checkpoint: Path, config: Any) -> int:
    """In patches, of any image that GenAI or transformers prepares."""
    pixels = (_most_pixels(image_processor(checkpoint, config), config) * _LONGEST_RATIO) ** 0.5
    return int(pixels * 1.5 / config.vision_config.patch_size)


def add_images(folder: Path, checkpoint: Path) -> None:
    """Turn the decoder's settings in `folder` into those of the three graphs."""
    source = source_config(checkpoint)
    patch, merge = source.vision_config.patch_size, source.spatial_merge_size
    config = genai_config.read(folder)
    processor = image_processor(checkpoint, source)
    model = config["model"]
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
        "outputs": {EMBEDS_INPUT: EMBEDS_INPUT},
    }
    for part in PARTS:
        model[part]["filename"] = f"{part}/{GRAPH_FILE}"
    genai_config.set_device(config, genai_config.device_of(config))
    genai_config.write(folder, config)

    edge = processor.size["longest_edge"]
    resize = {"height": edge, "width": edge, "smart_resize": 1, "patch_size": patch, "merge_size": merge}
    steps: dict[str, dict[str, Any]] = {
        # A ConvertRGB step after this one would swap red and blue.
        "DecodeImage": {"color_space": "RGB"},
        "Resize": resize | {"min_pixels": (patch * merge) ** 2, "max_pixels": _most_pixels(processor, source)},
        "Rescale": {"rescale_factor": float(processor.rescale_factor)},
        "Normalize": {"mean": list(map(float, processor.image_mean)), "std": list(map(float, processor.image_std))},
        "Permute3D": {"dims": [2, 0, 1]},
        "PixtralImageSizes": {},
    }
    transforms = genai_config.operations(steps)
    write_json(folder / genai_config.IMAGE_PROCESSOR, {"processor": {"name": "pixtral", "transforms": transforms}})


def write_settings(checkpoint: Path, folder: Path, layers: int | None = None) -> None:
    """Those of the decoder alone."""
    text = source_config(checkpoint).text_config
    text.num_hidden_layers = layers or text.num_hidden_layers
    genai_config.write(folder, decoder_config(text, "mistral3"))
    describe_tokens(checkpoint, folder, text)


def gather(outputs: Mapping[str, Path], checkpoint: Path, bundle: Path) -> None:
    main = list(outputs.values())[-1]
    for part in PARTS:
        if part != "decoder" and part not in outputs:
            raise UsageError(f"The recipe runs no {part}.json, which a vision-language bundle needs.")
        contents.copy_graph(outputs.get(part, main), bundle / part)
    for name in contents.settings_files(main):
        copy_plain(main / name, bundle / name)
    add_images(bundle, checkpoint)


def reconfigure(old: Path, checkpoint: Path, bundle: Path, device: Device, max_length: int | None) -> None:
    for part in PARTS:
        if not (old / part / GRAPH_FILE).exists():
            raise UsageError(f"--skip-export needs a vision-language bundle in {old}. Build it once without.")
        contents.copy_graph(old / part, bundle / part)
    write_settings(checkpoint, bundle)
    config = genai_config.read(bundle)
    genai_config.fit_decoder(config, io.load(bundle / "decoder" / GRAPH_FILE).graph, device, max_length)
    genai_config.write(bundle, config)
    add_images(bundle, checkpoint)
