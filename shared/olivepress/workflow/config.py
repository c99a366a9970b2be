"""A recipe's Olive JSON file. Nothing here imports Olive, which takes seconds."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olivepress.basics.devices import CPU, Device
from olivepress.basics.errors import UsageError, nearest
from olivepress.basics.files import read_json
from olivepress.basics.hub_ids import hub_id

TAKE_SAMPLES = ("QuantizeWeights", "ExclusionSearch", "Parity", "QuantizeStatic")
INPUTS_DIGEST = "inputs_digest"
"""An option that the runner gives a pass, so that Olive's cache key covers the files which the pass reads."""
CHECKPOINT: ContextVar[Path] = ContextVar("checkpoint")
"""Where the model of the running build is. Olive's cache would remember where it was in an earlier one."""
_INPUT_KEYS = ("type", "model_path", "load_kwargs")
_MODULE_KEYS = ("type", "model_path", "model_script", "script_dir", "model_loader", "model_file_format", "io_config")
_SET_BY_US = ("output_dir", "cache_dir", "cache_config", "clean_cache", "workflow_id", "packaging_config", "engine")


@dataclass
class WorkflowConfig:
    path: Path
    content: dict[str, Any]

    def fail(self, where: str, problem: str) -> UsageError:
        return UsageError(f"{self.path}: {where}: {problem}")

    def require_keys(self, where: str, section: Any, valid: Any) -> None:
        if not isinstance(section, dict):
            raise self.fail(where, "must be a JSON object.")
        for key in section:
            if key not in valid:
                raise self.fail(where, f"unknown key {key!r}. {nearest(key, valid)}")

    @property
    def model(self) -> str:
        return str(self.content["input_model"].get("model_path") or self.content["input_model"].get("model_script"))

    @property
    def input_type(self) -> str:
        return str(self.content["input_model"].get("type")).lower()

    @property
    def source(self) -> str | dict[str, Any]:
        return self.content["input_model"] if self.input_type == "pytorchmodel" else self.model

    @property
    def revision(self) -> str | None:
        return self.content["input_model"].get("load_kwargs", {}).get("revision") or None

    def passes_of_type(self, *types: str) -> list[dict[str, Any]]:
        return [step for step in self.content["passes"].values() if step["type"].lower() in map(str.lower, types)]

    @property
    def follows_another(self) -> bool:
        """Then `model` is a graph that an earlier config makes, as CONFIG/FILE."""
        return self.input_type == "onnxmodel" and not self.passes_of_type("ExportClassifier")


def read_config(path: Path, device: Device, earlier: Sequence[str] = ()) -> WorkflowConfig:
    config = WorkflowConfig(path, read_json(path))
    content = config.content
    for key in ("input_model", "passes", "systems"):
        if not isinstance(content.get(key), dict) or not (
            content[key] or (key == "passes" and config.input_type == "onnxmodel")
        ):
            raise config.fail(key, f"is missing or empty. The file has {', '.join(content) or 'no keys'}.")
    if taken := [key for key in _SET_BY_US if key in content]:
        raise config.fail(taken[0], "would have no effect. Use --output, or OLIVEPRESS_CACHE for the cache.")
    for name, step in content["passes"].items():
        if not isinstance(step, dict) or not isinstance(step.get("type"), str):
            raise config.fail(f"passes.{name}", 'must be an object with a "type".')
        step.update(step.pop("config", {}))
    is_given = config.input_type in ("onnxmodel", "pytorchmodel") and bool(config.passes_of_type("ExportClassifier"))
    config.require_keys("input_model", content["input_model"], _MODULE_KEYS if is_given else _INPUT_KEYS)
    config.require_keys("input_model.load_kwargs", content["input_model"].get("load_kwargs", {}), ["revision"])
    if config.follows_another and earlier:
        if Path(str(content["input_model"].get("model_path"))).parent.name not in earlier:
            raise config.fail(
                "input_model.model_path", f"must be a graph that {earlier[0]}.json makes, as {earlier[0]}/FILE."
            )
    elif is_given:
        for key in (key for key in _MODULE_KEYS[1:4] if content["input_model"].get(key)):
            content["input_model"][key] = str((path.parent / content["input_model"][key]).absolute())
    elif config.input_type != "hfmodel" or not content["input_model"].get("model_path"):
        raise config.fail("input_model", 'needs "type": "HfModel" and a "model_path".')
    _require_device(config, device)
    if device is not CPU:
        _refuse_cpu_kernels(config, device)
    # Paths in the file are relative to the file.
    beside = path.parent / config.model
    is_local = (beside / "config.json").is_file() or beside.suffix == ".onnx"
    is_local |= "/" in config.model and not Path(config.model).exists() and not hub_id(config.model, [path.parent])
    if is_local and not is_given and not config.follows_another and not config.model.startswith("~"):
        content["input_model"]["model_path"] = str((path.parent / config.model).absolute())
    for step in config.passes_of_type(*TAKE_SAMPLES):
        if step.get("samples"):
            step["samples"] = str((path.parent / str(step["samples"])).absolute())
    return config


def _refuse_cpu_kernels(config: WorkflowConfig, device: Device) -> None:
    for name, step in config.content["passes"].items():
        used = [option for option in ("per_channel", "int8_cache") if step.get(option)]
        for setting in used + [step["type"]] * (
            step in config.passes_of_type("ThinPadding", "ExclusionSearch", "QuantizeStatic")
        ):
            raise config.fail(f"passes.{name}", f"{setting} is for the CPU, not for {device.name}.")


def _require_device(config: WorkflowConfig, device: Device) -> None:
    systems, target = config.content["systems"], config.content.get("target")
    if not isinstance(target, str) or target not in systems:
        raise config.fail("target", f"must name one of the systems. {nearest(str(target), systems)}")
    config.require_keys(f"systems.{target}", systems[target], ("type", "accelerators"))
    accelerators = systems[target].get("accelerators") or [{}]
    for accelerator in accelerators:
        config.require_keys(f"systems.{target}.accelerators", accelerator, ("device", "execution_providers"))
    if [accelerator.get("execution_providers") for accelerator in accelerators] != [[device.onnxruntime_provider]]:
        raise config.fail(f"systems.{target}", f"a {device.name} config must use {device.onnxruntime_provider} alone.")
