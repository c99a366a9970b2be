"""The passes that only Ministral needs."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir
from pydantic import Field

from olivepress.graph import io
from olivepress.graph.float16 import convert_to_float16
from olivepress.graph.ministral.token_table import drop_token_table
from olivepress.methods.graph_inputs import range_feeds
from olivepress.methods.parity.repair import scan
from olivepress.workflow.base_passes import Files, FolderPass, GraphPass, NoOptions, Notes
from olivepress.workflow.export_ministral import export_text, export_vision


class ExportMinistralDecoder(FolderPass):
    """Hugging Face checkpoint to a float32 decoder with grouped-query attention that is proven to match PyTorch."""

    def write(self, model: Any, checkpoint: Path, folder: Path, options: NoOptions) -> Notes:
        return {"checks": list(map(asdict, export_text(checkpoint, folder)))}


class ExportVisionAndEmbedding(FolderPass):
    """The vision graph and the embedding graph, from mobius. The decoder is left out, so it can overwrite nothing."""

    graphs = ("vision", "embedding")

    class Options(NoOptions):
        precision: Literal["fp32", "fp16"] = Field("fp32", description="With fp16, what would overflow stays fp32.")

    def write(self, model: Any, checkpoint: Path, folder: Path, options: Options) -> Notes:
        notes: Notes = {"checks": list(map(asdict, export_vision(checkpoint, folder)))}
        for name in self.graphs if options.precision == "fp16" else ():
            whole = io.load(path := folder / f"{name}.onnx")
            found = scan(path, range_feeds(whole.graph, checkpoint))
            convert_to_float16(whole.graph, found.peaks, found.kept)
            notes[f"{name}_kept_in_float32"] = found.kept
            (halved := folder / "halved").mkdir()
            io.save(whole, halved / path.name)
            for file in halved.iterdir():
                file.replace(folder / file.name)
            halved.rmdir()
        return notes


class DropTokenTable(GraphPass):
    """The decoder holds the token table, so the embedding graph only has to place the image features."""

    def edit(self, graph: ir.Graph, files: Files, options: NoOptions) -> None:
        drop_token_table(graph)
