"""Run a recipe's config through Olive, in a cache that only ever holds results for the same inputs."""

import contextlib
import copy
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from olivepress.basics.errors import OlivepressError, nearest
from olivepress.basics.files import (
    cache_root,
    copy_plain,
    empty_folder,
    file_digest,
    key_of,
    read_json,
    remembered_digest,
    writing_to,
)
from olivepress.basics.options import validated
from olivepress.basics.samples import write_rows
from olivepress.basics.staging import exclusive
from olivepress.graph import io
from olivepress.workflow import upstream
from olivepress.workflow.config import WorkflowConfig
from olivepress.workflow.plan import READERS, Plan, Task, media_of

_DAYS_KEPT = 14


def package_config() -> dict[str, Any]:
    """Olive's own list of passes with ours added. Olive has no entry points for that."""
    upstream.import_olive()
    from olive.package_config import OlivePackageConfig

    from olivepress.workflow.passes import PASSES

    config = read_json(Path(OlivePackageConfig.get_default_config_path()))
    config["passes"] |= {ours.__name__: {"module_path": f"{ours.__module__}.{ours.__name__}"} for ours in PASSES}
    return config


def validate(config: WorkflowConfig) -> None:
    """Olive ignores keys that it does not know."""
    package = package_config()
    from olive.engine.config import RunPassConfig
    from olive.hardware import DEFAULT_CPU_ACCELERATOR
    from olive.package_config import OlivePackageConfig
    from olive.workflows.run.config import RunConfig, RunEngineConfig

    from olivepress.workflow.passes import PASSES

    config.require_keys("top level", config.content, {*RunConfig.model_fields, *RunEngineConfig.model_fields})
    registry, types = OlivePackageConfig.model_validate(package), list(package["passes"])
    for name, step in config.content["passes"].items():
        if step["type"].lower() not in map(str.lower, types):
            raise config.fail(f"passes.{name}", f"unknown type {step['type']!r}. {nearest(step['type'], types)}")
        pass_class = registry.import_pass_module(step["type"])
        options = {key: value for key, value in step.items() if key not in RunPassConfig.model_fields}
        config.require_keys(f"passes.{name}", options, pass_class.default_config(DEFAULT_CPU_ACCELERATOR))
        if pass_class in PASSES:
            validated(pass_class.Options, options, f"{config.path}: passes.{name}.")


def work_folders() -> list[Path]:
    return sorted((cache_root() / "work").glob("*"))


def remove_if_idle(work: Path) -> bool:
    try:
        with exclusive(work, wait=False):
            shutil.rmtree(work, ignore_errors=True)
    except filelock.Timeout:
        return False
    return True


@contextlib.contextmanager
def run_plan(plan: Plan, checkpoint: Path, cache_key: str) -> Iterator[tuple[dict[str, Path], dict[str, Any]]]:
    """Yields Olive's output folder for each config's name, and the passes' notes.

    Olive's cache key holds only pass options. `cache_key` must cover the rest: weights, code and packages.
    """
    work = cache_root() / "work" / cache_key
    for other in work_folders():
        with contextlib.suppress(FileNotFoundError):
            if other != work and time.time() - other.stat().st_mtime > _DAYS_KEPT * 86400:
                remove_if_idle(other)
    with exclusive(work):
        folders, notes, others = dict[str, Path](), dict[str, Any](), 0
        with writing_to(work):
            outputs = empty_folder(work / "output")
            upstream.drop_unfinished_runs(work / "olive")
            for config in plan.configs:
                name, own = config.path.stem, copy.deepcopy(config)
                for step in own.passes_of_type("QuantizeWeights"):
                    if step.get("max_size") and config is plan.main and others:
                        step["other_graphs_size"] = others / 1e6
                folders[name], found = _run(own, plan.task, checkpoint, work)
                others += sum(path.stat().st_size for path in folders[name].glob("model.onnx*"))
                notes |= {key if config is plan.main else f"{name}.{key}": value for key, value in found.items()}
        yield folders, notes
        shutil.rmtree(outputs)


def _run(config: WorkflowConfig, task: Task, checkpoint: Path, work: Path) -> tuple[Path, dict[str, Any]]:
    content, output = config.content, work / "output" / config.path.stem
    content |= {"cache_dir": str(work / "olive"), "output_dir": str(output), "log_severity_level": 1}
    if task == "image":
        # Olive would ask transformers about an HfModel, which knows neither timm's checkpoints nor a bare graph.
        content["input_model"] = {
            "type": "PyTorchModel",
            "model_path": str(checkpoint),
            "model_file_format": "PyTorch.TorchScript",
        }
    elif not config.follows_another:
        content["input_model"] = {"type": "HfModel", "model_path": str(checkpoint)}
    elif (graph := work / "output" / config.model).is_file():
        upstream.break_hard_links(graph.parent)
        if not content["passes"]:
            io.save(io.load(graph), empty_folder(output) / io.GRAPH_FILE)
            return output, {}
        attributes = {"checkpoint": str(checkpoint)}
        content["input_model"] = {"type": "ONNXModel", "model_path": str(graph), "model_attributes": attributes}
    else:
        made = [path.name for path in graph.parent.glob("*.onnx")]
        raise config.fail("input_model.model_path", f"no such graph was made. {nearest(graph.name, made)}")
    for step in content["passes"].values():
        _pin_files(step, task, config.path.parent, work)
    with upstream.swallowed_errors_raised(), upstream.nothing_to_mistake_for_a_path():
        result = upstream.import_olive().workflows.run(content, package_config=package_config())
    if not result.has_output_model():
        raise OlivepressError(f"Olive rejected the options of a pass in {config.path} for this device.")
    return output, read_json(output / "model_config.json")["config"]["model_attributes"].get("notes", {})


def _pin_files(step: dict[str, Any], task: Task, folder: Path, work: Path) -> None:
    """Put each file's digest into its path, and so into Olive's cache key."""
    for key in ("samples", "user_script"):
        if not step.get(key):
            continue
        given = folder / step[key]
        if key == "samples" and task != "text":
            rows = READERS[task](given)
            digest = key_of(list(map(repr, rows)), list(map(remembered_digest, media_of(rows))))
            write_rows(pinned := work / "files" / digest / "samples.jsonl", rows)
        else:
            copy_plain(given, pinned := work / "files" / file_digest(given)[:24] / given.name)
        step[key] = str(pinned)
