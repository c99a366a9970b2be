"""Ministral 3: a decoder, a vision graph and an embedding graph, each from a config of its own."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olivepress.basics.checks import Check
from olivepress.basics.devices import Device
from olivepress.families.ministral import fp8
from olivepress.interfaces.sources import converted
from olivepress.tasks.vision import VisionFamily

if TYPE_CHECKING:
    from olivepress.tasks.vision.source import Preparer


class Ministral(VisionFamily):
    recipe = "ministral"
    model_types = genai_types = ("mistral3",)
    source_class = "Mistral3ForConditionalGeneration"

    def require(self, checkpoint: Path) -> None:
        from olivepress.families.ministral.export import require_ministral

        require_ministral(checkpoint)

    def readable(self, checkpoint: Path) -> Path:
        return converted(checkpoint, fp8.write) if fp8.is_fp8(checkpoint) else checkpoint

    def export(self, checkpoint: Path, folder: Path) -> list[Check]:
        from olivepress.families.ministral.export import export_text

        return export_text(checkpoint, folder)

    def gather(self, outputs: Mapping[str, Path], checkpoint: Path, bundle: Path) -> None:
        from olivepress.families.ministral.settings import gather

        gather(outputs, checkpoint, bundle)

    def reconfigure(self, old: Path, checkpoint: Path, bundle: Path, device: Device, max_length: int | None) -> None:
        from olivepress.families.ministral.settings import reconfigure

        reconfigure(old, checkpoint, bundle, device, max_length)

    def preparer(self, checkpoint: Path) -> Preparer:
        from olivepress.families.ministral.source import PixtralPreparer

        return PixtralPreparer(checkpoint)

    def open(self, bundle: Path, provider: str | None, threads: int | None = None, **options: Any) -> Any:
        from olivepress.families.ministral.model import ImageInputs
        from olivepress.runtime.providers import load_best
        from olivepress.tasks.text.model import TextModel

        model = TextModel(bundle, load_best(bundle, provider, threads))
        model.images = ImageInputs(bundle, model.tokenizer)
        return model


FAMILY = Ministral()
