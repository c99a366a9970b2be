"""Qwen3-ASR's original checkpoint layout, which transformers would read as a model of default size."""

from pathlib import Path
from typing import Any

from olivepress.basics.files import read_json, write_json
from olivepress.interfaces.sources import write_renamed

_RENAMED = {
    "thinker.audio_tower.proj": "model.multi_modal_projector.linear_",
    "thinker.audio_tower.": "model.audio_tower.",
    "thinker.model.": "model.language_model.",
    "thinker.": "",
}
_UNKNOWN_TO_TRANSFORMERS = ("model_type", "num_hidden_layers", "max_source_positions", "conv_chunksize")


def is_original(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "qwen3_asr" and "thinker_config" in config


def flat_config(config: dict[str, Any]) -> dict[str, Any]:
    if not is_original(config):
        return config
    thinker = config["thinker_config"]
    text = thinker["text_config"] | {"model_type": "qwen3"}
    audio = thinker["audio_config"]
    # Its RoPE has three sections, which all see the same positions when there is only audio and text.
    for key in ("rope_scaling", "rope_parameters"):
        if (rope := text.pop(key, None)) is not None:
            text[key] = {name: value for name, value in rope.items() if "mrope" not in name and name != "interleaved"}
    return {
        "model_type": "qwen3_asr",
        "text_config": text,
        "audio_config": {key: value for key, value in audio.items() if key not in _UNKNOWN_TO_TRANSFORMERS},
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
        **{key: thinker[key] for key in ("audio_token_id", "dtype") if key in thinker},
    }


def _new_name(name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in _RENAMED.items() if name.startswith(old)), name)


def write(shards: list[Path], folder: Path) -> None:
    write_json(folder / "config.json", flat_config(read_json(folder / "config.json")))
    write_renamed(shards, folder, _new_name)
