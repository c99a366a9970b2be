"""Run a recipe's config through Olive, in a cache that only ever holds results for the same inputs."""

import contextlib
import copy
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from olivepress.basics import cache
from olivepress.basics.errors import OlivepressError, nearest
from olivepress.basics.files import (
    copy_plain,
    empty_folder,
    file_digest,
    key_of,
    read_json,
    remembered_digest,
    writing_to,
)
from olivepress.basics.options import validated
from olivepress.graph import io
from olivepress.workflow import upstream
from olivepress.workflow.config import CHECKPOINT, INPUTS_DIGEST, WorkflowConfig
from olivepress.workflow.plan import READERS, Plan, Task, media_of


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


@contextlib.contextmanager
def run_plan(plan: Plan, checkpoint: Path, cache_key: str) -> Iterator[tuple[dict[str, Path], dict[str, Any]]]:
    """Yields Olive's output folder for each config's name, and the passes' notes.

    Olive's cache key holds only pass options. `cache_key` must cover the rest: weights, code and packages.
    """
    cache.remove_unused()
    with cache.entry("build", cache_key) as work, CHECKPOINT.set(checkpoint):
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
        content["input_model"] = {"type": "ONNXModel", "model_path": str(graph)}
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
    """Put each file's digest into the options, and so into Olive's cache key. Samples stay where they are."""
    if step.get("samples"):
        samples = Path(step["samples"])
        files = media_of(READERS[task](samples)) + ([samples] if samples.is_file() else [])
        step[INPUTS_DIGEST] = key_of([(file.name, remembered_digest(file)) for file in files])
    if step.get("user_script"):
        script = folder / step["user_script"]
        copy_plain(script, pinned := work / "files" / file_digest(script)[:24] / script.name)
        step["user_script"] = str(pinned)
