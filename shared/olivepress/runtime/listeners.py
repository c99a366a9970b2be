"""Open a speech bundle of either kind."""

from pathlib import Path

import onnxruntime_genai as og

from olivepress.basics.errors import UsageError
from olivepress.bundle import genai_config
from olivepress.runtime.qwen_speech import QwenModel
from olivepress.runtime.speech import SpeechModel


def open_listener(bundle: Path, loaded: og.Model, context: str | None = None) -> SpeechModel | QwenModel:
    if genai_config.model_type(bundle) == genai_config.QWEN3_ASR:
        return QwenModel(bundle, loaded, context or "")
    if context is not None:
        raise UsageError("--context would have no effect: it is for Qwen3-ASR, and this is Whisper.")
    return SpeechModel(bundle, loaded)
