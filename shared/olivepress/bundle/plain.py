"""inference.json describes a bundle that GenAI has no model type for, and that ONNX Runtime runs by itself."""

from pathlib import Path
from typing import Any

from olivepress.basics.devices import Device, device_named
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json, write_json
from olivepress.bundle import genai_config

FILE = "inference.json"
FORMAT_VERSION = 1


def is_plain(bundle: Path) -> bool:
    return (bundle / FILE).is_file()


def read(bundle: Path) -> dict[str, Any]:
    settings = read_json(bundle / FILE)
    if (version := settings.get("format_version")) != FORMAT_VERSION:
        raise OlivepressError(f"{bundle / FILE} has format {version}. Upgrade olivepress to read it.")
    return settings


def write(bundle: Path, settings: dict[str, Any]) -> None:
    write_json(bundle / FILE, {"format_version": FORMAT_VERSION} | settings)


def device_of(bundle: Path) -> Device:
    """Of any bundle."""
    if is_plain(bundle):
        return device_named(read(bundle)["device"])
    return genai_config.device_of(genai_config.read(bundle))


def graph_names(bundle: Path) -> list[str]:
    """Of any bundle."""
    if is_plain(bundle):
        return list(read(bundle)["graphs"])
    return [section["filename"] for section in genai_config.graph_sections(genai_config.read(bundle)).values()]
