"""Where PyTorch computes, and in which type."""

from collections.abc import Callable

import torch

from olivepress.basics.errors import first_line
from olivepress.basics.progress import say


def best_device() -> torch.device:
    """For work of many small steps, or that must be exact."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def heavy_device() -> torch.device:
    """For large products, which Apple's GPU also does well."""
    return torch.device("mps") if torch.backends.mps.is_available() else best_device()


def on_heavy_device[Result](work: Callable[[torch.device], Result]) -> Result:
    """On the CPU, if the GPU lacks an operator, a type or the memory. PyTorch has no one error for those."""
    device = heavy_device()
    if device.type != "cpu":
        try:
            return work(device)
        except (RuntimeError, TypeError) as error:
            say(f"Going on with the CPU, because {device.type} failed: {first_line(error)[:160]}")
    return work(torch.device("cpu"))


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively; emulated, it is far slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32
