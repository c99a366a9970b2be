"""The passes for decoders, those for every model, and the list of all."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import Field

from olivepress.basics.files import remembered_digest
from olivepress.basics.progress import say
from olivepress.bundle import genai_config
from olivepress.graph import embeddings, io, rotate
from olivepress.graph.fuse_projections import fuse_projections
from olivepress.graph.last_token import keep_last_token
from olivepress.graph.qwen3_asr import encoder
from olivepress.graph.rotary_tables import compute_rotary_tables
from olivepress.graph.whisper import split
from olivepress.graph.whisper.parts import is_whisper
from olivepress.methods.any_graph import rewrite, survey
from olivepress.methods.any_graph.options import GraphOptions
from olivepress.methods.any_graph.tree import Tree
from olivepress.methods.graph_inputs import calibration_for
from olivepress.methods.quantize.options import QuantizeOptions
from olivepress.methods.quantize.pipeline import Job, quantize
from olivepress.workflow.base_passes import Files, FolderPass, GraphPass, NoOptions, Notes
from olivepress.workflow.export import Exporter, export_decoder
from olivepress.workflow.half_passes import Float16, Parity
from olivepress.workflow.image_passes import ExportClassifier, PrepareClassifier, QuantizeStatic
from olivepress.workflow.ministral_passes import DropTokenTable, ExportMinistralDecoder, ExportVisionAndEmbedding
from olivepress.workflow.qwen3_asr_passes import ExportQwen3Asr, SplitQwen3Asr
from olivepress.workflow.search_passes import ExclusionSearch, ExportSeq2Seq, SplitSeq2Seq
from olivepress.workflow.whisper_passes import ExportWhisper, PrepareWhisper, SplitWhisper, ThinPadding


class ExportDecoder(FolderPass):
    """Hugging Face checkpoint to a float32 graph that is proven to match PyTorch."""

    class Options(NoOptions):
        exporters: list[Exporter] = Field(["genai_builder", "mobius"], min_length=1, description="Tried in order.")

    def write(self, model: Any, checkpoint: Path, folder: Path, options: Options) -> Notes:
        exporter, checks = export_decoder(checkpoint, folder, options.exporters)
        return {"exporter": exporter, "checks": list(map(asdict, checks))}


class PrepareDecoder(GraphPass):
    """Edits that leave the model's outputs as they are and make it quantize better."""

    class Options(NoOptions):
        fuse_projections: bool = Field(True, description="Compute an MLP's gate and up in one product.")
        rotate: bool = Field(True, description="Rotate the residual stream, where that is exact.")
        seed: int = Field(0, ge=0, description="Of the rotations.")

    def edit(self, graph: ir.Graph, files: Files, options: Options) -> Notes:
        say("Preparing the graph")
        embeddings.share_tied_table(graph)
        rng = np.random.default_rng(options.seed)
        embeddings.whiten_tied_table(graph, rng)
        rotated = options.rotate and rotate.rotate_residual_stream(graph, rng)
        if options.rotate and encoder.is_qwen3_asr(graph):
            rotated &= rotate.rotate_residual_stream(graph, rng, encoder.stream_start(graph), centre=True)
        rotate.rotate_value_heads(graph, rng)
        if options.fuse_projections:
            fuse_projections(graph)
        return {"residual_stream_rotated": rotated}


class QuantizeWeights(GraphPass):
    """Calibrated, mixed-precision MatMulNBits."""

    Options = QuantizeOptions

    def edit(self, graph: ir.Graph, files: Files, options: QuantizeOptions) -> Notes:
        compute_rotary_tables(graph)
        samples = Path(options.samples) if options.samples else None
        calibration = calibration_for(graph, files.checkpoint, samples, files.context)
        job = Job(graph, files.graph, calibration, _resume_folder(files), files.head_size)
        if is_whisper(graph):
            job.reserve = split.added_bytes(
                *map(files.config["model"]["decoder"].get, ("num_hidden_layers", "hidden_size"))
            )
        return quantize(job, options)


def _resume_folder(files: Files) -> Path:
    """Beside Olive's `runs` folder, so that it outlives this run and goes with the cache."""
    weights = sorted(files.graph.parent.glob(f"{files.graph.name}*"))
    return files.output.parents[2] / "calibration" / "-".join(remembered_digest(path)[:12] for path in weights)


class QuantizeGraph(FolderPass):
    """Uncalibrated n-bit weights for any ONNX graph."""

    Options = GraphOptions

    def write(self, model: Any, checkpoint: Path, folder: Path, options: GraphOptions) -> Notes:
        path = Path(model.model_path)
        loaded, _ = Tree(path.parent).load(Path(path.name))
        if options.quant_format == "QDQ":
            rewrite.allow_qdq(loaded)
        found = survey.survey(loaded.graph, options)
        notes = survey.summary(loaded.graph, found, options)
        rewrite.rewrite(loaded, found, options)
        io.save(loaded, folder / io.GRAPH_FILE)
        return notes


class LastTokenLogits(GraphPass):
    """Reading a prompt computes logits for its last token only."""

    def edit(self, graph: ir.Graph, files: Files, options: NoOptions) -> None:
        keep_last_token(graph)


class ConfigureGenAI(GraphPass):
    """Make genai_config.json fit the finished graph and the target device."""

    class Options(NoOptions):
        max_length: int | None = Field(None, gt=1, description="By default 1024 to 4096, by the size of the cache.")

    depends_on_device = True

    def edit(self, graph: ir.Graph, files: Files, options: Options) -> None:
        config, device = files.config, self.device
        config["model"]["decoder"]["filename"] = io.GRAPH_FILE
        genai_config.fit_decoder(config, graph, device, options.max_length)
        genai_config.write(files.output, config)


PASSES = (
    *(ExportDecoder, PrepareDecoder, LastTokenLogits, ConfigureGenAI),
    *(ExportWhisper, PrepareWhisper, ThinPadding, SplitWhisper),
    *(ExportMinistralDecoder, ExportVisionAndEmbedding, DropTokenTable),
    *(ExportQwen3Asr, SplitQwen3Asr),
    *(QuantizeWeights, QuantizeGraph, ExclusionSearch, Float16, Parity),
    *(ExportSeq2Seq, SplitSeq2Seq),
    *(ExportClassifier, PrepareClassifier, QuantizeStatic),
)
