"""What a graph is calibrated on, and what drives its values high, by the inputs that it has."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from olivepress.graph.embeddings import IMAGE_INPUT
from olivepress.graph.feeds import prompt_feeds
from olivepress.graph.qwen3_asr.encoder import is_qwen3_asr
from olivepress.graph.whisper.parts import is_whisper
from olivepress.methods import probes, reference
from olivepress.methods.quantize.calibration_text import TextCalibration
from olivepress.methods.quantize.pipeline import Calibration
from olivepress.methods.quantize.program import FIRST_SCORED, Tensors, window_feeds
from olivepress.methods.speech.calibration import SpeechCalibration
from olivepress.methods.vision.calibration import ImageCalibration, MixedCalibration

_WINDOWS = 4


def calibration_for(graph: ir.Graph, checkpoint: Path, samples: Path | None = None, context: int = 0) -> Calibration:
    inputs = {value.name for value in graph.inputs}
    if is_whisper(graph) or is_qwen3_asr(graph):
        return SpeechCalibration(checkpoint, samples)
    if "pixel_values" in inputs:
        return ImageCalibration(checkpoint, samples)
    return (MixedCalibration if IMAGE_INPUT in inputs else TextCalibration)(checkpoint, samples, context)


def range_feeds(graph: ir.Graph, checkpoint: Path, head_size: int = 0) -> list[dict[str, np.ndarray]]:
    def feeds(windows: list[Tensors]) -> list[dict[str, np.ndarray]]:
        whole = (window_feeds(graph, window, head_size) for window in windows)
        return [{name: x.numpy() for name, x in window.items() if name != FIRST_SCORED} for window in whole]

    calibration = calibration_for(graph, checkpoint)
    if not isinstance(calibration, TextCalibration | MixedCalibration):
        return feeds(calibration.windows(_WINDOWS, seed=0))
    source = reference.load_tokenizer(checkpoint)
    prompts = [reference.encode_prompt(source, prompt) for prompt in probes.RANGE_PROMPTS]
    prompts += [reference.encode(source, prompt) for prompt in probes.RANGE_PROMPTS]
    # Only the last token reaches the end of the graph, so first tokens need a run of their own.
    prompts += [ids[:1] for ids in prompts]
    seen = calibration.with_images(1, seed=0) if isinstance(calibration, MixedCalibration) else []
    return [prompt_feeds(graph, np.array([ids]), head_size) for ids in prompts] + feeds(seen)
