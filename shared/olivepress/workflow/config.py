"""A recipe's Olive JSON file. Nothing here imports Olive, which takes seconds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olivepress.basics.devices import CPU, DEVICES, Device
from olivepress.basics.errors import UsageError, nearest
from olivepress.basics.files import read_json, read_text
from olivepress.basics.source import hub_id

PATH_KEYS = ("samples", "user_script", "model_script", "script_dir", "data_dir")
"""Wherever these stand, they are relative to the file."""
_SET_BY_US = ("output_dir", "cache_dir", "cache_config", "clean_cache", "workflow_id", "packaging_config")


@dataclass
class WorkflowConfig:
    path: Path
    content: dict[str, Any]
    follows_another: bool = False
    """Then `model` is a graph that an earlier config makes, as CONFIG/FILE."""

    def fail(self, where: str, problem: str) -> UsageError:
        return UsageError(f"{self.path}: {where}: {problem}")

    def require_keys(self, where: str, section: Any, valid: Iterable[str]) -> None:
        if not isinstance(section, dict):
            raise self.fail(where, "must be a JSON object.")
        for key in section:
            if key not in valid:
                raise self.fail(where, f"unknown key {key!r}. {nearest(key, valid)}")

    @property
    def input_model(self) -> dict[str, Any]:
        return self.content["input_model"]

    @property
    def input_type(self) -> str:
        return str(self.input_model.get("type")).lower()

    @property
    def model(self) -> str:
        return str(self.input_model.get("model_path") or self.input_model.get("model_script"))

    @property
    def source(self) -> str | dict[str, Any]:
        return self.input_model if self.input_type == "pytorchmodel" else self.model

    @property
    def revision(self) -> str | None:
        return self.input_model.get("load_kwargs", {}).get("revision") or None

    @property
    def steps(self) -> dict[str, dict[str, Any]]:
        """By name, in the order in which they run."""
        return self.content["passes"]


def paths_in(content: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Each object that has one of PATH_KEYS, with that key."""
    if isinstance(content, dict):
        yield from ((content, key) for key in PATH_KEYS if isinstance(content.get(key), str) and content[key])
    if isinstance(content, dict | list):
        for member in content.values() if isinstance(content, dict) else content:
            yield from paths_in(member)


def read_config(path: Path, device: Device, earlier: Sequence[str] = ()) -> WorkflowConfig:
    """`earlier` has the stems of the configs that run before it."""
    config = WorkflowConfig(path, read_json(path))
    content = config.content
    if isinstance(content.get("engine"), dict):
        content |= content.pop("engine")
    for key in ("input_model", "passes"):
        may_be_empty = key == "passes" and config.input_type == "onnxmodel"
        if not isinstance(content.get(key), dict) or not (content[key] or may_be_empty):
            raise config.fail(key, f"is missing or empty. The file has {', '.join(content) or 'no keys'}.")
    if taken := [key for key in _SET_BY_US if key in content]:
        raise config.fail(taken[0], "would have no effect. Use --output, or OLIVEPRESS_CACHE for the cache.")
    for name, step in config.steps.items():
        if not isinstance(step, dict) or not isinstance(step.get("type"), str):
            raise config.fail(f"passes.{name}", 'must be an object with a "type".')
        step.update(step.pop("config", {}))
    _require_device(config, device)
    config.follows_another = bool(earlier) and config.input_type == "onnxmodel"
    if config.follows_another and Path(config.model).parent.name not in earlier:
        raise config.fail(
            "input_model.model_path", f"must be a graph that {earlier[0]}.json makes, as {earlier[0]}/FILE."
        )
    for section, key in paths_in(content):
        section[key] = str((path.parent / Path(section[key]).expanduser()).absolute())
    if config.input_model.get("model_path") and not config.follows_another and _is_beside(config):
        config.input_model["model_path"] = str((path.parent / config.model).absolute())
    return config


def _is_beside(config: WorkflowConfig) -> bool:
    """Whether the model is a path from the file. One from the working directory is taken too."""
    model = config.model
    beside = config.path.parent / model
    if config.input_type != "hfmodel" or (beside / "config.json").is_file() or beside.suffix == ".onnx":
        return True
    return "/" in model and not Path(model).expanduser().exists() and not hub_id(model, [config.path.parent])


def _require_device(config: WorkflowConfig, device: Device) -> None:
    """A config that names no system runs on its folder's device."""
    accelerator = {"device": "cpu" if device is CPU else "gpu", "execution_providers": [device.onnxruntime_provider]}
    systems = config.content.setdefault("systems", {"local": {"type": "LocalSystem", "accelerators": [accelerator]}})
    if not isinstance(systems, dict) or not systems:
        raise config.fail("systems", "must be an object with a system in it.")
    target = config.content.setdefault("target", next(iter(systems)) if len(systems) == 1 else None)
    if not isinstance(target, str) or target not in systems:
        raise config.fail("target", f"must name one of the systems. {nearest(str(target), systems)}")
    config.require_keys(f"systems.{target}", systems[target], ("type", "accelerators"))
    accelerators = systems[target].get("accelerators") or [{}]
    for given in accelerators:
        config.require_keys(f"systems.{target}.accelerators", given, accelerator)
    if [given.get("execution_providers") for given in accelerators] != [accelerator["execution_providers"]]:
        raise config.fail(f"systems.{target}", f"a {device.name} config must use {device.onnxruntime_provider} alone.")


def device_in(config: Path) -> Device:
    """The one that a config names."""
    if not config.is_file():
        raise UsageError(f"{config.parent} is no config folder: it has no {config.name}.")
    return next((device for device in DEVICES if device.onnxruntime_provider in read_text(config)), DEVICES[0])
