"""From a search's config to its results, report and exports."""

import json
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from olivepress.basics import cache
from olivepress.basics.devices import DEVICES, Device, device_named
from olivepress.basics.errors import OlivepressError, UsageError, nearest, validated
from olivepress.basics.files import empty_folder, key_of, read_json, read_text, remembered_digest
from olivepress.basics.ownership import copy_outputs, write_output
from olivepress.basics.samples import read_examples
from olivepress.basics.source import Source, hub_id
from olivepress.basics.toolchain import toolchain_key
from olivepress.bundle.generation import task_prefixes
from olivepress.graph.edit import label
from olivepress.graph.tree import load_with_files
from olivepress.interfaces import registry
from olivepress.interfaces.sources import checkpoint_of, exported, source_of
from olivepress.search.inputs import SINGLE, checkpoint_beside
from olivepress.search.options import Limits, SearchConfig
from olivepress.search.study import Study

FORMAT_VERSION = 1
# A single graph's lists go where an encoder's would, so that one reader serves both.
_SIDES = {"encoder": "encoder", "decoder": "decoder", SINGLE: "encoder"}
_EXCLUDED = "_nodes_to_exclude"
_IN_BLOCKS = "_nodes_in_blocks"
_GRAPH_KEYS = ("fp32_encoder", "fp32_decoder", "graph")
_PATH_KEYS = ("onnx_dir", "samples_jsonl", "quant_test_dir", *_GRAPH_KEYS)
_GENERAL_TASKS = ("feature-extraction", "text-classification", "token-classification", "fill-mask", "auto")


def run(config: SearchConfig, results: Path | None, export: Path | None, saved: Path | None) -> dict[str, Any]:
    start = time.perf_counter()
    examples = read_examples(config.samples_jsonl)
    device = _device(config)
    lists = _read_results(saved) if saved else None
    export = export or (saved and saved.parent)
    _require_writable(results, export)
    graphs = find_graphs(config)
    checkpoint = find_checkpoint(config, graphs)
    _require_task(config, checkpoint)
    graphs = graphs or exported_graphs(source_of(str(config.model_dir)))
    # Saved trials hold only while all that their answers depend on is the same.
    files = [file for path in graphs.values() for file in load_with_files(path)[1]]
    files += [example.file for example in examples if example.file]
    if checkpoint:
        settings = (path for pattern in ("*.json", "*.model", "*.spm") for path in checkpoint.glob(pattern))
        files += sorted(path for path in settings if path != results)
    rows = [asdict(example) | dict.fromkeys(("audio", "image", "tensors")) for example in examples]
    key = key_of(toolchain_key(), config.deciding(), config.is_two_stage, rows, list(map(remembered_digest, files)))
    with cache.entry("olivepress-search", key) as entry:
        home = config.quant_test_dir / entry.name if config.quant_test_dir else entry
        work = empty_folder(home / f"graphs-{key_of(str(entry))}")
        try:
            if not config.resume:
                (home / "state.json").unlink(missing_ok=True)
            study = Study(config, graphs, checkpoint, examples, device, work)
            source_notes = _run_source(study) if config.model_reference != "onnx-fp32" else {}
            spared, notes = (_units_named(study, lists), {}) if lists else study.search(home / "state.json")
            outcome: dict[str, Any] = {"format_version": FORMAT_VERSION, "model": _name(config, graphs)}
            outcome |= {side + _EXCLUDED: [] for side in _SIDES.values()}
            for part in graphs:
                outcome[_SIDES[part] + _EXCLUDED] = study.choices.names(spared, f"{part}:")
                outcome[_SIDES[part] + _IN_BLOCKS] = study.choices.names(spared, f"{part}:", finer=True)
            outcome |= {"failure": None, "quant_type": config.quant_type} | study.compare(spared) | source_notes | notes
            outcome["exports"] = _export(study.real(spared)["folder"], export) if export else []
        finally:
            shutil.rmtree(work, ignore_errors=True)
    outcome["search_seconds"] = round(time.perf_counter() - start, 1)
    if results:
        from olivepress.bundle import report

        write_output(results, f"{json.dumps(outcome)}\n")
        outcome["report"] = str(report.write_search(results.with_name(f"{results.stem}.report.html"), outcome))
    return outcome


def _name(config: SearchConfig, graphs: dict[str, Path]) -> str:
    """With no local path."""
    if config.model_dir:
        return Path(config.model_dir).name if Path(config.model_dir).is_absolute() else config.model_dir
    return " and ".join(f"{path.parent.name}/{path.name}" for path in graphs.values())


def exported_graphs(source: Source) -> dict[str, Path]:
    """By part."""
    family = registry.family_for(source.config())
    if not family.searched_graphs:
        raise OlivepressError(f"The search does not export a {family.name} model. Give its ONNX graphs.")
    folder, _ = exported(source)
    paths = {name: folder / f"{name}.onnx" for name in family.searched_graphs}
    return paths if len(paths) > 1 else {SINGLE: paths[family.searched_graphs[0]]}


def _device(config: SearchConfig) -> Device:
    named = (device for device in DEVICES if device.onnxruntime_provider.lower() == config.execution_provider.lower())
    return next(named, None) or device_named(config.execution_provider)


def _read_results(path: Path) -> dict[str, Any]:
    """Its last line, or the whole file if someone has laid it out over several."""
    if not path.is_file():
        raise UsageError(f"There is no results file {path}.")
    text = read_text(path).strip()
    last = None
    try:
        while text:
            last, end = json.JSONDecoder().raw_decode(text)
            text = text[end:].lstrip()
    except (ValueError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else f"it is not JSON ({error})"
        raise UsageError(f"{path} holds no results of a search: {problem}.") from None
    saved = {key.lower(): value for key, value in last.items()} if isinstance(last, dict) else {}
    lists = [names for key, names in saved.items() if key.endswith((_EXCLUDED, _IN_BLOCKS)) and names is not None]
    are_names = all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists)
    if not lists or not are_names:
        raise UsageError(f"{path} holds no results of a search: it has no list encoder{_EXCLUDED}.")
    if saved.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise OlivepressError(f"{path} has format {saved['format_version']}. Upgrade olivepress to read it.")
    return saved


