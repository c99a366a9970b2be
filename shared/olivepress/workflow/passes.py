"""Our Olive passes. Each reads a folder with a graph and its GenAI files, and writes another."""

from abc import abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir
from olive.hardware import AcceleratorSpec
from olive.model import ONNXModelHandler
from olive.passes import Pass
from olive.passes.pass_config import PassConfigParam
from pydantic import BaseModel, ConfigDict, Field

from olivepress.basics.devices import device_with_provider
from olivepress.basics.files import empty_folder, remembered_digest
from olivepress.basics.progress import say
from olivepress.basics.source import find_source
from olivepress.bundle import genai_config, tokenizer
from olivepress.graph import embeddings, io, rotate
from olivepress.graph.float16 import convert_to_float16
from olivepress.graph.fuse_projections import fuse_projections
from olivepress.graph.last_token import keep_last_token
from olivepress.graph.rotary_tables import compute_rotary_tables
from olivepress.methods import probes, reference
from olivepress.methods.quantize.options import QuantizeOptions
from olivepress.methods.quantize.pipeline import Job, quantize
from olivepress.methods.ranges import peak_magnitudes
from olivepress.workflow import upstream
from olivepress.workflow.export import Exporter, export_decoder

Notes = dict[str, Any]


class NoOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Pass(Pass):
    """Declares its options as a pydantic model, and carries the checkpoint and each pass's notes along."""

    Options: ClassVar[type[BaseModel]] = NoOptions

    @classmethod
    def _default_config(cls, accelerator_spec: AcceleratorSpec) -> dict[str, PassConfigParam]:
        # Olive gets plain JSON values; `Options` does the validating.
        return {
            name: PassConfigParam(type_=Any, description=f.description) for name, f in cls.Options.model_fields.items()
        }

    def _run_for_config(self, model: Any, config: Any, output_model_path: str) -> ONNXModelHandler:
        options = self.Options(**config.model_dump(exclude_none=True))
        folder, before = empty_folder(Path(output_model_path)), model.model_attributes or {}
        checkpoint = Path(before.get("checkpoint") or find_source(model.model_path).fetch())
        notes = self.write(model, checkpoint, folder, options)
        written = [folder / name for name in (genai_config.FILE, *tokenizer.FILES) if (folder / name).exists()]
        attributes = {
            "checkpoint": str(checkpoint),
            "notes": before.get("notes", {}) | ({type(self).__name__: notes} if notes else {}),
            "additional_files": list(map(str, written)),
        }
        return ONNXModelHandler(str(folder), onnx_file_name=io.GRAPH_FILE, model_attributes=attributes)

    @abstractmethod
    def write(self, model: Any, checkpoint: Path, folder: Path, options: Any) -> Notes | None: ...


class _GraphPass(_Pass):
    def write(self, model: Any, checkpoint: Path, folder: Path, options: Any) -> Notes | None:
        path = Path(model.model_path)
        upstream.break_hard_links(path.parent)
        loaded = io.load(path)
        notes = self.edit(loaded.graph, _Files(path, checkpoint, folder), options)
        io.save(loaded, folder / io.GRAPH_FILE)
        return notes

    @abstractmethod
    def edit(self, graph: ir.Graph, files: "_Files", options: Any) -> Notes | None: ...


class _Files:
    def __init__(self, graph: Path, checkpoint: Path, output: Path) -> None:
        self.graph, self.checkpoint, self.output = graph, checkpoint, output
        self.config = genai_config.read(graph.parent)
        self.head_size: int = self.config["model"]["decoder"]["head_size"]


class ExportDecoder(_Pass):
    """Hugging Face checkpoint to a float32 graph that is proven to match PyTorch."""

    class Options(NoOptions):
        exporters: list[Exporter] = Field(["genai_builder", "mobius"], min_length=1, description="Tried in order.")

    def write(self, model: Any, checkpoint: Path, folder: Path, options: Options) -> Notes:
        exporter, checks = export_decoder(checkpoint, folder, options.exporters)
        return {"exporter": exporter, "checks": list(map(asdict, checks))}


class PrepareDecoder(_GraphPass):
    """Edits that leave the model's outputs as they are and make it quantize better."""

    class Options(NoOptions):
        fuse_projections: bool = Field(True, description="Compute an MLP's gate and up in one product.")
        rotate: bool = Field(True, description="Rotate the residual stream, where that is exact.")
        seed: int = Field(0, ge=0, description="Of the rotations.")

    def edit(self, graph: ir.Graph, files: _Files, options: Options) -> Notes:
        say("Preparing the graph")
        embeddings.share_tied_table(graph)
        rng = np.random.default_rng(options.seed)
        embeddings.whiten_tied_table(graph, rng)
        rotated = options.rotate and rotate.rotate_residual_stream(graph, rng)
        rotate.rotate_value_heads(graph, rng)
        if options.fuse_projections:
            fuse_projections(graph)
        return {"residual_stream_rotated": rotated}


class QuantizeWeights(_GraphPass):
    """Calibrated, mixed-precision MatMulNBits."""

    Options = QuantizeOptions

    def edit(self, graph: ir.Graph, files: _Files, options: QuantizeOptions) -> Notes:
        compute_rotary_tables(graph)
        return quantize(Job(graph, files.graph, files.checkpoint, _resume_folder(files)), options)


def _resume_folder(files: _Files) -> Path:
    """Beside Olive's `runs` folder, so that it outlives this run and goes with the cache."""
    weights = sorted(files.graph.parent.glob(f"{files.graph.name}*"))
    return files.output.parents[2] / "calibration" / "-".join(remembered_digest(path)[:12] for path in weights)


class LastTokenLogits(_GraphPass):
    """Reading a prompt computes logits for its last token only."""

    def edit(self, graph: ir.Graph, files: _Files, options: NoOptions) -> None:
        keep_last_token(graph)


class Float16(_GraphPass):
    """float16 for GPUs. Nodes whose values come near its limit stay in float32."""

    def edit(self, graph: ir.Graph, files: _Files, options: NoOptions) -> Notes:
        say("Looking for values that would overflow float16")
        source = reference.load_tokenizer(files.checkpoint)
        prompts = [reference.encode_prompt(source, prompt) for prompt in probes.RANGE_PROMPTS]
        prompts += [reference.encode(source, prompt) for prompt in probes.RANGE_PROMPTS]
        # Only the last token reaches the end of the graph, so first tokens need a run of their own.
        prompts += [ids[:1] for ids in prompts]
        return {"kept_in_float32": convert_to_float16(graph, peak_magnitudes(files.graph, prompts, files.head_size))}


class ConfigureGenAI(_GraphPass):
    """Make genai_config.json fit the finished graph and the target device."""

    class Options(NoOptions):
        max_length: int | None = Field(None, gt=1, description="By default 1024 to 4096, by the size of the cache.")

    @staticmethod
    def is_accelerator_agnostic(accelerator_spec: AcceleratorSpec) -> bool:
        return False

    def edit(self, graph: ir.Graph, files: _Files, options: Options) -> None:
        config, cache_type = files.config, graph.outputs[-1].dtype
        assert cache_type is not None
        config["model"]["decoder"]["filename"] = io.GRAPH_FILE
        genai_config.sync_inputs(config["model"]["decoder"], graph)
        genai_config.set_device(config, device_with_provider(self.accelerator_spec.execution_provider))
        genai_config.set_max_length(config, int(cache_type.itemsize), options.max_length)
        genai_config.write(files.output, config)


PASSES = (ExportDecoder, PrepareDecoder, QuantizeWeights, LastTokenLogits, Float16, ConfigureGenAI)
