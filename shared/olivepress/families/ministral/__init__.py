"""Ministral 3: a decoder, a vision graph and an embedding graph, each from a config of its own."""

from pathlib import Path
from typing import Any

from olivepress.families.ministral import fp8
from olivepress.interfaces.sources import converted
from olivepress.interfaces.task import lazy
from olivepress.tasks.vision import VisionFamily


class Ministral(VisionFamily):
    recipe = "ministral"
    model_types = genai_types = ("mistral3",)
    source_class = "Mistral3ForConditionalGeneration"

    require = lazy("export:require_ministral")
    export = lazy("export:export_text")
    gather = lazy("settings:gather")
    reconfigure = lazy("settings:reconfigure")
    preparer = lazy("source:PixtralPreparer")

    def readable(self, checkpoint: Path) -> Path:
        return converted(checkpoint, fp8.write) if fp8.is_fp8(checkpoint) else checkpoint

    def open(self, bundle: Path, provider: str | None, threads: int | None = None, **options: Any) -> Any:
        from olivepress.families.ministral.model import ImageInputs
        from olivepress.runtime.providers import load_best
        from olivepress.tasks.text.model import TextModel

        model = TextModel(bundle, load_best(bundle, provider, threads))
        model.images = ImageInputs(bundle, model.tokenizer)
        return model


FAMILY = Ministral()
