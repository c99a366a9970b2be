"""Read and patch genai_config.json."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olivepress.basics.devices import CPU, DEVICES, Device
from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.files import read_json, write_json

if TYPE_CHECKING:
    import onnx_ir as ir

FILE = "genai_config.json"
GENERATION = "generation_config.json"
AUDIO_PROCESSOR = "audio_processor_config.json"
IMAGE_PROCESSOR = "processor_config.json"
Config = dict[str, Any]
_TEXT_LENGTH = 4096
# A full-size image alone takes up to 3,080 tokens.
_IMAGE_LENGTH = 8192
_CACHE_BYTES = 512 * 2**20
_FLOAT32_BYTES = 4
_PLAIN_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
SAMPLING_DEFAULTS = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}


def read(bundle: Path) -> Config:
    if not (bundle / FILE).is_file():
        raise UsageError(f"{bundle} is not a bundle: it has no {FILE}.")
    config = read_json(bundle / FILE)
    if not isinstance(config.get("model"), dict) or "filename" not in config["model"].get("decoder", {}):
        raise OlivepressError(f"{bundle / FILE} names no decoder graph.")
    return config


def write(bundle: Path, config: Config) -> None:
    write_json(bundle / FILE, config)


def model_type(bundle: Path) -> str:
    return str(read(bundle)["model"].get("type"))


def model_settings(folder: Path) -> Config:
    """Empty where a graph has no such file beside it."""
    return read(folder)["model"] if (folder / FILE).exists() else {}


def head_size(folder: Path) -> int:
    return int(model_settings(folder).get("decoder", {}).get("head_size", 0))


def operations(steps: dict[str, Config]) -> list[Config]:
    """For an audio or image processor, from each step's attributes."""
    described = ({"name": kind, "type": kind} | ({"attrs": attrs} if attrs else {}) for kind, attrs in steps.items())
    return [{"operation": operation} for operation in described]


def graph_sections(config: Config) -> dict[str, Config]:
    return {name: part for name, part in config["model"].items() if isinstance(part, dict) and "filename" in part}


def device_of(config: Config) -> Device:
    providers = config["model"]["decoder"].get("session_options", {}).get("provider_options", [])
    named = {name.lower() for provider in providers for name in provider}
    return next((device for device in DEVICES if device.provider in named), CPU)


def set_device(config: Config, device: Device) -> None:
    for section in graph_sections(config).values():
        providers = [] if device is CPU else [{device.provider: dict(device.provider_options)}]
        section.setdefault("session_options", {})["provider_options"] = providers


def set_token_ids(config: Config, bos: int | None, stops: list[int], pad: int | None) -> None:
    if not stops:
        raise OlivepressError("The checkpoint names no end-of-text token, so generation could never stop.")
    config["model"].update(
        bos_token_id=stops[0] if bos is None else bos,
        eos_token_id=stops if len(stops) > 1 else stops[0],
        pad_token_id=stops[0] if pad is None else pad,
    )


def stop_ids(config: Config) -> list[int]:
    listed = config["model"].get("eos_token_id", [])
    return listed if isinstance(listed, list) else [listed]


def set_sampling(config: Config, generation_config: Config) -> None:
    """The checkpoint's own settings, and transformers' defaults where it has none."""
    for key, default in SAMPLING_DEFAULTS.items():
        config["search"][key] = default if generation_config.get(key) is None else generation_config[key]


def fit_decoder(config: Config, graph: ir.Graph, device: Device, max_length: int | None) -> None:
    sync_inputs(config["model"]["decoder"], graph)
    set_device(config, device)
    set_max_length(config, max_length)


def sync_inputs(section: Config, graph: ir.Graph) -> None:
    """List exactly the inputs that the graph has: GenAI feeds whatever is listed and nothing else."""
    real = {re.sub(r"\.\d+\.", ".%d.", value.name or "") for value in graph.inputs if not value.is_initializer()}
    known = {name: name for name in _PLAIN_INPUTS} | section["inputs"]
    section["inputs"] = {role: name for role, name in known.items() if name in real}
    if unknown := real - set(known.values()):
        raise OlivepressError(f"GenAI cannot feed the graph's input {min(unknown)}.")


def set_max_length(config: Config, wanted: int | None = None) -> None:
    """GenAI allocates a shared cache in full before the first token. One too large for a phone grows instead."""
    decoder = config["model"]["decoder"]
    context = config["model"]["context_length"]
    if wanted is not None and wanted > context:
        raise UsageError(f"max_length {wanted} is more than the model's context of {context} tokens.")
    length = wanted or min(_IMAGE_LENGTH if "inputs_embeds" in decoder["inputs"] else _TEXT_LENGTH, context)
    config["search"]["max_length"] = length
    if _is_cache_large(config):
        config["search"]["past_present_share_buffer"] = False


def _is_cache_large(config: Config) -> bool:
    decoder = config["model"]["decoder"]
    per_token = 2 * decoder["num_hidden_layers"] * decoder["num_key_value_heads"] * decoder["head_size"]
    return device_of(config) is CPU and config["search"]["max_length"] * per_token * _FLOAT32_BYTES > _CACHE_BYTES


def can_share_cache(bundle: Path) -> bool:
    """Whether sharing is off only for the cache's size. It is faster, for a caller that sets its own max_length."""
    config = read(bundle)
    if config["search"].get("past_present_share_buffer"):
        return False
    graph = bundle / config["model"]["decoder"]["filename"]
    return _is_cache_large(config) and b"GroupQueryAttention" in graph.read_bytes()
