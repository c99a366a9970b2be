"""Float weights from a checkpoint that is published as AWQ, GPTQ or MXFP4."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olivepress.basics.errors import OlivepressError
from olivepress.interfaces.sources import write_widened

if TYPE_CHECKING:
    from torch import Tensor

_WIDTHS = {"awq": (4,), "gptq": (2, 4, 8), "mxfp4": (4,)}
_COMPANIONS = (".qzeros", ".scales", ".g_idx", "_scales")
# Where in a word of eight codes AWQ keeps each column.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_WORD = 32


def require_readable(quantization: dict[str, Any]) -> None:
    method = quantization.get("quant_method")
    bits = quantization.get("bits", 4)
    if bits not in _WIDTHS.get(str(method), ()) or _layout(quantization) not in ("gemm", "gptq", "gptq_v2"):
        found = f"{method}, {bits} bits, layout {_layout(quantization)}" if method in _WIDTHS else method
        raise OlivepressError(
            f"This checkpoint is already quantized ({found}). Only AWQ's gemm layout, GPTQ of 2, 4 or 8 bits, "
            "and MXFP4 can be read. Build from the float checkpoint it came from."
        )


def _layout(quantization: dict[str, Any]) -> str:
    key = "version" if quantization.get("quant_method") == "awq" else "checkpoint_format"
    return str(quantization.get(key) or "gemm").lower()


def write(shards: list[Path], folder: Path) -> None:
    write_widened(shards, folder, _float_weights)


def _float_weights(name: str, read: Callable[[str], Any], quantization: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    if name.endswith(".qweight"):
        module = name.removesuffix("qweight")
        parts = (read(module + part) for part in ("qweight", "qzeros", "scales", "g_idx"))
        yield f"{module}weight", _dequantized(quantization, *parts).T
    elif name.endswith("_blocks"):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        weight = name.removesuffix("_blocks")
        yield weight, convert_moe_packed_tensors(read(name), read(f"{weight}_scales"))
    elif not name.endswith(_COMPANIONS):
        yield name, read(name)


def _dequantized(
    quantization: dict[str, Any], packed: Tensor, packed_zeros: Tensor, scales: Tensor, groups: Tensor | None
) -> Tensor:
    """[inputs, outputs]. The width is read from the shapes, since GPTQ may give each layer its own."""
    import torch

    bits = _WORD * packed_zeros.shape[1] // scales.shape[1]
    shifts = torch.arange(0, _WORD, bits, dtype=torch.int32)

    def unpacked(words: Tensor) -> Tensor:
        return ((words[..., None] >> shifts) & (2**bits - 1)).flatten(1)

    if quantization["quant_method"] == "awq":
        shifts = shifts[_AWQ_PLACES]
        codes = unpacked(packed)
        zeros = unpacked(packed_zeros)
    else:
        codes = unpacked(packed.T).T
        # The first version of the format stores each zero point less one.
        zeros = (unpacked(packed_zeros) + (_layout(quantization) != "gptq_v2")) % 2**bits
    rows = torch.arange(len(codes)) // (len(codes) // len(scales)) if groups is None else groups.long()
    return (codes - zeros[rows]) * scales[rows].float()
