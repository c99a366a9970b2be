"""Qwen3-ASR: an audio encoder in front of a Qwen3 decoder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from olivepress.basics.checks import Check
from olivepress.basics.errors import UsageError
from olivepress.basics.files import read_json
from olivepress.families.qwen3_asr import layout
from olivepress.interfaces.sources import converted
from olivepress.tasks.speech import SpeechFamily

if TYPE_CHECKING:
    import onnx_ir as ir
    import torch

    from olivepress.tasks.speech.calibration import SpeechSource
    from olivepress.tasks.speech.proof import Comparison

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

    def require(self, checkpoint: Path) -> None:
        from olivepress.families.qwen3_asr.export import require_qwen3_asr

        require_qwen3_asr(checkpoint)

    def readable(self, checkpoint: Path) -> Path:
        is_original = layout.is_original(read_json(checkpoint / "config.json"))
        return converted(checkpoint, layout.write) if is_original else checkpoint

    def export(self, checkpoint: Path, folder: Path) -> list[Check]:
        from olivepress.families.qwen3_asr.export import export_qwen3_asr

        return export_qwen3_asr(checkpoint, folder)

    def side_streams(self, graph: ir.Graph) -> list[ir.Value]:
        from olivepress.families.qwen3_asr.encoder import stream_start

        return [stream_start(graph)]

    def load_source(self, checkpoint: Path, dtype: torch.dtype) -> SpeechSource:
        from olivepress.families.qwen3_asr.source import QwenSource

        return QwenSource(checkpoint, dtype)

    def comparison(self) -> Comparison:
        from olivepress.families.qwen3_asr import source

        return source

    def open(self, bundle: Path, provider: str | None, threads: int | None = None, **options: Any) -> Any:
        from olivepress.families.qwen3_asr.model import QwenModel
        from olivepress.runtime.providers import load_best

        if (options.get("batch_size") or 1) > 1:
            raise UsageError("GenAI runs Qwen3-ASR on one window at a time, so batch_size must be 1.")
        return QwenModel(bundle, load_best(bundle, provider, threads), options.get("context") or "")


FAMILY = Qwen3Asr()
