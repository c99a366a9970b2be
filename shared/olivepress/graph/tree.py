"""A user's folder of exported graphs: find the one to quantize, read it, and copy the rest."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError

from olivepress.basics.errors import OlivepressError, UsageError, nearest
from olivepress.basics.files import overlap
from olivepress.basics.source import refuse_lfs_pointer
from olivepress.graph import io

DEFAULT_GRAPH = Path("text_core/asr_text_core.onnx")


class Tree:
    """Paths are relative to the root, and links are followed, as the Hub's cache is made of them."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise UsageError(f"The input {root} is not a folder.")
        self.root = root

    @cached_property
    def files(self) -> list[Path]:
        files = []
        for folder, _, names in os.walk(self.root, followlinks=True):
            here = Path(folder).absolute()
            relative = Path(folder).relative_to(self.root)
            if any(here.samefile(parent) for parent in here.parents[: len(relative.parts)]):
                raise UsageError(f"{folder} links to a folder that holds it.")
            files += [relative / name for name in sorted(names)]
        return files

    @property
    def graphs(self) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() == ".onnx"]

    def refuse_overlap(self, output: Path) -> None:
        for path in (self.root, *(self.root / entry for name in self.files for entry in (name.parent, name))):
            if overlap(path, output):
                raise UsageError(f"The output {output} overlaps the input {path}. Choose another --output-dir.")

    def find(self, graph: Path | None) -> Path:
        names = [path.as_posix() for path in self.graphs]
        if graph is None:
            if DEFAULT_GRAPH in self.graphs or len(self.graphs) == 1:
                return DEFAULT_GRAPH if DEFAULT_GRAPH in self.graphs else self.graphs[0]
            listed = f"Choose one with --graph: {', '.join(names)}." if names else "None ends in .onnx."
            raise UsageError(f"{self.root} has {len(names)} graphs. {listed}")
        if graph.is_absolute() or ".." in graph.parts:
            raise UsageError(f"The graph {graph} must be given by its path inside the input folder.")
        if graph not in self.files:
            raise UsageError(f"{self.root} has no {graph}. {nearest(graph.as_posix(), names)}")
        return graph

    def load(self, graph: Path) -> tuple[ir.Model, set[Path]]:
        """The model, whose weights are mapped one at a time when read, and the files that hold them."""
        model = parse(self.root / graph)
        weight_files = set()
        for tensor, replace in _external(model):
            name = self._weight_file(graph, tensor)
            weight_files.add(name)
            read = partial(_mapped, self.root / name, tensor)
            replace(ir.LazyTensor(read, tensor.dtype, tensor.shape, name=tensor.name))
        return model, weight_files

    def copy_rest(self, graph: Path, weights: set[Path], output: Path) -> None:
        """All but the graph and the weight files that no other graph needs."""
        left_out = {graph, *weights}
        for other in self.graphs:
            if weights and other != graph:
                left_out -= {_location(other, tensor) for tensor, _ in _external(parse(self.root / other))}
        for name in self.files:
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            if name not in left_out:
                shutil.copyfile(self.root / name, output / name)
                (output / name).chmod(stat.S_IMODE((self.root / name).stat().st_mode) | stat.S_IWUSR)

    def _weight_file(self, graph: Path, tensor: ir.ExternalTensor) -> Path:
        name = _location(graph, tensor)
        path = self.root / name
        if name.is_absolute() or ".." in name.parts or not path.is_file():
            raise OlivepressError(f"{graph} keeps its weights in {tensor.location}, which is not in {self.root}.")
        needed = (tensor.offset or 0) + tensor.nbytes
        if (size := path.stat().st_size) < needed:
            refuse_lfs_pointer(path)
            raise OlivepressError(f"{path} is truncated: it has {size} bytes and needs at least {needed}.")
        return name


def parse(path: Path) -> ir.Model:
    """As `io.load`, for a file that may be damaged."""
    refuse_lfs_pointer(path)
    try:
        return io.load(path)
    except DecodeError:
        raise OlivepressError(f"{path} is damaged or cut short: it is not an ONNX graph.") from None


def load_graph(path: Path) -> ir.Model:
    return load_with_files(path)[0]


def load_with_files(path: Path) -> tuple[ir.Model, list[Path]]:
    """One graph of a user's, and every file that it consists of."""
    model, weights = Tree(path.parent).load(Path(path.name))
    return model, [path, *(path.parent / name for name in sorted(weights))]


def _location(graph: Path, tensor: ir.ExternalTensor) -> Path:
    return Path(os.path.normpath(graph.parent / tensor.location))


def _external(model: ir.Model) -> Iterator[tuple[ir.ExternalTensor, Callable[[ir.TensorProtocol], None]]]:
    """Each tensor that is in another file, with a way to replace it."""
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(value.const_value, ir.ExternalTensor):
            yield value.const_value, partial(setattr, value, "const_value")
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                yield attribute.value, partial(_set_attribute, node, name)


def _set_attribute(node: ir.Node, name: str, tensor: ir.TensorProtocol) -> None:
    node.attributes[name] = ir.AttrTensor(name, tensor)


def _mapped(path: Path, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    raw = np.zeros(0, np.uint8)
    if tensor.nbytes:
        raw = np.asarray(np.memmap(path, np.uint8, "r", tensor.offset or 0, tensor.nbytes))
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(raw, tensor.dtype, shape=tensor.shape)
    return ir.Tensor(raw.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy()), tensor.dtype)
