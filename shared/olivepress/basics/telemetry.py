"""Keep ONNX Runtime, GenAI and the Hub client from reporting usage. Olive is handled where it is imported."""

import os
import sys


def silence_runtimes() -> None:
    """The variables are read on import. A runtime that the caller imported first is told directly."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OLIVE_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    for name in ("onnxruntime", "onnxruntime_genai"):
        if name in sys.modules:
            sys.modules[name].disable_telemetry_events()
