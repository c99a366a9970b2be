"""All the Olive configs of one build, with the user's flags applied."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olivepress.basics.devices import CPU, Device
from olivepress.basics.errors import UsageError, validated
from olivepress.basics.files import files_in, key_of, remembered_digest
from olivepress.basics.source import Source
from olivepress.interfaces import registry
from olivepress.interfaces.family import Family
from olivepress.interfaces.passes import ExportPass, Pass
from olivepress.interfaces.task import Task
from olivepress.workflow.config import WorkflowConfig, paths_in, read_config
from olivepress.workflow.passes import AdoptExport

_CHECKPOINT_KEYS = ("type", "model_path", "load_kwargs")
_MODULE_KEYS = ("type", "model_path", "model_script", "script_dir", "model_loader", "model_file_format", "io_config")
# What only Olive's own passes read.
_STOCK_KEYS = ("task", "io_config")
_STOCK_LOAD_KEYS = ("torch_dtype", "dtype", "attn_implementation")
_TOP_KEYS = {"input_model", "passes", "systems", "target"}
Options = dict[str, Any]


@dataclass
class Plan:
    configs: list[WorkflowConfig]
    """In the order in which they run. The last is the main one."""
    passes: dict[str, type[Pass]]

    @property
    def main(self) -> WorkflowConfig:
        return self.configs[-1]

    def pass_of(self, step: Options) -> type[Pass] | None:
        """None for one of Olive's."""
        return self.passes.get(step["type"].lower())

    def exporter(self, config: WorkflowConfig) -> type[ExportPass] | None:
        ours = filter(None, map(self.pass_of, config.steps.values()))
        return next((found for found in ours if issubclass(found, ExportPass)), None)

    def family(self, source: Source) -> Family:
        exporter = self.exporter(self.main)
        return registry.recipe_family() or (exporter.family if exporter else registry.family_for(source.config()))

    def steps_with(self, option: str, *configs: WorkflowConfig) -> list[Options]:
        """Those of our passes that take an option, by default in every config."""
        steps = (step for config in configs or self.configs for step in config.steps.values())
        return [step for step in steps if (found := self.pass_of(step)) and option in found.Options.model_fields]

    def steps_to_halve(self, config: WorkflowConfig) -> list[Options]:
        """Those whose output only passes that take halved weights will read, up to one that rounds them."""
        found = []
        will_round = False
        for step in reversed(config.steps.values()):
            ours = self.pass_of(step)
            if ours and will_round and "evaluator" not in step:
                found.append(step)
            will_round = bool(ours and ours.takes_halved and (ours.lossy or will_round))
        return found

    def option(self, name: str) -> Any:
        """As the main config gives it."""
        return next((step[name] for step in self.steps_with(name, self.main) if step.get(name)), None)


def named_files(content: Any, task: Task) -> list[Path]:
    """Every file that a config or a step names. Reads the samples, so that a bad row is refused before any work."""
    found: list[Path] = []
    for section, key in paths_in(content):
        path = Path(section[key])
        if key == "samples":
            fields = (vars(row).values() for row in task.read_samples(path) if hasattr(row, "__dict__"))
            found += [field for row in fields for field in row if isinstance(field, Path)]
        elif path.is_dir():
            found += [file for file in files_in(path).values() if file.suffix != ".pyc"]
        if path.is_file():
            found.append(path)
    return found


def digest_of(files: Sequence[Path]) -> str:
    return key_of([(file.name, remembered_digest(file)) for file in files])


def read_plan(paths: Sequence[Path], device: Device, model: str | None) -> Plan:
    plan = Plan([], registry.passes())
    for path in paths:
        if not path.is_file():
            raise UsageError(f"{path} is missing.")
        plan.configs.append(read_config(path, device, [config.path.stem for config in plan.configs]))
    for config in plan.configs:
        _require_input(plan, config)
        if device is not CPU:
            _refuse_cpu_kernels(plan, config, device)
        if config.follows_another:
            continue
        if plan.exporter(config) is None:
            _adopt_stock_export(plan, config)
        if model is not None:
            stock = {key: config.input_model[key] for key in _STOCK_KEYS if key in config.input_model}
            config.content["input_model"] = {"type": "HfModel", "model_path": model}
            config.input_model.update({} if plan.exporter(config) else stock)
        elif (config.model, config.revision) != (plan.main.model, plan.main.revision):
            raise config.fail("input_model", f"differs from that of {plan.main.path.name}. They must be one model.")
    return plan


