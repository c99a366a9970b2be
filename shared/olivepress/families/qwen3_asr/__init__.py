"""Qwen3-ASR: an audio encoder in front of a Qwen3 decoder."""

from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError
from olivepress.basics.files import read_json
from olivepress.families.qwen3_asr import layout
from olivepress.interfaces.sources import converted
from olivepress.interfaces.task import lazy
from olivepress.tasks.speech import SpeechFamily

# GenAI has no type for Qwen3-ASR, and this one has the same three graphs.
GENAI_TYPE = "lfm2_audio"
GRAPHS = ("speech", "embedding", "decoder")


class Qwen3Asr(SpeechFamily):
    recipe = "qwen3_asr"
    model_types = ("qwen3_asr",)
    genai_types = (GENAI_TYPE,)
    source_class = "Qwen3ASRForConditionalGeneration"
    card_note = (
        f"GenAI has no model type for Qwen3-ASR, so the bundle borrows `{GENAI_TYPE}`, "
        "which other releases may run differently."
    )

    require = lazy("export:require_qwen3_asr")
    export = lazy("export:export_qwen3_asr")
    side_streams = lazy("graphs:side_streams")
    load_source = lazy("source:QwenSource")
    comparison = lazy("source:")

    def readable(self, checkpoint: Path) -> Path:
        is_original = layout.is_original(read_json(checkpoint / "config.json"))
        return converted(checkpoint, layout.write) if is_original else checkpoint

    def open(self, bundle: Path, provider: str | None, threads: int | None = None, **options: Any) -> Any:
        from olivepress.families.qwen3_asr.model import QwenModel
        from olivepress.runtime.providers import load_best

        if (options.get("batch_size") or 1) > 1:
            raise UsageError("GenAI runs Qwen3-ASR on one window at a time, so batch_size must be 1.")
        return QwenModel(bundle, load_best(bundle, provider, threads), options.get("context") or "")


FAMILY = Qwen3Asr()
