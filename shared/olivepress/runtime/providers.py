"""Load a bundle in GenAI on a chosen execution provider."""

import functools
import importlib.util
import json
import re
from pathlib import Path
from typing import Any

import onnxruntime_genai as og

from olivepress.basics.devices import CPU, CUDA, WEBGPU, Device, device_named
from olivepress.basics.errors import OlivepressError, first_line
from olivepress.bundle import genai_config
from olivepress.runtime.sessions import default_threads, load_cuda_libraries

# How GenAI reports a missing package, driver or adapter.
_ABSENT = re.compile(
    "is not installed|not supported in this build|Failed to get a WebGPU adapter|Failed to load library"
    "|no CUDA-capable device|CUDA driver version is insufficient|Cuda interface not available"
)


@functools.cache
def _register_webgpu() -> bool:
    if importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
        return False
    import onnxruntime_ep_webgpu

    og.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    return True


def _can_move(settings: genai_config.Config) -> bool:
    """Only the decoder's provider can be changed. Graphs with no session options of their own follow it."""
    sections = genai_config.graph_sections(settings)
    return not any("session_options" in section for name, section in sections.items() if name != "decoder")


def load_on(bundle: Path, device: Device, threads: int | None = None, **session_options: Any) -> og.Model:
    settings = genai_config.read(bundle)
    options = {"session_options": {"intra_op_num_threads": threads or default_threads(), **session_options}}
    if device not in (CPU, genai_config.device_of(settings)) and not _can_move(settings):
        raise OlivepressError(f"GenAI cannot move all graphs of {bundle} to {device.provider}. Use cpu, or its own.")
    # An overlay puts any graph but the decoder on the CPU, and GenAI crashes if the decoder is then on a GPU.
    sections = genai_config.graph_sections(settings) if device is CPU else ["decoder"]
    try:
        if device is WEBGPU and not _register_webgpu():
            raise RuntimeError("the package onnxruntime-ep-webgpu is not installed")
        if device is CUDA:
            load_cuda_libraries()
        config = og.Config(str(bundle))
        config.overlay(json.dumps({"model": dict.fromkeys(sections, options)}))
        if device is CPU or device is not genai_config.device_of(settings):
            config.clear_providers()
            if device is not CPU:
                config.append_provider(device.provider)
        model = og.Model(config)
    except Exception as error:  # ONNX Runtime's own errors share no base class.
        # Reading graphs takes an import that a bundle which loads should not wait for.
        from olivepress.bundle import contents

        contents.require_whole(bundle)
        raise OlivepressError(f"GenAI cannot load {bundle} on {device.provider}: {first_line(error)}") from error
    if model.device_type.lower() != device.provider:
        raise OlivepressError(f"GenAI put {bundle} on {model.device_type}, not on {device.provider}.")
    return model


def load_on_gpu(bundle: Path, threads: int | None = None) -> og.Model | None:
    """A GPU bundle on its own provider, or else on WebGPU, whose float16 is real too. None if neither is here."""
    settings = genai_config.read(bundle)
    built_for = genai_config.device_of(settings)
    if built_for is CPU:
        return None
    candidates = [CUDA, WEBGPU] if built_for is CUDA and og.is_cuda_available() else [WEBGPU]
    for device in (device for device in candidates if device is built_for or _can_move(settings)):
        try:
            return load_on(bundle, device, threads)
        except OlivepressError as error:
            # A provider that is here but rejects the graph has found a real fault.
            if not _ABSENT.search(str(error.__cause__)):
                raise
    return None


def load_best(bundle: Path, provider: str | None, threads: int | None = None) -> og.Model:
    if provider is not None:
        return load_on(bundle, device_named(provider), threads)
    return load_on_gpu(bundle, threads) or load_on(bundle, CPU, threads)
