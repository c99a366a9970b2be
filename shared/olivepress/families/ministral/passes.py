"""Ministral's passes."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from olivepress.families.ministral import FAMILY
from olivepress.interfaces.passes import ExportPass, GraphPass, NoOptions, Notes, Step

if TYPE_CHECKING:
    import onnx_ir as ir


class ExportMinistralDecoder(ExportPass):
    """Hugging Face checkpoint to a float32 decoder with grouped-query attention that is proven to match PyTorch."""

    family = FAMILY

    def run(self, step: Step, options: NoOptions) -> Notes:
        from olivepress.families.ministral.export import export_text

        return {"checks": list(map(asdict, export_text(step.checkpoint, step.output, step.halve)))}


class ExportVisionAndEmbedding(ExportPass):
    """The vision graph and the embedding graph, from mobius. The decoder is left out, so it can overwrite nothing."""

    family = FAMILY
    graphs = ("vision", "embedding")

    class Options(NoOptions):
        precision: Literal["fp32", "fp16"] = Field("fp32", description="With fp16, what would overflow stays fp32.")

    def run(self, step: Step, options: Options) -> Notes:
        from olivepress.families.ministral.export import export_vision, halve

        notes: Notes = {"checks": list(map(asdict, export_vision(step.checkpoint, step.output)))}
        if options.precision == "fp16":
            for name in self.graphs:
                graph = step.output / f"{name}.onnx"
                notes[f"{name}_kept_in_float32"] = halve(graph, FAMILY.task.range_feeds(graph, step.checkpoint))
        return notes


class DropTokenTable(GraphPass):
    """The decoder holds the token table, so the embedding graph only has to place the image features."""

    def edit(self, graph: ir.Graph, step: Step, options: NoOptions) -> None:
        from olivepress.families.ministral.export import drop_token_table

        drop_token_table(graph)
