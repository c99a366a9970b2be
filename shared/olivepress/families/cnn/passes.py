"""The passes of image classifiers."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from olivepress.basics.errors import UsageError
from olivepress.families.cnn import FAMILY
from olivepress.interfaces.passes import ExportPass, GraphPass, NoOptions, Notes, Pass, Step
from olivepress.search.options import SearchLimits
from olivepress.search.passes import ExclusionSearch

if TYPE_CHECKING:
    import onnx_ir as ir

Scales = Literal["per_channel", "per_tensor"]


class ExportClassifier(ExportPass):
    """An image classifier to a float32 graph that is proven to match its source, and a note of the target device."""

    family = FAMILY
    input_types = ("HfModel", "ONNXModel", "PyTorchModel")
    depends_on_device = True

    def run(self, step: Step, options: NoOptions) -> Notes:
        from olivepress.families.cnn.export import export_classifier

        return {"checks": list(map(asdict, export_classifier(step.checkpoint, step.output, step.device)))}


class PrepareClassifier(GraphPass):
    """Edits that leave the model's outputs as they are and make it quantize better."""

    class Options(NoOptions):
        equalize: bool = Field(True, description="Even out the channels of each activation.")

    def edit(self, graph: ir.Graph, step: Step, options: Options) -> Notes:
        from olivepress.families.cnn import prepare

        prepare.standardize(graph)
        spreads = prepare.fold_batch_norms(graph)
        equalized = prepare.equalize(graph, spreads) if options.equalize else 0
        return {"batch_norms_folded": len(spreads), "groups_equalized": equalized}


class StaticOptions(SearchLimits):
    samples: str | None = Field(None, description="Images to calibrate on. By default none is needed.")
    cases: int = Field(64, gt=0, description="How many images are used.")
    weights: Scales = Field("per_channel", description="Of layers that `layers` does not name.")
    layers: dict[str, Literal[Scales, "float"]] = Field({}, description="By part of a layer's name.")
    enough_kl: float | None = Field(None, ge=0, description="Above this, the layers that do most harm are spared.")
    max_kl: float = Field(1, gt=0, description="A result above this fails.")


class QuantizeStatic(Pass):
    """Static int8 for integer kernels, but for the layers that the config or the exclusion search spares."""

    Options = StaticOptions
    cpu_only = lossy = True

    def run(self, step: Step, options: StaticOptions) -> Notes:
        from olivepress.families.cnn.static import write_static

        return write_static(step.graph, step.output, options)


def as_static(options: ExclusionSearch.Options) -> StaticOptions:
    if options.quant_type != "quint8":
        raise UsageError("quant_type has no effect on an image classifier, whose weights are always signed.")
    shared = options.model_dump(include=set(StaticOptions.model_fields))
    shared["enough_kl"] = options.enough_kl or 0
    return StaticOptions(**shared, weights="per_channel" if options.per_channel else "per_tensor")
