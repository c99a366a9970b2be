"""The passes for decoders, also those inside larger models."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from olivepress.basics.progress import doing
from olivepress.bundle import genai_config
from olivepress.families.decoder import FAMILY
from olivepress.interfaces.passes import ExportPass, GraphPass, NoOptions, Notes, Step

if TYPE_CHECKING:
    import onnx_ir as ir

Exporter = Literal["genai_builder", "mobius"]


class ExportDecoder(ExportPass):
    """Hugging Face checkpoint to a float32 graph that is proven to match PyTorch."""

    family = FAMILY

    class Options(NoOptions):
        exporters: list[Exporter] = Field(["genai_builder", "mobius"], min_length=1, description="Tried in order.")

    def run(self, step: Step, options: Options) -> Notes:
        from olivepress.families.decoder.export import export_decoder

        exporter, checks = export_decoder(step.checkpoint, step.output, options.exporters, step.halve)
        return {"exporter": exporter, "checks": list(map(asdict, checks))}


class PrepareDecoder(GraphPass):
    """Edits that leave the model's outputs as they are and make it quantize better."""

    takes_halved = True

    class Options(NoOptions):
        fuse_projections: bool = Field(True, description="Compute an MLP's gate and up in one product.")
        rotate: bool = Field(True, description="Rotate the residual stream, where that is exact.")
        seed: int = Field(0, ge=0, description="Of the rotations.")

    @classmethod
    def adjust(cls, options: dict[str, Any], effort: str | None) -> None:
        if effort == "quick":
            # Rotation mixes quiet channels with loud ones, which only calibrated rounding can then tell apart.
            options.setdefault("rotate", False)

    def edit(self, graph: ir.Graph, step: Step, options: Options) -> Notes:
        import numpy as np

        from olivepress.families.decoder.edits import fuse_projections
        from olivepress.graph import embeddings, rotate

        doing("Preparing the graph")
        embeddings.share_tied_table(graph)
        rng = np.random.default_rng(options.seed)
        embeddings.whiten_tied_table(graph, rng)
        rotated = options.rotate and rotate.rotate_residual_stream(graph, rng)
        if options.rotate:
            for start in step.family.side_streams(graph):
                rotated &= rotate.rotate_residual_stream(graph, rng, start, centre=True)
        rotate.rotate_value_heads(graph, rng)
        if options.fuse_projections:
            fuse_projections(graph)
        return {"residual_stream_rotated": rotated}


class LastTokenLogits(GraphPass):
    """Reading a prompt computes logits for its last token only."""

    def edit(self, graph: ir.Graph, step: Step, options: NoOptions) -> None:
        from olivepress.families.decoder.edits import keep_last_token

        keep_last_token(graph)


class ConfigureGenAI(GraphPass):
    """Make genai_config.json fit the finished graph and the target device."""

    depends_on_device = True

    class Options(NoOptions):
        max_length: int | None = Field(None, gt=1, description="By default 4096, or 8192 with images.")

    def edit(self, graph: ir.Graph, step: Step, options: Options) -> None:
        config = genai_config.read(step.graph.parent)
        config["model"]["decoder"]["filename"] = "model.onnx"
        genai_config.fit_decoder(config, graph, step.device, options.max_length)
        genai_config.write(step.output, config)
