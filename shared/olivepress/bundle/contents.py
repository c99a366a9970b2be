"""Which files a bundle needs, how large it is, and whether they are whole."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import copy_plain
from olivepress.basics.source import refuse_lfs_pointer
from olivepress.bundle import genai_config, plain, tokenizer
from olivepress.bundle.plain import graph_names
from olivepress.graph import io


def _weights(bundle: Path, graph_name: str) -> list[ir.TensorProtocol]:
    path = bundle / graph_name
    _require_file(path)
    try:
        graphs = list(io.load(path).graphs())
    except DecodeError:
        raise OlivepressError(f"{path} is damaged or cut short: it is not an ONNX graph.") from None
    return [value.const_value for graph in graphs for value in graph.initializers.values() if value.const_value]


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise OlivepressError(f"{path} is missing.")
    refuse_lfs_pointer(path)


def model_files(bundle: Path) -> dict[str, int]:
    """Each graph and weight file, with the size that it must have at least."""
    sizes: dict[str, int] = {}
    for graph_name in graph_names(bundle):
        sizes[graph_name] = 1
        for tensor in _weights(bundle, graph_name):
            if isinstance(tensor, ir.ExternalTensor):
                name = (Path(graph_name).parent / tensor.location).as_posix()
                sizes[name] = max(sizes.get(name, 0), (tensor.offset or 0) + tensor.nbytes)
    return sizes


def require_whole(bundle: Path) -> None:
    for name, expected in model_files(bundle).items():
        _require_file(bundle / name)
        if (size := (bundle / name).stat().st_size) < expected:
            raise OlivepressError(f"{bundle / name} is truncated: it has {size} bytes and needs {expected}.")


def megabytes(bundle: Path) -> float:
    return sum((bundle / name).stat().st_size for name in model_files(bundle)) / 1e6


def tensors_by_size(bundle: Path) -> list[ir.TensorProtocol]:
    tensors = [tensor for name in graph_names(bundle) for tensor in _weights(bundle, name)]
    return sorted(tensors, key=lambda tensor: -tensor.nbytes)


def is_float32(bundle: Path) -> bool:
    matrices = [tensor for tensor in tensors_by_size(bundle) if len(tensor.shape) > 1]
    outputs = [output for name in graph_names(bundle) for output in io.load(bundle / name).graph.outputs]
    return {tensor.dtype for tensor in matrices[:16]} | {output.dtype for output in outputs} == {ir.DataType.FLOAT}


def settings_files(folder: Path, others: Sequence[str] = ()) -> list[str]:
    names = [plain.FILE if plain.is_plain(folder) else genai_config.FILE, *tokenizer.FILES, *others]
    return [name for name in names if (folder / name).exists()]


def copy_graph(folder: Path, target: Path) -> None:
    """The one graph of a folder, with its weights."""
    for path in folder.glob(f"{io.GRAPH_FILE}*"):
        copy_plain(path, target / path.name)


def copy_needed(folder: Path, bundle: Path, others: Sequence[str] = ()) -> None:
    """Plain copies of what GenAI reads, and nothing else that the tools left in the folder."""
    for name in [*model_files(folder), *settings_files(folder, others)]:
        copy_plain(folder / name, bundle / name)
