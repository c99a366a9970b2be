"""The passes that convert a graph to float16."""

from pathlib import Path

import onnx_ir as ir
from pydantic import Field

from olivepress.basics.errors import CheckFailed, OlivepressError
from olivepress.graph.float16 import FULL, convert_to_float16
from olivepress.methods.graph_inputs import range_feeds, sample_feeds
from olivepress.methods.parity import repair
from olivepress.workflow.base_passes import Files, GraphPass, NoOptions, Notes


def _convert(graph: ir.Graph, found: repair.Scan, kept: list[str]) -> Notes:
    convert_to_float16(graph, found.peaks, set(kept))
    for cache in (value for value in graph.outputs if str(value.name).startswith("present") and value.dtype == FULL):
        raise OlivepressError(f"The attention behind {cache.name} overflows float16. Build without float16.")
    return {"kept_in_float32": kept}


class Float16(GraphPass):
    """float16 for GPUs. Nodes whose values come near its limit in a range scan stay in float32."""

    def edit(self, graph: ir.Graph, files: Files, options: NoOptions) -> Notes:
        found = repair.scan(files.graph, range_feeds(graph, files.checkpoint, files.head_size))
        return _convert(graph, found, found.kept)


class Parity(GraphPass):
    """Float16, and then the fewest more nodes in float32 that bring emulated float16 within a limit."""

    class Options(NoOptions):
        max_kl: float = Field(0.001, gt=0, description="From the float32 graph.")
        samples: str | None = Field(None, description="What to measure on. By default none is needed.")
        cases: int = Field(16, gt=0, description="How many samples are used.")
        workers: int | None = Field(None, gt=0, description="Processes. By default one for each core.")
        scheduler: str | None = Field(None, description="The address of a Dask scheduler.")

    def edit(self, graph: ir.Graph, files: Files, options: Options) -> Notes:
        samples = Path(options.samples) if options.samples else None
        found = repair.scan(files.graph, sample_feeds(files.graph, files.checkpoint, options.cases, samples))
        search = repair.fewest_to_keep(
            files.graph, found, found.kept, options.max_kl, workers=options.workers, scheduler=options.scheduler
        )
        if search["failure"]:
            raise CheckFailed(f"float16 does not work for this model: {search['failure']}.")
        return _convert(graph, found, found.kept + search["nodes_to_exclude"]) | {
            "kl": search.get("kl"),
            "near_overflow": found.tensors(),
        }
