"""How large each value in a decoder graph gets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from olivepress.graph import io
from olivepress.graph.feeds import prompt_feeds


def peak_magnitudes(graph_path: Path, prompts: Sequence[Sequence[int]], head_size: int) -> dict[str, float]:
    """The largest magnitude of every float32 node output, found by making each one a graph output."""
    model = onnx.load(graph_path, load_external_data=False)
    declared = {output.name for output in model.graph.output}
    names = [name for node in model.graph.node for name in node.output if name and name not in declared]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    options = ort.SessionOptions()
    # No fusions, but constant folding: MatMulNBits returns zeros when its scales are not constants.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(graph_path.parent))
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    floats = [output.name for output in session.get_outputs() if output.type == "tensor(float)"]
    graph, peaks = io.load(graph_path).graph, dict.fromkeys(floats, 0.0)
    for ids in prompts:
        for name, value in zip(
            floats, session.run(floats, prompt_feeds(graph, np.array([ids]), head_size)), strict=True
        ):
            peaks[name] = max(peaks[name], float(np.abs(value).max(initial=0)))
    return peaks
