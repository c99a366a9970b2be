"""Read a search's config file, and find the graphs that it names."""

from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError, nearest, validated
from olivepress.basics.files import read_json
from olivepress.basics.hub_ids import hub_id
from olivepress.interfaces import registry
from olivepress.interfaces.sources import source_of
from olivepress.search.inputs import checkpoint_beside
from olivepress.search.options import SearchConfig
from olivepress.search.subjects import SINGLE

_PATHS = ("onnx_dir", "samples_jsonl", "quant_test_dir", "fp32_encoder", "fp32_decoder", "graph")
_GENERAL_TASKS = ("feature-extraction", "text-classification", "token-classification", "fill-mask", "auto")


def read(path: Path | None, overrides: dict[str, Any]) -> SearchConfig:
    if path is not None and not path.is_file():
        raise UsageError(f"There is no config file {path}.")
    keys: dict[str, Any] = {}
    for given, home in ((read_json(path), path.absolute().parent) if path else ({}, Path()), (overrides, Path.cwd())):
        own = {key.strip().lower().replace("-", "_"): value for key, value in given.items() if value not in (None, "")}
        keys |= own
        for key in (key for key in _PATHS if isinstance(own.get(key), str | Path)):
            name = Path(str(own[key]).replace("\\", "/")).expanduser()
            # A graph may be named by its place in onnx_dir.
            inside = keys["onnx_dir"] / name if key in _PATHS[3:] and isinstance(keys.get("onnx_dir"), Path) else None
            keys[key] = inside if inside and (inside.exists() or not (home / name).exists()) else home / name
        if isinstance(own.get("model_dir"), str | Path):
            local = home / Path(own["model_dir"]).expanduser()
            is_local = local.is_dir() or ("/" in str(own["model_dir"]) and not hub_id(str(own["model_dir"]), [home]))
            keys["model_dir"] = str(local if is_local else own["model_dir"])
    return validated(SearchConfig, keys, str(path or ""))


def require_task(config: SearchConfig, own_tasks: list[str]) -> None:
    known = [*_GENERAL_TASKS, *(name for task in registry.tasks() for name in task.other_names), *own_tasks]
    if config.task and config.task.removesuffix("-with-past") not in known:
        raise UsageError(f"task: {config.task!r} is unknown. {nearest(config.task, known)}")


def find_graphs(config: SearchConfig) -> dict[str, Path]:
    """By part. Empty if the model is still to be exported."""
    named = {"encoder": config.fp32_encoder, "decoder": config.fp32_decoder, SINGLE: config.graph}
    graphs = {part: path for part, path in named.items() if path}
    folder = config.onnx_dir or Path(config.model_dir or "").absolute()
    is_looked_in = (config.onnx_dir or config.model_dir) and SINGLE not in graphs
    found = {
        path.name: path for path in sorted(folder.glob("*.onnx")) if "_dynamic_final" not in path.name and is_looked_in
    }
    decoders = ("decoder_model_merged", "decoder_model")[:: 1 if config.with_past else -1]
    for part, stems in (("encoder", ("encoder_model", "encoder")), ("decoder", (*decoders, "decoder"))):
        if path := next((found[f"{stem}.onnx"] for stem in stems if f"{stem}.onnx" in found), None):
            graphs.setdefault(part, path)
    if not graphs and len(found) > 1:
        raise UsageError(f"{folder} has {len(found)} graphs. Choose with fp32_encoder and fp32_decoder, or graph.")
    if not (graphs := graphs or dict(zip([SINGLE], found.values(), strict=False))) and not config.model_dir:
        raise UsageError(f"onnx_dir: there is no ONNX graph in {folder}.")
    if missing := [path for path in graphs.values() if not path.is_file()]:
        raise UsageError(f"There is no graph {missing[0]}.")
    if SINGLE in graphs and len(graphs) > 1:
        raise UsageError("Give graph, or fp32_encoder and fp32_decoder, not both.")
    if len(graphs) == 1:
        return {SINGLE: next(iter(graphs.values()))}
    return {part: graphs[part] for part in named if part in graphs}


def find_checkpoint(config: SearchConfig, graphs: dict[str, Path]) -> Path | None:
    """The folder with the tokenizer and settings."""
    if not config.model_dir:
        return checkpoint_beside(next(iter(graphs.values())))
    return (
        Path(config.model_dir)
        if graphs and Path(config.model_dir).is_absolute() and Path(config.model_dir).is_dir()
        else source_of(config.model_dir).describe()
    )
