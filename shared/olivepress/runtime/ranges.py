"""The type of each value in a graph, and how large it gets."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from olivepress.basics.errors import OlivepressError, first_line
from olivepress.bundle import genai_config
from olivepress.graph import edit, io
from olivepress.graph.feeds import Feeds, prompt_feeds

_LARGEST_SHAPE = 256


def input_names(graph_path: Path) -> set[str]:
    return {str(value.name) for value in io.load(graph_path).graph.inputs}


def feeds_of_windows(graph_path: Path, windows: Iterable[Mapping[str, Any]]) -> list[Feeds]:
    """For a graph that has its settings beside it."""
    graph = io.load(graph_path).graph
    head_size = genai_config.head_size(graph_path.parent)
    return [prompt_feeds(graph, window, head_size) for window in windows]


def value_types(model: ir.Model) -> dict[str, ir.DataType]:
    """Of the main graph's tensors. The runtime is asked, since ONNX does not know its operators. It sees no weight."""
    bare = model.clone()
    graph = bare.graph
    types: dict[str, ir.DataType | None] = {}
    for value in [*graph.initializers.values(), *graph.inputs]:
        tensor = value.const_value
        types[str(value.name)] = value.dtype if tensor is None else tensor.dtype
        if tensor is not None and tensor.size > _LARGEST_SHAPE:
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
            value.const_value = None
            del graph.initializers[str(value.name)]
            if not value.is_graph_input():
                graph.inputs.append(value)
        elif isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.Tensor(edit.read(value), tensor.dtype, name=value.name)
    names = [output.name for node in graph for output in node.outputs if output.name]
    for output in open_session(ir.to_proto(bare), names, None).get_outputs():
        if output.type.startswith("tensor("):
            types[output.name] = ir.DataType[output.type[7:-1].upper()]
    return {name: dtype for name, dtype in types.items() if dtype is not None}


def peaks_by_case(graph_path: Path, feeds: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The largest magnitude of every float32 value, for each of the feeds."""
    feeds = list(feeds)
    loaded = io.load(graph_path)
    floats = [name for name, dtype in value_types(loaded).items() if dtype == ir.DataType.FLOAT]
    wanted = set(floats)
    computed = []
    model = onnx.load(graph_path, load_external_data=False)
    nodes = list(model.graph.node)
    # Each value is reduced as soon as it is made: all of an encoder's values together would not fit in memory.
    del model.graph.node[:]
    for node in nodes:
        model.graph.node.append(node)
        for name in filter(wanted.__contains__, node.output):
            model.graph.node.append(onnx.helper.make_node("Abs", [name], [f"{name}:size"]))
            model.graph.node.append(onnx.helper.make_node("ReduceMax", [f"{name}:size"], [f"{name}:peak"]))
            computed.append(name)
    session = open_session(model, [f"{name}:peak" for name in computed], graph_path.parent)
    inputs = [value.name for value in session.get_inputs()]
    runs = (session.run(None, {name: case[name] for name in inputs}) for case in feeds)
    peaks = dict(zip(computed, np.array([[peak.max(initial=0) for peak in run] for run in runs]).T, strict=True))
    for name in wanted.difference(computed):
        weight = loaded.graph.initializers.get(name)
        arrays = [edit.read(weight)] if weight is not None else [case[name] for case in feeds]
        peaks[name] = np.broadcast_to([np.abs(array).max(initial=0) for array in arrays], len(feeds))
    return {name: peaks[name] for name in floats}


def open_session(model: onnx.ModelProto, outputs: list[str], weights: Path | None) -> ort.InferenceSession:
    """For any values of a graph whose weights are in the folder `weights`."""
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    options = ort.SessionOptions()
    levels = ort.GraphOptimizationLevel
    # No fusions, but constant folding: MatMulNBits returns zeros when its scales are not constants.
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if weights else levels.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.log_severity_level = 3
    if weights:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights))
    try:
        return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's own errors share no base class.
        raise OlivepressError(f"ONNX Runtime cannot load the graph: {first_line(error)}") from error
