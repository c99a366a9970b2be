"""Run a plan through Olive, in a cache that only ever holds results for the same inputs."""

import contextlib
import copy
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from olivepress.basics import cache
from olivepress.basics.errors import OlivepressError, nearest
from olivepress.basics.files import copy_plain, empty_folder, file_digest, key_of, read_json, writing_to
from olivepress.graph import io
from olivepress.interfaces import registry
from olivepress.interfaces.task import Task
from olivepress.workflow import upstream
from olivepress.workflow.config import WorkflowConfig, paths_in
from olivepress.workflow.plan import Plan, digest_of, named_files

_ADAPTERS = "olivepress.workflow.olive_passes"


@dataclass
class Outcome:
    """Folders and configs go by the config's stem."""

    folders: dict[str, Path] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    configs: dict[str, Any] = field(default_factory=dict)
    """As they ran, but with no local path."""


def package_config() -> dict[str, Any]:
    """Olive's own list of passes with ours added. Olive has no entry points for that."""
    upstream.import_olive()
    from olive.package_config import OlivePackageConfig

    config = read_json(Path(OlivePackageConfig.get_default_config_path()))
    names = (ours.__name__ for ours in registry.passes().values())
    config["passes"] |= {name: {"module_path": f"{_ADAPTERS}.{name}"} for name in names}
    return config


def validate_stock(config: WorkflowConfig, plan: Plan) -> None:
    """The keys that only Olive knows."""
    package = package_config()
    from olive.engine.config import RunPassConfig
    from olive.hardware import DEFAULT_CPU_ACCELERATOR
    from olive.package_config import OlivePackageConfig
    from olive.workflows.run.config import RunConfig, RunEngineConfig

    config.require_keys("top level", config.content, {*RunConfig.model_fields, *RunEngineConfig.model_fields})
    types = list(package["passes"])
    for name, step in config.steps.items():
        if step["type"].lower() not in map(str.lower, types):
            raise config.fail(f"passes.{name}", f"unknown type {step['type']!r}. {nearest(step['type'], types)}")
        if plan.pass_of(step) is None:
            stock = OlivePackageConfig.model_validate(package).import_pass_module(step["type"])
            valid = {*stock.default_config(DEFAULT_CPU_ACCELERATOR), *RunPassConfig.model_fields}
            config.require_keys(f"passes.{name}", step, valid)


@contextlib.contextmanager
def run_plan(plan: Plan, task: Task, checkpoint: Path, cache_key: str) -> Iterator[Outcome]:
    """Olive's cache key holds only pass options. `cache_key` must cover the rest: weights, code and packages."""
    upstream.import_olive()
    from olivepress.workflow.olive_passes import CHECKPOINT, HALVE

    with cache.entry("build", cache_key) as work, CHECKPOINT.set(checkpoint):
        outcome = Outcome()
        with writing_to(work):
            outputs = empty_folder(work / "output")
            upstream.drop_unfinished_runs(work / "olive")
            for config in copy.deepcopy(plan.configs):
                name = config.path.stem
                graphs = (path for folder in outcome.folders.values() for path in folder.glob(f"{io.GRAPH_FILE}*"))
                taken = sum(path.stat().st_size for path in graphs)
                for step in plan.steps_with("other_graphs_size", config):
                    if step.get("max_size") and taken:
                        step["other_graphs_size"] = taken / 1e6
                outcome.configs[name] = _without_paths(config)
                _key_on_files(config, plan, task, work)
                for step in plan.steps_to_halve(config):
                    step[HALVE] = True
                outcome.folders[name] = outputs / name
                notes = _run(config, plan, checkpoint, work)
                prefix = "" if config.path == plan.main.path else f"{name}."
                outcome.notes |= {prefix + key: value for key, value in notes.items()}
            upstream.drop_large_weights(work / "olive")
        yield outcome
        shutil.rmtree(outputs)


def _without_paths(config: WorkflowConfig) -> dict[str, Any]:
    """The manifest is published, and even the name of a samples file may be private."""
    content = copy.deepcopy(config.content)
    for section, key in paths_in(content):
        section[key] = "(not shown)" if key in ("samples", "data_dir") else Path(section[key]).name
    if not config.follows_another:
        content["input_model"].pop("model_path", None)
    return content


def _key_on_files(config: WorkflowConfig, plan: Plan, task: Task, work: Path) -> None:
    """Put the digest of each step's files and code into Olive's cache key. Samples stay where they are."""
    from olivepress.workflow.olive_passes import INPUTS_DIGEST

    recipe = registry.RECIPE.get()
    code = recipe and registry.code_key(recipe)
    for step in config.steps.values():
        if ours := plan.pass_of(step):
            is_built_in = ours.__module__.startswith("olivepress.")
            step[INPUTS_DIGEST] = key_of(digest_of(named_files(step, task)), None if is_built_in else code)
    for section, key in paths_in({name: part for name, part in config.content.items() if name != "input_model"}):
        if key == "user_script":
            script = Path(section[key])
            section[key] = str(work / "scripts" / key_of(file_digest(script), code) / script.name)
            copy_plain(script, Path(section[key]))


def _run(config: WorkflowConfig, plan: Plan, checkpoint: Path, work: Path) -> dict[str, Any]:
    """Returns the passes' notes."""
    output = work / "output" / config.path.stem
    content = config.content | {"cache_dir": str(work / "olive"), "output_dir": str(output)}
    content.setdefault("log_severity_level", 1)
    if config.follows_another:
        graph = work / "output" / config.model
        if not graph.is_file():
            made = [path.name for path in graph.parent.glob("*.onnx")]
            raise config.fail("input_model.model_path", f"no such graph was made. {nearest(graph.name, made)}")
        upstream.break_hard_links(graph.parent)
        if not config.steps:
            io.save(io.load(graph), empty_folder(output) / io.GRAPH_FILE)
            return {}
        content["input_model"] = {"type": "ONNXModel", "model_path": str(graph)}
    elif plan.pass_of(next(iter(config.steps.values()))):
        # Our passes get the checkpoint from us. Olive would hash all of it, and needs transformers to know it.
        (stand_in := work / "checkpoint.pt").touch()
        described = {"type": "PyTorchModel", "model_file_format": "PyTorch.TorchScript"}
        content["input_model"] = described | {"model_path": str(stand_in)}
    elif config.input_type == "hfmodel":
        config.input_model.get("load_kwargs", {}).pop("revision", None)
        config.input_model["model_path"] = str(checkpoint)
    with (
        upstream.swallowed_errors_raised(),
        upstream.nothing_to_mistake_for_a_path(),
        upstream.model_builder_mended(work),
    ):
        result = upstream.import_olive().workflows.run(content, package_config=package_config())
    if not result.has_output_model():
        raise OlivepressError(f"Olive rejected the options of a pass in {config.path} for this device.")
    return (read_json(output / "model_config.json")["config"].get("model_attributes") or {}).get("notes", {})
