"""Widen a checkpoint whose weights are FP8 with one scale each."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json
from olivepress.interfaces.sources import write_widened


def is_fp8(checkpoint: Path) -> bool:
    config = read_json(checkpoint / "config.json")
    method = (config.get("quantization_config") or {}).get("quant_method")
    return config.get("model_type") == "mistral3" and method == "fp8"


def write(shards: list[Path], folder: Path) -> None:
    write_widened(shards, folder, _float_weights)


def _float_weights(name: str, read: Callable[[str], Any], _: Any) -> Iterator[tuple[str, Any]]:
    import torch

    if name.endswith(("weight_scale_inv", "activation_scale")):
        return
    weight = read(name)
    if weight.dtype == torch.float8_e4m3fn:
        scale = read(f"{name}_scale_inv")
        if scale is None or scale.numel() != 1:
            raise OlivepressError(f"{name} is FP8 but does not have one scale. Build from the BF16 release.")
        weight = weight.float() * scale.float().reshape(())
    yield name, weight
