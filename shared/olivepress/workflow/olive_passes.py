"""Each of our passes as an Olive pass, under its own name in this module."""

import functools
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import olive.passes
from olive.hardware import AcceleratorSpec
from olive.model import CompositeModelHandler, HfModelHandler, ONNXModelHandler
from olive.passes.pass_config import PassConfigParam

from olivepress.basics import memory, progress
from olivepress.basics.devices import CPU, device_with_provider
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import empty_folder
from olivepress.basics.source import local_revision
from olivepress.interfaces import registry
from olivepress.interfaces.passes import Pass, Step
from olivepress.interfaces.sources import checkpoint_of, source_of
from olivepress.workflow import upstream

INPUTS_DIGEST = "inputs_digest"
"""An option that the runner gives a pass, so that Olive's cache key covers the files and code which it reads."""
HALVE = "halve"
"""Another, for `Step.halve`."""
CHECKPOINT: ContextVar[Path | None] = ContextVar("checkpoint", default=None)
"""Where the model of the running build is. Olive's cache would remember where it was in an earlier one."""


class _Adapter(olive.passes.Pass):
    @classmethod
    def ours(cls) -> type[Pass]:
        """Looked up each time: Olive keeps the first class of a name, and a recipe's code may have changed since."""
        return registry.passes()[cls.__name__.lower()]

    @classmethod
    def is_accelerator_agnostic(cls, accelerator_spec: AcceleratorSpec) -> bool:
        return not cls.ours().depends_on_device

    @classmethod
    def _default_config(cls, accelerator_spec: AcceleratorSpec) -> dict[str, PassConfigParam]:
        # Olive gets plain JSON values; `Options` does the validating.
        return {name: PassConfigParam(type_=Any) for name in (*cls.ours().Options.model_fields, INPUTS_DIGEST, HALVE)}

    def _run_for_config(self, model: Any, config: Any, output_model_path: str) -> Any:
        ours = self.ours()
        options = ours.Options(**config.model_dump(exclude_none=True, exclude={INPUTS_DIGEST, HALVE}))
        folder = empty_folder(Path(output_model_path))
        graph = Path(model.model_path)
        is_cached = isinstance(model, ONNXModelHandler) and graph.is_relative_to(folder.parents[1])
        if is_cached:
            upstream.break_hard_links(graph.parent)
        checkpoint, origin = _checkpoint_of(model)
        device = device_with_provider(self.accelerator_spec.execution_provider or CPU.onnxruntime_provider)
        progress.begin(ours.__name__)
        notes = ours().run(Step(graph, checkpoint, folder, device, bool(getattr(config, HALVE))), options)
        memory.release()
        if is_cached and CHECKPOINT.get():
            upstream.drop_large_weights(graph.parent)
        earlier_notes = (model.model_attributes or {}).get("notes", {})
        attributes = {
            **origin,
            "notes": earlier_notes | ({ours.__name__: notes} if notes else {}),
            # Olive carries along what the earlier passes wrote, unless this one wrote it again.
            "additional_files": [str(path) for path in sorted(folder.iterdir()) if ".onnx" not in path.suffixes],
        }
        names = list(ours.graphs)
        if len(names) == 1:
            return ONNXModelHandler(str(folder), onnx_file_name=f"{names[0]}.onnx", model_attributes=attributes)
        parts = [ONNXModelHandler(str(folder), onnx_file_name=f"{name}.onnx") for name in names]
        return CompositeModelHandler(parts, names, str(folder), model_attributes=attributes)


def _checkpoint_of(model: Any) -> tuple[Path, dict[str, str]]:
    """Also what the next pass needs to find it again under plain Olive."""
    attributes = model.model_attributes or {}
    is_checkpoint = isinstance(model, HfModelHandler)
    if (current := CHECKPOINT.get()) and not is_checkpoint:
        return current, {}
    if "revision" in attributes and not is_checkpoint:
        checkpoint = Path(attributes["checkpoint"])
        if not (checkpoint.is_dir() and local_revision(checkpoint) == attributes["revision"]):
            raise OlivepressError(f"Olive's cache is of a model that is no longer in {checkpoint}. Clear that cache.")
    elif name := model.model_path if is_checkpoint else attributes.get("_name_or_path"):
        checkpoint = checkpoint_of(source_of(name))
    else:
        return Path(), {}
    return checkpoint, {"checkpoint": str(checkpoint), "revision": local_revision(checkpoint)}


@functools.cache
def _adapter(name: str) -> type[_Adapter]:
    return type(name, (_Adapter,), {"__module__": __name__})


def __getattr__(name: str) -> type[_Adapter]:
    if name.startswith("_") or name.lower() not in registry.passes():
        raise AttributeError(name)
    return _adapter(name)
