"""From a model's name to its source, its checkpoint and its float32 export, each by its family."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from olivepress.basics import cache
from olivepress.basics.errors import UsageError
from olivepress.basics.files import copy_plain, key_of, read_json, remembered_digest, write_json
from olivepress.basics.progress import track
from olivepress.basics.source import PREFIX, Source, find_source, safetensors_files
from olivepress.basics.toolchain import toolchain_key
from olivepress.interfaces import registry

# Not all of a checkpoint's text files: a training run may have left its data there.
_SETTINGS = ("*config.json", "*token*.json", "chat_template.*", "merges.txt", "tekken.json", "vocab.*")
_SENTENCEPIECE = ("*.model", "*.spm")
_SHARD_BYTES = 1e9


def source_of(model: str | dict[str, Any], revision: str | None = None) -> Source:
    """`model` is an id or a path, or else a config's `input_model` with absolute paths."""
    families = registry.families()
    for family in families:
        if source := family.as_source(model):
            return source
    if isinstance(model, dict):
        raise UsageError(f"input_model: this recipe's family takes no {model.get('type')}.")
    is_ownerless = any(model in family.ownerless_ids for family in families) and not Path(model, "config.json").exists()
    return find_source(PREFIX + model if is_ownerless else model, revision)


def checkpoint_of(source: Source) -> Path:
    """With its weights, in a layout that transformers reads."""
    folder = source.fetch()
    if adapter := source.fetch_adapter():
        is_quantized = source.config().get("quantization_config")
        folder = _merged(source, registry.family_of(folder).readable(folder) if is_quantized else folder, adapter)
    return registry.family_of(folder).readable(folder)


def _merged(source: Source, base: Path, adapter: Path) -> Path:
    def write(folder: Path) -> None:
        from olivepress.interfaces.adapter import merge

        for path in _settings(base):
            copy_plain(path, folder / path.name)
        merge(base, adapter, folder)

    return cache.made_once("checkpoint", cache_key(source), write)


def _settings(checkpoint: Path) -> list[Path]:
    found = {path for pattern in _SETTINGS + _SENTENCEPIECE for path in checkpoint.glob(pattern) if path.is_file()}
    return sorted(found - {checkpoint / "adapter_config.json"})


def converted(checkpoint: Path, write: Callable[[list[Path], Path], None]) -> Path:
    """A copy in the cache. `write` gets the weight files, and a folder that already holds the settings."""
    shards = safetensors_files(checkpoint)
    if not shards:
        raise UsageError("This checkpoint must be converted, which needs its weights as safetensors.")
    settings = _settings(checkpoint)

    def convert(folder: Path) -> None:
        for path in settings:
            copy_plain(path, folder / path.name)
        write(shards, folder)

    return cache.made_once("checkpoint", key_of(list(map(remembered_digest, shards + settings))), convert)


def write_renamed(shards: list[Path], folder: Path, new_name: Callable[[str], str | None]) -> None:
    """A shard at a time. A weight with no new name is left out."""
    from safetensors.torch import load_file, save_file

    weight_map: dict[str, str] = {}
    for index, shard in enumerate(shards):
        file = f"model-{index:05}.safetensors"
        weights = {renamed: weight for name, weight in load_file(shard).items() if (renamed := new_name(name))}
        save_file(weights, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(weights, file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def write_widened(shards: list[Path], folder: Path, widen: Callable[..., Iterator[tuple[str, Any]]]) -> None:
    """A quantized checkpoint in its float type, a gigabyte at a time.

    `widen` gets a tensor's name, a reader that gives None for a missing tensor, and the quantization_config.
    It yields the names and weights that stand for that tensor.
    """
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    config = read_json(folder / "config.json")
    quantization = config.pop("quantization_config")
    write_json(folder / "config.json", config)
    dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    shard_of = {name: shard for shard in shards for name in safe_open(shard, "pt").keys()}  # noqa: SIM118
    unsaved: dict[str, torch.Tensor] = {}
    weight_map: dict[str, str] = {}

    def read(name: str) -> torch.Tensor | None:
        return safe_open(shard_of[name], "pt").get_tensor(name) if name in shard_of else None

    for count, stored in enumerate(track(list(shard_of), "Widening the quantized weights"), 1):
        for name, weight in widen(stored, read, quantization):
            unsaved[name] = weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if sum(tensor.nbytes for tensor in unsaved.values()) > _SHARD_BYTES or count == len(shard_of):
            file_name = f"model-{len(weight_map):05}.safetensors"
            save_file(unsaved, folder / file_name, {"format": "pt"})
            weight_map |= dict.fromkeys(unsaved, file_name)
            unsaved.clear()
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def cache_key(source: Source) -> str:
    """Of all that the passes' results depend on, but for their options."""
    recipe = registry.RECIPE.get()
    family_code = recipe and registry.recipe_family() and registry.code_key(recipe)
    return key_of(source.revision, source.base and source.base.revision, toolchain_key(), family_code)


def exported(source: Source) -> tuple[Path, Path]:
    """The folder of the export and the checkpoint, for the commands that need no Olive."""
    family = registry.family_for(source.config())
    family.require(source.describe())
    cache.trim()
    checkpoint = checkpoint_of(source)

    def write(folder: Path) -> None:
        family.export(checkpoint, folder)
        family.split_for_search(folder)

    return cache.made_once("export", cache_key(source), write), checkpoint
