"""All the Olive configs of one build, with the user's flags applied."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olivepress.basics.clips import read_clips
from olivepress.basics.devices import DEVICES, Device
from olivepress.basics.errors import UsageError
from olivepress.basics.examples import read_examples
from olivepress.basics.files import read_text
from olivepress.basics.questions import read_questions
from olivepress.basics.samples import read_samples
from olivepress.bundle.plain import Task
from olivepress.workflow.config import TAKE_SAMPLES, WorkflowConfig, read_config

READERS: dict[Task, Any] = {
    "text": read_samples,
    "speech": read_clips,
    "vision": read_questions,
    "seq2seq": read_examples,
    "image": read_examples,
}
_TASKS: dict[str, Task] = {
    "ExportDecoder": "text",
    "ExportWhisper": "speech",
    "ExportQwen3Asr": "speech",
    "ExportMinistralDecoder": "vision",
    "ExportSeq2Seq": "seq2seq",
    "ExportClassifier": "image",
}
_BY_MODEL_TYPE = {
    "whisper": "ExportWhisper",
    "qwen3_asr": "ExportQwen3Asr",
    "mistral3": "ExportMinistralDecoder",
    **dict.fromkeys(("t5", "mt5", "bart", "marian"), "ExportSeq2Seq"),
}


def exporter_for(config: dict[str, Any]) -> str:
    """By a checkpoint's config.json."""
    if "pretrained_cfg" in config or any("ForImageClassification" in own for own in config.get("architectures") or []):
        return "ExportClassifier"
    return _BY_MODEL_TYPE.get(config.get("model_type", ""), "ExportDecoder")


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

    def samplers(self) -> list[dict[str, Any]]:
        return [step for config in self.configs for step in config.passes_of_type(*TAKE_SAMPLES)]

    def sample_files(self) -> list[Path]:
        """Every file that the samples consist of. Reads them, so that a bad one is refused before any work."""
        paths = dict.fromkeys(Path(step["samples"]) for step in self.samplers() if step.get("samples"))
        return [file for path in paths for file in [path] * path.is_file() + media_of(READERS[self.task](path))]


def media_of(rows: Sequence[Any]) -> list[Path]:
    return [file for row in rows for key in ("audio", "image", "tensors") if (file := getattr(row, key, None))]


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
    main = plan.main.passes_of_type("QuantizeWeights")
    for flag, given, takers in (
        ("samples", samples, plan.samplers()),
        ("max-size", max_size, main),
        ("effort", effort, main),
    ):
        if given is not None and not takers:
            raise UsageError(f"--{flag} would have no effect: {plan.main.path} has no QuantizeWeights pass.")
    for step in plan.samplers() if samples else ():
        step["samples"] = str(Path(str(samples)).absolute())
    for step in plan.quantizers() if effort else ():
        step["effort"] = effort
    for step in main:
        if max_size is not None:
            step["max_size"] = max_size
            step.pop("headroom", None)
            step.pop("enough_kl", None)
        if step.get("effort") == "quick":
            # Rotation mixes quiet channels with loud ones, which only calibrated rounding can then tell apart.
            for preparation in plan.main.passes_of_type("PrepareDecoder"):
                preparation.setdefault("rotate", False)
