"""Export an image classifier in float32, and prove the export and its preprocessing against the source."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript import optimizer, version_converter

from olivepress.basics.checks import Check, require
from olivepress.basics.devices import CPU, Device
from olivepress.basics.errors import OlivepressError, first_line
from olivepress.basics.files import read_json
from olivepress.basics.progress import doing
from olivepress.basics.source import GIVEN_GRAPH
from olivepress.bundle import plain
from olivepress.families.cnn import FAMILY, source
from olivepress.graph import edit, io
from olivepress.tasks.image.model import Preprocessing
from olivepress.tasks.image.samples import scene

# The first with a scale for each channel in DequantizeLinear.
_OLDEST_OPSET = 13
_PARITY = 1e-3


def require_classifier(checkpoint: Path) -> None:
    config = read_json(checkpoint / "config.json")
    if not FAMILY.takes(config):
        raise OlivepressError(f"{config.get('architectures') or config.get('model_type')} is no image classifier.")
    if source.is_transformers(checkpoint) and not (checkpoint / "preprocessor_config.json").exists():
        raise OlivepressError("The checkpoint has no preprocessor_config.json, so its images cannot be prepared.")


def trace_module(module: torch.nn.Module, shape: list[int]) -> ir.Model:
    """BatchNorm is kept, for what it knows about the training data. Layers are named after their modules."""
    try:
        example = torch.zeros(2, *shape[1:])
        options: dict[str, Any] = {"input_names": ["pixel_values"], "dynamic_shapes": ({0: torch.export.Dim.AUTO},)}
        program: Any = torch.onnx.export(module.eval(), (example,), optimize=False, verbose=False, **options)
    except torch.onnx.OnnxExporterError as error:
        raise OlivepressError(f"PyTorch cannot export this model: {first_line(error.__cause__ or error)}") from error
    model: ir.Model = program.model
    for node in model.graph:
        weight = edit.optional_operand(node, 1)
        if node.op_type in ("Conv", "Gemm", "ConvTranspose") and weight is not None and weight.is_initializer():
            node.name = str(weight.name).removesuffix(".weight")
    return model


def export_classifier(checkpoint: Path, folder: Path, device: Device = CPU, graph: Path | None = None) -> list[Check]:
    """`graph` is one that Olive exported."""
    doing("Exporting")
    graph = graph or checkpoint / GIVEN_GRAPH
    if graph.exists():
        model = io.load(graph)
        model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]
        if [value.dtype for value in model.graph.inputs] != [ir.DataType.FLOAT]:
            raise OlivepressError("The graph must have one input, for images in float32.")
        preprocessing = Preprocessing.of(checkpoint, model.graph.inputs[0].shape)
    else:
        preprocessing = Preprocessing.of(checkpoint)
        model = trace_module(source.load_module(checkpoint), [1, len(preprocessing.mean), *preprocessing.size])
    _clean(model)
    io.save(model, folder / io.GRAPH_FILE)
    settings = {"preprocessing": asdict(preprocessing), "labels": source.labels(checkpoint)}
    plain.write(folder, {"task": "image", "device": device.name, "graphs": [io.GRAPH_FILE], **settings})

    picture = scene(0).resize((403, 301))
    pixels = preprocessing.pixels(picture)[None]
    exported = source.load_graph(folder / io.GRAPH_FILE)
    pairs = zip(source.load_source(checkpoint)(pixels), exported(pixels), strict=True)
    gap = max(np.abs(want.astype(float) - got).max() / (np.abs(want).max() + 1e-30) for want, got in pairs)
    detail = f"the outputs are within {gap:.1e} of the source's largest (limit {_PARITY:.0e})"
    checks = [Check("export parity", bool(gap <= _PARITY), detail, CPU.provider)]
    if source.is_transformers(checkpoint):
        theirs = source.load_processor(checkpoint)(picture, return_tensors="np")["pixel_values"]
        gap = np.abs(theirs - pixels).max() if theirs.shape == pixels.shape else np.inf
        detail = f"pixels are within {gap:.1e} of transformers'"
        checks.append(Check("export of the preprocessing", bool(gap <= _PARITY), detail))
    require(checks, "The export")
    return checks


def _clean(model: ir.Model) -> None:
    if model.opset_imports[""] < _OLDEST_OPSET:
        version_converter.convert_version(model, _OLDEST_OPSET, fallback=True)
        model.ir_version = max(model.ir_version, 7)
    common.InlinePass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    common.LiftConstantsToInitializersPass(size_limit=0)(model)
    common.IdentityEliminationPass()(model)
    for node in model.graph:
        node.name = edit.label(node)
    output, *others = model.graph.outputs
    last = output.producer()
    # Probabilities stay what they are, under their own name.
    if not others and len(output.shape or ()) == 2 and last is not None and last.op_type != "Softmax":
        output.name = "logits"
