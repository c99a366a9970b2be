"""Open a speech bundle of either kind."""

from pathlib import Path

from olivepress.basics.errors import UsageError
from olivepress.bundle import genai_config
from olivepress.runtime import providers
from olivepress.runtime.qwen_speech import QwenModel
from olivepress.runtime.speech import SpeechModel


def open_listener(
    bundle: Path, provider: str | None, threads: int | None = None, context: str | None = None
) -> SpeechModel | QwenModel:
    loaded = providers.load_best(bundle, provider, threads)
    if genai_config.model_type(bundle) == genai_config.QWEN3_ASR:
        return QwenModel(bundle, loaded, context or "")
    if context is not None:
        raise UsageError("--context would have no effect: it is for Qwen3-ASR, and this is Whisper.")
    return SpeechModel(bundle, loaded)
