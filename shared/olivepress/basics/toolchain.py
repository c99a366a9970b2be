"""The code and packages that a build runs on."""

import os
import sys
from importlib import metadata
from pathlib import Path

from olivepress.basics.files import file_digest, files_in, key_of

_PACKAGES = {
    *("olivepress", "olive-ai", "mobius-onnx", "onnx", "onnx-ir", "onnxscript", "numpy", "torch"),
    *("onnxruntime", "onnxruntime-gpu", "onnxruntime-genai", "onnxruntime-genai-cuda", "onnxruntime-ep-webgpu"),
    *("peft", "safetensors", "tokenizers", "transformers"),
}


def package_versions() -> dict[str, str]:
    return {name: found.version for name in sorted(_PACKAGES) for found in metadata.distributions(name=name)}


def toolchain_key() -> str:
    package = Path(__file__).parents[1]
    code = [(name, file_digest(path)) for name, path in files_in(package).items() if path.suffix != ".pyc"]
    return key_of(code, package_versions())


def tune_pytorch() -> None:
    """Read when PyTorch starts. Huge pages spare large tensors most page faults, and MPS borrows what it lacks."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")


def silence_runtimes() -> None:
    """Turn telemetry off. A runtime that the caller imported first has read the variables, so it is told directly."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OLIVE_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    for name in ("onnxruntime", "onnxruntime_genai"):
        if name in sys.modules:
            sys.modules[name].disable_telemetry_events()