def _require_writable(results: Path | None, export: Path | None) -> None:
    """Only earlier results are replaced."""
    if results and results.exists() and (results.is_dir() or results.stat().st_size):
        _read_results(results)
    if export and export.exists() and not export.is_dir():
        raise UsageError(f"--export_final {export} is a file, not a folder.")


def _units_named(study: Study, lists: dict[str, Any]) -> list[int]:
    """Other tools also list nodes that are never quantized, so any node's name will do."""
    choice = []
    for first, suffix in ((0, _EXCLUDED), (len(study.units), _IN_BLOCKS)):
        wanted = set()
        for part, model in study.parts.items():
            known = set(map(label, model.graph.all_nodes()))
            sides = ["encoder", "decoder"] if part == SINGLE else [part]
            for name in (name for side in sides for name in lists.get(side + suffix) or []):
                if name not in known:
                    raise UsageError(f"The {part} has no node {name!r}. {nearest(name, known)}"[:400])
                wanted.add(f"{part}:{name}")
        choice += [first + index for index, unit in enumerate(study.units) if wanted.intersection(unit.names)]
    study.allow_blocks(Limits(max_growth=0))
    return choice


def _run_source(study: Study) -> dict[str, Any]:
    """The checkpoint in PyTorch takes the place of the float32 graphs as the baseline."""
    if study.subject.writer is None:
        raise UsageError("For a single graph, model_reference must be onnx-fp32.")
    start = time.perf_counter()
    answers = study.subject.source_answers(checkpoint_of(source_of(str(study.config.model_dir))))
    same = sum(ours == theirs for ours, theirs in zip(study.fp32["answers"], answers, strict=True))
    study.fp32["seconds"] = time.perf_counter() - start
    study.set_source_texts(study.texts(answers))
    return {"samples_equal_to_source": same}


def _export(candidate: Path, folder: Path) -> list[str]:
    copy_outputs(candidate, folder)
    return [str(folder / path.name) for path in sorted(candidate.glob("*.onnx"), reverse=True)]


def read_config(path: Path | None, overrides: dict[str, Any]) -> SearchConfig:
    if path is not None and not path.is_file():
        raise UsageError(f"There is no config file {path}.")
    keys: dict[str, Any] = {}
    if path:
        _add_keys(keys, read_json(path), path.absolute().parent)
    _add_keys(keys, overrides, Path.cwd())
    return validated(SearchConfig, keys, str(path or ""))


def _add_keys(keys: dict[str, Any], given: dict[str, Any], home: Path) -> None:
    """The paths in `given` are relative to `home`."""
    given = {key.strip().lower().replace("-", "_"): value for key, value in given.items() if value not in (None, "")}
    keys |= given
    for key in _PATH_KEYS:
        if isinstance(given.get(key), str | Path):
            name = Path(str(given[key]).replace("\\", "/")).expanduser()
            # A graph may be named by its place in onnx_dir.
            inside = keys["onnx_dir"] / name if key in _GRAPH_KEYS and isinstance(keys.get("onnx_dir"), Path) else None
            keys[key] = inside if inside and (inside.exists() or not (home / name).exists()) else home / name
    if isinstance(given.get("model_dir"), str | Path):
        model = str(given["model_dir"])
        local = home / Path(model).expanduser()
        is_local = local.is_dir() or ("/" in model and not hub_id(model, [home]))
        keys["model_dir"] = str(local) if is_local else model


def _require_task(config: SearchConfig, checkpoint: Path | None) -> None:
    prefixed = task_prefixes(checkpoint) if checkpoint and (checkpoint / "config.json").exists() else {}
    known = [*_GENERAL_TASKS, *(name for task in registry.tasks() for name in task.other_names), *prefixed]
    if config.task and config.task.removesuffix("-with-past") not in known:
        raise UsageError(f"task: {config.task!r} is unknown. {nearest(config.task, known)}")


def find_graphs(config: SearchConfig) -> dict[str, Path]:
    """By part. Empty if the model is still to be exported."""
    named = {"encoder": config.fp32_encoder, "decoder": config.fp32_decoder, SINGLE: config.graph}
    graphs = {part: path for part, path in named.items() if path}
    folder = config.onnx_dir or Path(config.model_dir or "").absolute()
    is_looked_in = (config.onnx_dir or config.model_dir) and SINGLE not in graphs
    paths = sorted(folder.glob("*.onnx")) if is_looked_in else []
    by_name = {path.name: path for path in paths if "_dynamic_final" not in path.name}
    decoders = ("decoder_model_merged", "decoder_model")[:: 1 if config.with_past else -1]
    for part, stems in (("encoder", ("encoder_model", "encoder")), ("decoder", (*decoders, "decoder"))):
        if path := next((by_name[f"{stem}.onnx"] for stem in stems if f"{stem}.onnx" in by_name), None):
            graphs.setdefault(part, path)
    if not graphs and len(by_name) > 1:
        raise UsageError(f"{folder} has {len(by_name)} graphs. Choose with fp32_encoder and fp32_decoder, or graph.")
    if not graphs and by_name:
        graphs = {SINGLE: next(iter(by_name.values()))}
    if not graphs and not config.model_dir:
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
    folder = Path(config.model_dir)
    return folder if graphs and folder.is_absolute() and folder.is_dir() else source_of(config.model_dir).describe()
