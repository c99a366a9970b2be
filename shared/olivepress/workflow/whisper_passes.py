"""The passes that only Whisper needs."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import Field

from olivepress.basics.devices import CPU
from olivepress.basics.progress import say
from olivepress.bundle import genai_config
from olivepress.graph import embeddings, io, rotate
from olivepress.graph.whisper import parts
from olivepress.methods.speech.cache_grids import measure_grids
from olivepress.methods.speech.padding import thin_padding
from olivepress.workflow.base_passes import Files, FolderPass, GraphPass, NoOptions, Notes, graph_of
from olivepress.workflow.export_whisper import export_whisper, write_halves


class ExportWhisper(FolderPass):
    """Hugging Face checkpoint to one float32 graph, from features to logits, that is proven to match PyTorch."""

    def write(self, model: Any, checkpoint: Path, folder: Path, options: NoOptions) -> Notes:
        return {"checks": list(map(asdict, export_whisper(checkpoint, folder)))}


class PrepareWhisper(GraphPass):
    """Edits that leave the model's outputs as they are and make it quantize better."""

    class Options(NoOptions):
        seed: int = Field(0, ge=0, description="Of the rotations.")

    def edit(self, graph: ir.Graph, files: Files, options: Options) -> Notes:
        say("Preparing the graph")
        rng = np.random.default_rng(options.seed)
        embeddings.share_tied_table(graph)
        embeddings.whiten_tied_table(graph, rng)
        rotated = [
            rotate.rotate_residual_stream(graph, rng, at, centre=True) for at in (parts.stream_entry(graph), None)
        ]
        rotate.rotate_value_heads(graph, rng)
        return {"residual_stream_rotated": all(rotated)}


class ThinPadding(FolderPass):
    """For the CPU: a clip shorter than 30 seconds costs less, because little of its padding is computed."""

    class Options(NoOptions):
        sinks: int = Field(96, ge=0, le=1000, description="Keep this many positions that draw much attention.")
        stride: int = Field(12, gt=1, description="Of the others, keep one in this many.")
        max_kl: float = Field(0.005, gt=0, description="Where thinning alone costs more, the padding stays whole.")

    def write(self, model: Any, checkpoint: Path, folder: Path, options: Options) -> Notes:
        thinned = io.load(path := graph_of(model))
        notes = thin_padding(thinned.graph, checkpoint, options.sinks, options.stride)
        if not (applied := notes["kl"] <= options.max_kl):
            say(f"The padding stays whole: thinning it would cost a KL of {notes['kl']}")
        io.save(thinned if applied else io.load(path), folder / io.GRAPH_FILE)
        return notes | {"applied": applied}


class SplitWhisper(FolderPass):
    """Cut the graph into GenAI's encoder and decoder, and set the target device."""

    graphs, depends_on_device = ("encoder", "decoder"), True

    class Options(NoOptions):
        int8_cache: bool = Field(False, description="For the CPU: keep the audio's keys and values in int8.")

    def write(self, model: Any, checkpoint: Path, folder: Path, options: Options) -> None:
        path, device = graph_of(model), self.device
        write_halves(path, folder, device is CPU, measure_grids(path) if options.int8_cache else ())
        config = genai_config.read(path.parent)
        genai_config.set_device(config, device)
        # Without its own, the encoder follows whatever an app sets for the decoder.
        del config["model"]["encoder"]["session_options"]
        genai_config.write(folder, config)