def _require_input(plan: Plan, config: WorkflowConfig) -> None:
    exporter = plan.exporter(config)
    starts_with_stock = bool(config.steps) and plan.pass_of(next(iter(config.steps.values()))) is None
    keys = _MODULE_KEYS if config.input_type == "pytorchmodel" else _CHECKPOINT_KEYS
    config.require_keys("input_model", config.input_model, keys + (_STOCK_KEYS if starts_with_stock else ()))
    load_keys = ("revision", *(_STOCK_LOAD_KEYS if starts_with_stock else ()))
    config.require_keys("input_model.load_kwargs", config.input_model.get("load_kwargs", {}), load_keys)
    types = exporter.input_types if exporter else ("HfModel", "PyTorchModel")
    has_model = config.input_model.get("model_path") or config.input_type == "pytorchmodel"
    if not config.follows_another and not (has_model and config.input_type in map(str.lower, types)):
        raise config.fail("input_model", f'needs "type": "{'" or "'.join(types)}", and a "model_path".')
    if not config.follows_another and exporter is None and not starts_with_stock:
        raise config.fail("passes", "must start with an export: one of ours, ModelBuilder or OnnxConversion.")


def _refuse_cpu_kernels(plan: Plan, config: WorkflowConfig, device: Device) -> None:
    for name, step in config.steps.items():
        if found := plan.pass_of(step):
            for setting in [step["type"]] if found.cpu_only else filter(step.get, found.cpu_only_options):
                raise config.fail(f"passes.{name}", f"{setting} is for the CPU, not for {device.name}.")


def _adopt_stock_export(plan: Plan, config: WorkflowConfig) -> None:
    """Before the first of our passes, or else at the end."""
    steps = list(config.steps.items())
    ours = [plan.pass_of(step) for _, step in steps]
    if AdoptExport not in ours:
        place = next((index for index, found in enumerate(ours) if found), len(steps))
        steps.insert(place, (AdoptExport.__name__, {"type": AdoptExport.__name__}))
        config.content["passes"] = dict(steps)


def apply_flags(plan: Plan, samples: Path | None, max_size: float | None, effort: str | None) -> None:
    flags = {"samples": samples and str(samples.expanduser().absolute()), "max_size": max_size, "effort": effort}
    for option, value in ((option, value) for option, value in flags.items() if value is not None):
        if not plan.steps_with(option, *([] if option == "samples" else [plan.main])):
            raise UsageError(
                f"--{option.replace('_', '-')} would have no effect: no pass in {plan.main.path} takes it."
            )
        for step in plan.steps_with(option, *([plan.main] if option == "max_size" else [])):
            step[option] = value
            for overridden in ("headroom", "enough_kl") if option == "max_size" else ():
                step.pop(overridden, None)
    for config in plan.configs:
        config_effort = next((step.get("effort") for step in plan.steps_with("effort", config)), None)
        for step in config.steps.values():
            if found := plan.pass_of(step):
                found.adjust(step, config_effort)


def validate(plan: Plan) -> None:
    """Olive ignores keys that it does not know. It is imported only for a config that uses more of it than we do."""
    for config in plan.configs:
        for name, step in config.steps.items():
            found = plan.pass_of(step)
            options = {key: value for key, value in step.items() if key not in ("type", "host", "evaluator")}
            if found is not None:
                validated(found.Options, options, f"{config.path}: passes.{name}")
        if config.content.keys() - _TOP_KEYS or not all(map(plan.pass_of, config.steps.values())):
            from olivepress.workflow import runner

            runner.validate_stock(config, plan)
