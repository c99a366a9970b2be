"""All the Olive configs of one build, with the user's flags applied."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from olivepress.basics.clips import Clip, read_clips
from olivepress.basics.devices import DEVICES, Device
from olivepress.basics.errors import UsageError
from olivepress.basics.files import read_text
from olivepress.basics.questions import Question, read_questions
from olivepress.basics.samples import read_samples
from olivepress.workflow.config import WorkflowConfig, read_config

Task = Literal["text", "speech", "vision"]
READERS: dict[Task, Any] = {"text": read_samples, "speech": read_clips, "vision": read_questions}
_TASKS: dict[str, Task] = {
    "ExportDecoder": "text",
    "ExportWhisper": "speech",
    "ExportQwen3Asr": "speech",
    "ExportMinistralDecoder": "vision",
}


@dataclass
class Plan:
    configs: list[WorkflowConfig]
    """In the order in which they run. The last makes the decoder."""

    @property
    def main(self) -> WorkflowConfig:
        return self.configs[-1]

    @property
    def exporter(self) -> str:
        return next((name for name in _TASKS if self.main.passes_of_type(name)), "ExportDecoder")

    @property
    def task(self) -> Task:
        return _TASKS[self.exporter]

    def quantizers(self) -> list[dict[str, Any]]:
        return [step for config in self.configs for step in config.passes_of_type("QuantizeWeights")]

    def sample_files(self) -> list[Path]:
        """Every file that the samples consist of. Reads them, so that a bad one is refused before any work."""
        paths = dict.fromkeys(Path(step["samples"]) for step in self.quantizers() if step.get("samples"))
        return [file for path in paths for file in [path] * path.is_file() + media_of(READERS[self.task](path))]


def media_of(rows: Sequence[Any]) -> list[Path]:
    return [row.audio if isinstance(row, Clip) else row.image for row in rows if isinstance(row, Clip | Question)]


def device_in(config: Path) -> Device:
    """The one that a config names."""
    if not config.is_file():
        raise UsageError(f"{config.parent} is no config folder: it has no {config.name}.")
    return next((device for device in DEVICES if device.onnxruntime_provider in read_text(config)), DEVICES[0])


def read_plan(paths: Sequence[Path], device: Device, model: str | None) -> Plan:
    for path in paths:
        if not path.is_file():
            raise UsageError(f"{path} is missing.")
    plan = Plan([read_config(path, device, [own.stem for own in paths[:at]]) for at, path in enumerate(paths)])
    for config in (config for config in plan.configs if not config.follows_another):
        if model is not None:
            config.content["input_model"] = {"type": "HfModel", "model_path": model}
        elif (config.model, config.revision) != (plan.main.model, plan.main.revision):
            raise config.fail("input_model", f"differs from that of {plan.main.path.name}. They must be one model.")
    return plan


def apply_flags(plan: Plan, samples: Path | None, max_size: float | None, effort: str | None) -> None:
    flags = {"samples": samples and str(samples.absolute()), "max_size": max_size, "effort": effort}
    given = {key: value for key, value in flags.items() if value is not None}
    main = plan.main.passes_of_type("QuantizeWeights")
    if given and not main:
        flag = next(iter(given)).replace("_", "-")
        raise UsageError(f"--{flag} would have no effect: {plan.main.path} has no QuantizeWeights pass.")
    for step in plan.quantizers():
        step.update({key: value for key, value in given.items() if key != "max_size"})
    for step in main:
        if max_size is not None:
            step["max_size"] = max_size
            step.pop("headroom", None)
            step.pop("enough_kl", None)
        if step.get("effort") == "quick":
            # Rotation mixes quiet channels with loud ones, which only calibrated rounding can then tell apart.
            for preparation in plan.main.passes_of_type("PrepareDecoder"):
                preparation.setdefault("rotate", False)
