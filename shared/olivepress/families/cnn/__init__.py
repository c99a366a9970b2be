"""Convolutional image classifiers, from transformers, timm, a PyTorch module or an ONNX file, as plain ONNX."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olivepress.basics.checks import Check
from olivepress.basics.devices import Device
from olivepress.interfaces.task import lazy
from olivepress.tasks.image import ImageFamily

if TYPE_CHECKING:
    from olivepress.search.passes import ExclusionSearch


class Cnn(ImageFamily):
    recipe = "cnn"
    source_class = "AutoModelForImageClassification"
    searched_graphs = ("model",)

    as_source = lazy("given_models:given_source")
    require = lazy("export:require_classifier")
    export = lazy("export:export_classifier")
    source_settings = lazy("source:stated_settings")
    load_source = lazy("source:load_source")

    def takes(self, config: Mapping[str, Any]) -> bool:
        classes = config.get("architectures") or []
        return "pretrained_cfg" in config or any("ForImageClassification" in name for name in classes)

    def adopt(self, graph: Path, checkpoint: Path, folder: Path, device: Device) -> list[Check]:
        from olivepress.families.cnn.export import export_classifier

        return export_classifier(checkpoint, folder, device, graph)

    def search_int8(self, graph: Path, folder: Path, options: ExclusionSearch.Options) -> dict[str, Any]:
        from olivepress.families.cnn.passes import as_static
        from olivepress.families.cnn.static import write_static

        return write_static(graph, folder, as_static(options))

    def summary(self, steps: Mapping[str, Any]) -> dict[str, str]:
        notes = next((notes for notes in steps.values() if "left_in_float" in notes), None)
        if notes is None:
            return {}
        fused = {"BatchNorm": steps.get("PrepareClassifier", {}).get("batch_norms_folded", 0), **notes["fused"]}
        return {"fused": _counted(fused), "in float": _counted(Counter(notes["left_in_float"].values())) or "nothing"}


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.items())


FAMILY = Cnn()
