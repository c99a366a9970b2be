"""Whisper's passes."""

from typing import TYPE_CHECKING

from pydantic import Field

from olivepress.basics.devices import CPU
from olivepress.basics.progress import doing, say
from olivepress.bundle import genai_config
from olivepress.families.whisper import FAMILY
from olivepress.interfaces.passes import ExportPass, GraphPass, NoOptions, Notes, Pass, Step

if TYPE_CHECKING:
    import onnx_ir as ir


class ExportWhisper(ExportPass):
    """Hugging Face checkpoint to one float32 graph, from features to logits, that is proven to match PyTorch."""

    family = FAMILY


class PrepareWhisper(GraphPass):
    """Edits that leave the model's outputs as they are and make it quantize better."""

    class Options(NoOptions):
        seed: int = Field(0, ge=0, description="Of the rotations.")

    def edit(self, graph: ir.Graph, step: Step, options: Options) -> Notes:
        import numpy as np

        from olivepress.families.whisper.assemble import stream_entry
        from olivepress.graph import embeddings, rotate

        doing("Preparing the graph")
        rng = np.random.default_rng(options.seed)
        embeddings.share_tied_table(graph)
        embeddings.whiten_tied_table(graph, rng)
        encoder_rotated = rotate.rotate_residual_stream(graph, rng, stream_entry(graph), centre=True)
        decoder_rotated = rotate.rotate_residual_stream(graph, rng, centre=True)
        rotate.rotate_value_heads(graph, rng)
        return {"residual_stream_rotated": encoder_rotated and decoder_rotated}


class ThinPadding(Pass):
    """A clip shorter than 30 seconds costs less, because little of its padding is computed.

    It does not count as lossy: a trace needs the same positions on both of its sides.
    """

    cpu_only = True

    class Options(NoOptions):
        sinks: int = Field(96, ge=0, le=1000, description="Keep this many positions that draw much attention.")
        stride: int = Field(12, gt=1, description="Of the others, keep one in this many.")
        max_kl: float = Field(0.005, gt=0, description="Where thinning alone costs more, the padding stays whole.")

    def run(self, step: Step, options: Options) -> Notes:
        from olivepress.families.whisper.padding import thin_padding
        from olivepress.graph import io

        thinned = io.load(step.graph)
        notes = thin_padding(thinned.graph, step.checkpoint, options.sinks, options.stride)
        applied = notes["kl"] <= options.max_kl
        if not applied:
            say(f"The padding stays whole: thinning it would cost a KL of {notes['kl']}")
        io.save(thinned if applied else io.load(step.graph), step.output / io.GRAPH_FILE)
        return notes | {"applied": applied}


class SplitWhisper(Pass):
    """Cut the graph into GenAI's encoder and decoder, and set the target device."""

    graphs = ("encoder", "decoder")
    depends_on_device = True
    cpu_only_options = lossy_options = ("int8_cache",)

    class Options(NoOptions):
        int8_cache: bool = Field(False, description="Keep the audio's keys and values in int8.")

    def run(self, step: Step, options: Options) -> None:
        from olivepress.families.whisper.cache_grids import measure_grids
        from olivepress.families.whisper.export import write_halves

        grids = measure_grids(step.graph) if options.int8_cache else ()
        write_halves(step.graph, step.output, step.device is CPU, grids)
        config = genai_config.read(step.graph.parent)
        genai_config.set_device(config, step.device)
        # Without its own, the encoder follows whatever an app sets for the decoder.
        del config["model"]["encoder"]["session_options"]
        genai_config.write(step.output, config)
