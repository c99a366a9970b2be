"""Widen a checkpoint whose weights are FP8 with one scale each."""

from pathlib import Path

from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json, write_json
from olivepress.basics.progress import track

_SHARD_BYTES = 1e9


def is_fp8(checkpoint: Path) -> bool:
    config = read_json(checkpoint / "config.json")
    method = (config.get("quantization_config") or {}).get("quant_method")
    return config.get("model_type") == "mistral3" and method == "fp8"


def write(shards: list[Path], folder: Path) -> None:
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    config = read_json(folder / "config.json")
    del config["quantization_config"]
    write_json(folder / "config.json", config)
    dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    shard_of = {name: shard for shard in shards for name in safe_open(shard, "pt").keys()}  # noqa: SIM118
    names = [name for name in shard_of if not name.endswith(("weight_scale_inv", "activation_scale"))]
    unsaved: dict[str, torch.Tensor] = {}
    weight_map: dict[str, str] = {}
    for name in track(names, "Widening the FP8 weights"):
        weight = safe_open(shard_of[name], "pt").get_tensor(name)
        if weight.dtype == torch.float8_e4m3fn:
            key = f"{name}_scale_inv"
            scale = safe_open(shard_of[key], "pt").get_tensor(key) if key in shard_of else None
            if scale is None or scale.numel() != 1:
                raise OlivepressError(f"{name} is FP8 but does not have one scale. Build from the BF16 release.")
            weight = weight.float() * scale.float().reshape(())
        unsaved[name] = weight.to(dtype, copy=True)
        if sum(tensor.nbytes for tensor in unsaved.values()) > _SHARD_BYTES or name == names[-1]:
            file_name = f"model-{len(weight_map):05}.safetensors"
            save_file(unsaved, folder / file_name, {"format": "pt"})
            weight_map |= dict.fromkeys(unsaved, file_name)
            unsaved.clear()
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
