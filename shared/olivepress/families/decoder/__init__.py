"""Decoder-only language models, exported by GenAI's builder or by mobius."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from olivepress.basics.checks import Check
from olivepress.basics.files import read_json
from olivepress.families.decoder import text_only, widen
from olivepress.interfaces.family import Family
from olivepress.interfaces.sources import converted
from olivepress.interfaces.task import lazy
from olivepress.tasks.text import TASK


class Decoder(Family):
    task = TASK
    recipe = "llm"
    is_fallback = True
    ownerless_ids = ("distilgpt2", "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
    source_class = "AutoModelForCausalLM"

    require = lazy("export:require_decoder")
    adopt = lazy("export:adopt_decoder")

    def recipe_for(self, config: Mapping[str, Any]) -> str:
        return "gpt2" if config.get("model_type") == "gpt2" else self.recipe

    def source_facts(self, config: Mapping[str, Any]) -> dict[str, str]:
        is_part = config.get("model_type") in text_only.MODEL_TYPES
        return {"note": "It holds the language model alone, and takes text only."} if is_part else {}

    def readable(self, checkpoint: Path) -> Path:
        if read_json(checkpoint / "config.json").get("quantization_config"):
            checkpoint = converted(checkpoint, widen.write)
        return text_only.language_model_of(checkpoint)

    def export(self, checkpoint: Path, folder: Path) -> list[Check]:
        from olivepress.families.decoder.export import export_decoder

        return export_decoder(checkpoint, folder)[1]

    def open(self, bundle: Path, provider: str | None, threads: int | None = None, **options: Any) -> Any:
        from olivepress.runtime.providers import load_best
        from olivepress.tasks.text.model import TextModel

        return TextModel(bundle, load_best(bundle, provider, threads))


FAMILY = Decoder()
