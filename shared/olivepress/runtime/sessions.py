"""Open plain ONNX graphs in ONNX Runtime, on a chosen execution provider."""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil
from onnxruntime.datasets import get_example

from olivepress.basics.devices import CPU, CUDA, WEBGPU, Device, device_named
from olivepress.basics.errors import OlivepressError, first_line
from olivepress.bundle import plain
from olivepress.graph.feeds import Feeds


def default_threads() -> int:
    """One for each core that this process may use. GenAI's own default is half the logical cores."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def is_software(provider: str) -> bool:
    """A software adapter has true float16, and a speed that says nothing."""
    return provider == WEBGPU.provider and os.environ.get("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER") == "1"


@functools.cache
def _webgpu_devices() -> list[ort.OrtEpDevice]:
    if importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
        return []
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("olivepress-webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()][:1]


@functools.cache
def load_cuda_libraries() -> None:
    """Those that came as Python packages are on no search path."""
    with contextlib.redirect_stdout(sys.stderr):
        ort.preload_dlls()


@functools.cache
def _cuda_works() -> bool:
    """The package lists the provider whether or not there is a GPU, and a driver that is new enough."""
    if CUDA.onnxruntime_provider not in ort.get_available_providers():
        return False
    load_cuda_libraries()
    with contextlib.redirect_stdout(sys.stderr):
        trial = ort.InferenceSession(get_example("mul_1.onnx"), providers=[CUDA.onnxruntime_provider])
    return CUDA.onnxruntime_provider in trial.get_providers()


def is_present(device: Device) -> bool:
    return bool(_webgpu_devices()) if device == WEBGPU else device == CPU or _cuda_works()


def best_device(built_for: Device) -> Device:
    """A GPU bundle's own provider, or else WebGPU, whose float16 is real too, or else the CPU."""
    candidates = [] if built_for is CPU else [built_for, WEBGPU]
    return next(filter(is_present, candidates), CPU)


def device_for(bundle: Path, provider: str | None) -> Device:
    return device_named(provider) if provider else best_device(plain.device_of(bundle))


class Session:
    def __init__(self, graph: Path, device: Device = CPU, threads: int | None = None, spin: bool = True) -> None:
        """`spin` keeps idle threads awake, which pays only where one session does nearly all the work."""
        if not is_present(device):
            raise OlivepressError(f"The {device.provider} provider is not available on this machine.")
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads or default_threads()
        options.log_severity_level = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
        if device == WEBGPU:
            options.add_provider_for_devices(_webgpu_devices(), {})
        try:
            providers = None if device == WEBGPU else [device.onnxruntime_provider]
            self.runtime = ort.InferenceSession(graph, options, providers, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's own errors share no base class.
            message = f"ONNX Runtime cannot load {graph} on {device.provider}: {first_line(error)}"
            raise OlivepressError(message) from error
        if self.runtime.get_providers()[0] != device.onnxruntime_provider:
            raise OlivepressError(f"ONNX Runtime could not put {graph} on {device.provider}.")
        self.inputs = {value.name: value for value in self.runtime.get_inputs()}
        self.outputs = [value.name for value in self.runtime.get_outputs()]
        self._types = {name: numpy_type(value.type) for name, value in self.inputs.items()}

    def run(self, feeds: Mapping[str, np.ndarray], outputs: list[str] | None = None) -> Feeds:
        """Takes the feeds that the graph has inputs for, in the types that it wants."""
        with np.errstate(over="ignore"):
            given = {name: np.asarray(feeds[name], dtype) for name, dtype in self._types.items()}
        return dict(zip(outputs or self.outputs, self.runtime.run(outputs, given), strict=True))


def numpy_type(described: str) -> np.dtype:
    """From a description such as `tensor(float)`."""
    name = described.removeprefix("tensor(").removesuffix(")")
    return np.dtype({"float": "float32", "string": "object"}.get(name, name))
