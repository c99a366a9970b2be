"""The passes that only image classifiers need."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_ir as ir
from pydantic import Field

from olivepress.bundle import plain
from olivepress.graph import io
from olivepress.graph.cnn import prepare
from olivepress.graph.cnn.equalize import equalize
from olivepress.methods.image.calibration import image_feeds
from olivepress.methods.image.static import StaticOptions, quantize_static
from olivepress.workflow.base_passes import Files, FolderPass, GraphPass, NoOptions, Notes, graph_of
from olivepress.workflow.export_classifier import export_classifier


class ExportClassifier(FolderPass):
    """An image classifier to a float32 graph that is proven to match its source, and a note of the target device."""

    depends_on_device = True

    def write(self, model: Any, checkpoint: Path, folder: Path, options: NoOptions) -> Notes:
        checks = export_classifier(checkpoint, folder)
        plain.write(folder, plain.read(folder) | {"device": self.device.name})
        return {"checks": list(map(asdict, checks))}


class PrepareClassifier(GraphPass):
    """Edits that leave the model's outputs as they are and make it quantize better."""

    class Options(NoOptions):
        equalize: bool = Field(True, description="Even out the channels of each activation.")

    def edit(self, graph: ir.Graph, files: Files, options: Options) -> Notes:
        prepare.standardize(graph)
        spreads = prepare.fold_batch_norms(graph)
        return {
            "batch_norms_folded": len(spreads),
            "groups_equalized": equalize(graph, spreads) if options.equalize else 0,
        }


class QuantizeStatic(FolderPass):
    """Static int8 for integer kernels, but for the layers that the config or the exclusion search spares."""

    Options = StaticOptions

    def write(self, model: Any, checkpoint: Path, folder: Path, options: StaticOptions) -> Notes:
        return write_static(graph_of(model), folder, options)


def write_static(path: Path, folder: Path, options: StaticOptions) -> Notes:
    loaded, cases = io.load(path), image_feeds(path, options.cases, Path(options.samples) if options.samples else None)
    notes = quantize_static(loaded, path, cases, options)
    io.save(loaded, folder / io.GRAPH_FILE)
    return notes | {"calibration": "samples" if options.samples else "built-in pictures"}
