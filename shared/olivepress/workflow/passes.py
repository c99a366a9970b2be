"""The pass between Olive's own exporters and ours."""

from dataclasses import asdict

from olivepress.interfaces.passes import NoOptions, Notes, Pass, Step


class AdoptExport(Pass):
    """Give the graph of ModelBuilder or OnnxConversion its family's settings, and prove it against the source."""

    depends_on_device = True

    def run(self, step: Step, options: NoOptions) -> Notes:
        checks = step.family.adopt(step.graph, step.checkpoint, step.output, step.device)
        return {"checks": list(map(asdict, checks))}
