"""The passes that convert a graph to float16."""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from olivepress.basics.errors import CheckFailed
from olivepress.interfaces.passes import GraphPass, NoOptions, Notes, Step

if TYPE_CHECKING:
    import onnx_ir as ir


class Float16(GraphPass):
    """float16 for GPUs. Nodes whose values come near its limit in a range scan stay in float32."""

    lossy = True

    def edit(self, graph: ir.Graph, step: Step, options: NoOptions) -> Notes:
        from olivepress.parity import repair

        scan = repair.scan(step.graph, step.family.task.range_feeds(step.graph, step.checkpoint))
        repair.convert(graph, scan, scan.kept)
        return {"kept_in_float32": scan.kept}


class Parity(GraphPass):
    """Float16, and then the fewest more nodes in float32 that bring emulated float16 within a limit."""

    lossy = True

    class Options(NoOptions):
        max_kl: float = Field(0.001, gt=0, description="From the float32 graph.")
        samples: str | None = Field(None, description="What to measure on. By default none is needed.")
        cases: int = Field(16, gt=0, description="How many samples are used.")
        workers: int | None = Field(None, gt=0, description="Processes. By default one for each core.")
        scheduler: str | None = Field(None, description="The address of a Dask scheduler.")

    def edit(self, graph: ir.Graph, step: Step, options: Options) -> Notes:
        from olivepress.parity import repair

        samples = Path(options.samples) if options.samples else None
        cases = step.family.task.sample_feeds(step.graph, step.checkpoint, options.cases, samples)
        scan = repair.scan(step.graph, cases)
        pool = {"workers": options.workers, "scheduler": options.scheduler}
        search = repair.fewest_to_keep(step.graph, scan, scan.kept, options.max_kl, **pool)
        if search["failure"]:
            raise CheckFailed(f"float16 does not work for this model: {search['failure']}.")
        kept = scan.kept + search["nodes_to_exclude"]
        repair.convert(graph, scan, kept)
        return {"kept_in_float32": kept, "kl": search.get("kl"), "near_overflow": scan.tensors()}
