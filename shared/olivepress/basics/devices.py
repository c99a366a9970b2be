"""The three devices that bundles are built for."""

from dataclasses import dataclass, field

from olivepress.basics.errors import UsageError, nearest


@dataclass(frozen=True)
class Device:
    name: str
    provider: str
    """GenAI's name for the execution provider."""
    onnxruntime_provider: str
    provider_options: dict[str, str] = field(default_factory=dict)


CPU = Device("cpu_and_mobile", "cpu", "CPUExecutionProvider")
# Graph capture needs fixed shapes, which a growing attention mask does not have.
CUDA = Device("cuda", "cuda", "CUDAExecutionProvider", {"enable_cuda_graph": "0"})
WEBGPU = Device("webgpu", "webgpu", "WebGpuExecutionProvider", {"enableGraphCapture": "0", "validationMode": "basic"})
DEVICES = (CPU, CUDA, WEBGPU)
_BY_NAME = {device.name: device for device in DEVICES} | {"cpu": CPU, "gpu": CUDA}


def device_named(name: str) -> Device:
    if name.lower() not in _BY_NAME:
        raise UsageError(f"Unknown device {name!r}. {nearest(name, _BY_NAME)}")
    return _BY_NAME[name.lower()]


def device_with_provider(onnxruntime_provider: str | None) -> Device:
    for device in DEVICES:
        if device.onnxruntime_provider == onnxruntime_provider:
            return device
    raise UsageError(f"No device uses the execution provider {onnxruntime_provider}.")
