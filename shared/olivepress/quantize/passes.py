"""The passes that quantize weights."""

from pathlib import Path
from typing import TYPE_CHECKING

from olivepress.basics.files import remembered_digest
from olivepress.basics.progress import say
from olivepress.bundle import genai_config
from olivepress.interfaces.passes import GraphPass, Notes, Pass, Step
from olivepress.quantize.options import GraphOptions, QuantizeOptions

if TYPE_CHECKING:
    import onnx_ir as ir


class QuantizeWeights(GraphPass):
    """Calibrated, mixed-precision MatMulNBits."""

    Options = QuantizeOptions
    cpu_only_options = ("per_channel",)
    takes_halved = True
    lossy = True

    def edit(self, graph: ir.Graph, step: Step, options: QuantizeOptions) -> Notes:
        from olivepress.graph.rotary_tables import compute_rotary_tables
        from olivepress.quantize.pipeline import Job, quantize

        compute_rotary_tables(graph)
        calibration = None
        if options.effort != "quick":
            samples = Path(options.samples) if options.samples else None
            calibration = step.family.task.calibration(step.graph, step.checkpoint, samples)
        elif idle := [name for name in ("per_channel", "enough_kl") if getattr(options, name)]:
            say(f"Effort quick does not calibrate, so it leaves out {' and '.join(idle)}")
        head_size = genai_config.head_size(step.graph.parent)
        reserve = step.family.reserved_bytes(step.graph)
        return quantize(Job(graph, step.graph, calibration, _resume_folder(step), head_size, reserve), options)


def _resume_folder(step: Step) -> Path:
    """Beside Olive's `runs` folder, so that it outlives this run and goes with the cache."""
    weights = sorted(step.graph.parent.glob(f"{step.graph.name}*"))
    return step.output.parents[2] / "calibration" / "-".join(remembered_digest(path)[:12] for path in weights)


class QuantizeGraph(Pass):
    """Uncalibrated n-bit weights for any ONNX graph."""

    Options = GraphOptions
    lossy = True

    def run(self, step: Step, options: GraphOptions) -> Notes:
        from olivepress.graph import io
        from olivepress.graph.tree import load_graph
        from olivepress.quantize.any_graph import allow_qdq, rewrite, summary, survey

        model = load_graph(step.graph)
        if options.quant_format == "QDQ":
            allow_qdq(model)
        plan = survey(model.graph, options)
        notes = summary(model.graph, plan, options)
        rewrite(model, plan, options)
        io.save(model, step.output / io.GRAPH_FILE)
        return notes
