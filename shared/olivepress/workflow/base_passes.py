"""What our Olive passes share. Each reads a folder with a graph and its GenAI files, and writes another."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import onnx_ir as ir
from olive.hardware import AcceleratorSpec
from olive.model import CompositeModelHandler, ONNXModelHandler
from olive.passes import Pass
from olive.passes.pass_config import PassConfigParam
from pydantic import BaseModel, ConfigDict

from olivepress.basics.devices import Device, device_with_provider
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import empty_folder
from olivepress.basics.layouts import readable
from olivepress.basics.source import find_source, local_revision
from olivepress.bundle import genai_config
from olivepress.graph import io
from olivepress.workflow import upstream
from olivepress.workflow.config import CHECKPOINT, INPUTS_DIGEST

Notes = dict[str, Any]


class NoOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")


class FolderPass(Pass):
    """Declares its options as a pydantic model, and carries the checkpoint and each pass's notes along."""

    Options: ClassVar[type[BaseModel]] = NoOptions
    graphs: ClassVar[tuple[str, ...]] = (Path(io.GRAPH_FILE).stem,)
    depends_on_device: ClassVar[bool] = False

    @classmethod
    def is_accelerator_agnostic(cls, accelerator_spec: AcceleratorSpec) -> bool:
        return not cls.depends_on_device

    @property
    def device(self) -> Device:
        return device_with_provider(self.accelerator_spec.execution_provider)

    @classmethod
    def _default_config(cls, accelerator_spec: AcceleratorSpec) -> dict[str, PassConfigParam]:
        # Olive gets plain JSON values; `Options` does the validating.
        return {name: PassConfigParam(type_=Any) for name in (*cls.Options.model_fields, INPUTS_DIGEST)}

    def _run_for_config(self, model: Any, config: Any, output_model_path: str) -> Any:
        options = self.Options(**config.model_dump(exclude_none=True, exclude={INPUTS_DIGEST}))
        folder, before = empty_folder(Path(output_model_path)), model.model_attributes or {}
        checkpoint, origin = _checkpoint_of(model)
        notes = self.write(model, checkpoint, folder, options)
        # Olive carries along what the earlier passes wrote, unless this one wrote it again.
        written = [path for path in sorted(folder.iterdir()) if ".onnx" not in path.suffixes]
        attributes = {
            **origin,
            "notes": before.get("notes", {}) | ({type(self).__name__: notes} if notes else {}),
            "additional_files": list(map(str, written)),
        }
        if len(self.graphs) == 1:
            return ONNXModelHandler(str(folder), onnx_file_name=io.GRAPH_FILE, model_attributes=attributes)
        parts = [ONNXModelHandler(str(folder), onnx_file_name=f"{name}.onnx") for name in self.graphs]
        return CompositeModelHandler(parts, list(self.graphs), str(folder), model_attributes=attributes)

    @abstractmethod
    def write(self, model: Any, checkpoint: Path, folder: Path, options: Any) -> Notes | None: ...


def _checkpoint_of(model: Any) -> tuple[Path, dict[str, str]]:
    """Also what the next pass needs to find it again under plain Olive."""
    if checkpoint := CHECKPOINT.get(None):
        return checkpoint, {}
    if not isinstance(model, ONNXModelHandler):
        source = find_source(model.model_path)
        checkpoint = readable(source.fetch())
        return checkpoint, {"checkpoint": str(checkpoint), "revision": local_revision(checkpoint)}
    origin = {key: value for key, value in (model.model_attributes or {}).items() if key in ("checkpoint", "revision")}
    checkpoint = Path(origin.get("checkpoint", ""))
    if "revision" in origin and not (checkpoint.is_dir() and local_revision(checkpoint) == origin["revision"]):
        raise OlivepressError(f"Olive's cache is of a model that is no longer in {checkpoint}. Clear that cache.")
    return checkpoint, origin


def graph_of(model: Any) -> Path:
    upstream.break_hard_links(Path(model.model_path).parent)
    return Path(model.model_path)


class GraphPass(FolderPass):
    def write(self, model: Any, checkpoint: Path, folder: Path, options: Any) -> Notes | None:
        loaded = io.load(path := graph_of(model))
        notes = self.edit(loaded.graph, Files(path, checkpoint, folder), options)
        io.save(loaded, folder / io.GRAPH_FILE)
        return notes

    @abstractmethod
    def edit(self, graph: ir.Graph, files: Files, options: Any) -> Notes | None: ...


class Files:
    def __init__(self, graph: Path, checkpoint: Path, output: Path) -> None:
        self.graph, self.checkpoint, self.output = graph, checkpoint, output

    @property
    def config(self) -> genai_config.Config:
        return genai_config.read(self.graph.parent)

    @property
    def _model(self) -> genai_config.Config:
        return self.config["model"] if self.graph.with_name(genai_config.FILE).exists() else {}

    @property
    def head_size(self) -> int:
        """0 for a graph that is no decoder."""
        return int(self._model.get("decoder", {}).get("head_size", 0))

    @property
    def context(self) -> int:
        return int(self._model.get("context_length", 0))
