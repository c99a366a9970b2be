"""What a graph is calibrated on, and what drives its values high, by the inputs that it has."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from olivepress.bundle import genai_config, plain
from olivepress.graph import io
from olivepress.graph.embeddings import IMAGE_INPUT
from olivepress.graph.feeds import prompt_feeds
from olivepress.graph.qwen3_asr.encoder import is_qwen3_asr
from olivepress.graph.seq2seq.assemble import is_seq2seq
from olivepress.graph.whisper.parts import is_whisper
from olivepress.methods import probes, reference
from olivepress.methods.image.calibration import image_feeds
from olivepress.methods.quantize.calibration_text import TextCalibration
from olivepress.methods.quantize.pipeline import Calibration
from olivepress.methods.quantize.program import FIRST_SCORED, Tensors, window_feeds
from olivepress.methods.search.inputs import half_cached
from olivepress.methods.seq2seq import source as text_source
from olivepress.methods.speech.calibration import SpeechCalibration
from olivepress.methods.vision.calibration import ImageCalibration, MixedCalibration
from olivepress.runtime.sessions import Feeds

_WINDOWS, _PIECE = 4, 32


def calibration_for(graph: ir.Graph, checkpoint: Path, samples: Path | None = None, context: int = 0) -> Calibration:
    inputs = {value.name for value in graph.inputs}
    if is_whisper(graph) or is_qwen3_asr(graph):
        return SpeechCalibration(checkpoint, samples)
    if "pixel_values" in inputs:
        return ImageCalibration(checkpoint, samples)
    return (MixedCalibration if IMAGE_INPUT in inputs else TextCalibration)(checkpoint, samples, context)


def range_feeds(graph: ir.Graph, checkpoint: Path, head_size: int = 0) -> list[dict[str, np.ndarray]]:
    calibration = calibration_for(graph, checkpoint)
    if not isinstance(calibration, TextCalibration | MixedCalibration):
        return _feeds(graph, calibration.windows(_WINDOWS, seed=0), head_size)
    source = reference.load_tokenizer(checkpoint)
    prompts = [reference.encode_prompt(source, prompt) for prompt in probes.RANGE_PROMPTS]
    prompts += [reference.encode(source, prompt) for prompt in probes.RANGE_PROMPTS]
    # Only the last token reaches the end of the graph, so first tokens need a run of their own.
    prompts += [ids[:1] for ids in prompts]
    seen = calibration.with_images(1, seed=0) if isinstance(calibration, MixedCalibration) else []
    return [prompt_feeds(graph, np.array([ids]), head_size) for ids in prompts] + _feeds(graph, seen, head_size)


def is_text(graph: ir.Graph) -> bool:
    inputs = {value.name for value in graph.inputs}
    return "input_ids" in inputs and not (is_whisper(graph) or is_qwen3_asr(graph) or is_seq2seq(graph))


def sample_feeds(path: Path, checkpoint: Path, count: int, samples: Path | None) -> list[Feeds]:
    """Up to `count` for one of our own exports: the user's samples, or built-in ones that no check uses."""
    graph, has_settings = io.load(path).graph, path.with_name(genai_config.FILE).exists()
    settings = genai_config.read(path.parent)["model"] if has_settings else {}
    head_size = settings.get("decoder", {}).get("head_size", 0)
    if is_seq2seq(graph):
        return [
            prompt_feeds(graph, own.pop("input_ids"), 0, **own)
            for own in text_source.teacher_forced(checkpoint, count, samples)
        ]
    if plain.is_plain(path.parent):
        return image_feeds(path, count, samples)
    if not is_text(graph):
        return _feeds(graph, calibration_for(graph, checkpoint, samples).windows(count, seed=0), head_size)
    text = TextCalibration(checkpoint, samples, settings.get("context_length", _PIECE))
    windows = text.windows(-(-count * _PIECE // text.length), seed=0)
    pieces = [piece for window in windows for piece in window["input_ids"].split(_PIECE, 1)][:count]
    return half_cached(path, _feeds(graph, [{"input_ids": piece} for piece in pieces], head_size))


def _feeds(graph: ir.Graph, windows: list[Tensors], head_size: int) -> list[Feeds]:
    whole = (window_feeds(graph, window, head_size) for window in windows)
    return [{name: x.numpy() for name, x in window.items() if name != FIRST_SCORED} for window in whole]
