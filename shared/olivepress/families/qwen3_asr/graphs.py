"""Put Qwen3-ASR's audio encoder in front of its decoder, and cut the result into GenAI's three graphs.

They are one graph until the end, so that calibration can follow an error in the encoder to the logits.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.graph import io
from olivepress.graph.edit import Builder, declare, operand
from olivepress.graph.feeds import EMBEDS_INPUT
from olivepress.graph.layers import Layers, Weights

FEATURES = "input_features"
PLACE = "audio.place"
"""The prefix of the nodes that hand each audio token its row of the encoder's output."""
WAVEFORM = "waveform"
ENCODED = "audio_features"
FRAME = 400
HOP = 160
SHORTEST = 8000
CHUNK_FRAMES = 100
CHUNK_TOKENS = 13
FRAMES_PER_TOKEN = 8
_POSITIONS = "audio_tower.positions"
_FLOAT = ir.DataType.FLOAT
_END = 2**31 - 1


def side_streams(graph: ir.Graph) -> list[ir.Value]:
    return [graph.initializers[_POSITIONS].consumers()[0].outputs[0]]


def add_encoder(graph: ir.Graph, config: Any, positions: np.ndarray, weights: Weights) -> None:
    """`config` is the whole model's, and `positions` has one row for each token of a chunk."""
    inputs = {value.name: value for value in graph.inputs}
    audio = config.audio_config
    features = ir.val(FEATURES, ir.DataType.FLOAT, ir.Shape([1, audio.num_mel_bins, "frames"]))
    layers = Layers(graph[0], weights, audio.d_model, biased=True)
    build = layers.at("audio_tower")
    x, tokens = _downsample(layers, features, audio)
    steps = build.op("Range", build.integers(0), build.op("Squeeze", tokens), build.integers(1))
    places = build.op("Gather", build.constant(positions, _POSITIONS), _divide(build, steps, CHUNK_TOKENS)[1])
    window = _divide(build, steps, audio.n_window_infer // CHUNK_FRAMES * CHUNK_TOKENS)[0]
    rows, columns = (build.op("Unsqueeze", window, build.integers(axes)) for axes in ([0, 1, 3], [0, 1, 2]))
    # Low enough to hide a key, and small enough for float16.
    scores = (build.constant(np.array(score, np.float32)) for score in (0, -1e4))
    bias = build.op("Where", build.op("Equal", rows, columns), *scores)
    stream, branch = layers.encoder_layers(build.op("Add", x, places), "audio_tower", audio, bias)
    x, _ = layers.norm(stream, branch, "audio_tower.ln_post")
    x = build.op("Gelu", layers.linear(x, "multi_modal_projector.linear_1", audio.d_model, audio.d_model))
    x = layers.linear(x, "multi_modal_projector.linear_2", audio.d_model, audio.output_dim)

    build = layers.at(PLACE)
    ids = build.op("Reshape", inputs["input_ids"], build.integers([-1]))
    row = build.op("Sub", count_audio_tokens(build, ids, config.audio_token_id), build.integers(1))
    inputs[EMBEDS_INPUT].replace_all_uses_with(build.op("Gather", x, row, axis=1))
    graph.inputs.remove(inputs[EMBEDS_INPUT])
    graph.inputs.append(features)


def count_audio_tokens(build: Builder, ids: ir.Value, token: int) -> ir.Value:
    """At each position, how many there have been."""
    is_audio = build.op("Cast", build.op("Equal", ids, build.integers(token)), to=ir.DataType.INT64)
    return build.op("CumSum", is_audio, build.integers(-1))


def _divide(build: Builder, x: ir.Value, divisor: int) -> tuple[ir.Value, ir.Value]:
    whole = build.op("Div", x, build.integers(divisor))
    return whole, build.op("Sub", x, build.op("Mul", whole, build.integers(divisor)))


def _downsample(layers: Layers, features: ir.Value, audio: Any) -> tuple[ir.Value, ir.Value]:
    """Convolutions over each second on its own. Returns [1, tokens, width] and the number of tokens."""
    build = layers.at("audio_tower.chunks")
    channels = audio.downsample_hidden_size
    bins = audio.num_mel_bins
    frames = build.op("Shape", features, start=2)
    chunks, left = _divide(build, frames, CHUNK_FRAMES)
    rounded_up = build.op("Add", left, build.integers(FRAMES_PER_TOKEN - 1))
    last = build.op("Div", rounded_up, build.integers(FRAMES_PER_TOKEN))
    tokens = build.op("Add", build.op("Mul", chunks, build.integers(CHUNK_TOKENS)), last)
    missing = _divide(build, build.op("Sub", build.integers(CHUNK_FRAMES), left), CHUNK_FRAMES)[1]
    x = build.op("Pad", features, build.op("Concat", build.integers([0] * 5), missing, axis=0))
    x = build.op("Transpose", build.op("Reshape", x, build.integers([1, bins, -1, CHUNK_FRAMES])), perm=[2, 0, 1, 3])
    for number, inputs in enumerate((1, channels, channels), 1):
        name = f"audio_tower.conv2d{number}"
        bins = (bins + 1) // 2
        kernel = layers.weight(f"{name}.weight", channels, inputs, 3, 3), layers.weight(f"{name}.bias", channels)
        x = build.op("Gelu", layers.at(name).op("Conv", x, *kernel, strides=[2, 2], pads=[1] * 4))
    x = build.op("Reshape", build.op("Transpose", x, perm=[0, 3, 1, 2]), build.integers([1, -1, channels * bins]))
    x = build.op("Slice", x, build.integers([0]), tokens, build.integers([1]))
    return layers.linear(x, "audio_tower.conv_out", channels * bins, audio.d_model), tokens


def _placement(graph: ir.Graph) -> ir.Node:
    return next(node for node in graph if node.op_type == "Gather" and str(node.name).startswith(PLACE))


def keep_encoder(model: ir.Model, mel_filters: np.ndarray, width: int) -> None:
    """`mel_filters` is [frequencies, bins]."""
    graph = model.graph
    placement = _placement(graph)
    features = next(value for value in graph.inputs if value.name == FEATURES)
    waveform = ir.val(WAVEFORM, _FLOAT, ir.Shape([1, "samples"]))
    build = Builder(graph[0], "log_mel")
    features.replace_all_uses_with(build.op("Cast", _log_mel(build, waveform, mel_filters), to=features.dtype))
    graph.outputs[:] = [declare(operand(placement, 0), ENCODED, placement.outputs[0].dtype or _FLOAT, 1, "rows", width)]
    io.remove_unused(model)
    graph.inputs[:] = [waveform]


def _log_mel(build: Builder, waveform: ir.Value, mel_filters: np.ndarray) -> ir.Value:
    """Always in float32: power spans more than float16 can hold."""

    def number(value: float) -> ir.Value:
        return build.constant(np.array(value, np.float32))

    def cut(x: ir.Value, start: int, end: int, axis: int) -> ir.Value:
        return build.op("Slice", x, *(build.integers([bound]) for bound in (start, end, axis)))

    missing = build.op("Sub", build.integers([SHORTEST]), build.op("Shape", waveform, start=1))
    pads = build.op("Concat", build.integers([0, 0, 0]), build.op("Max", missing, build.integers([0])), axis=0)
    x = build.op("Pad", build.op("Pad", waveform, pads), build.integers([0, FRAME // 2] * 2), mode="reflect")
    waves = np.fft.rfft(np.diag(np.hanning(FRAME + 1)[:-1]), axis=0)
    basis = build.constant(np.concatenate([waves.real, waves.imag])[:, None].astype(np.float32), "log_mel.basis")
    parts = cut(build.op("Conv", build.op("Unsqueeze", x, build.integers([1])), basis, strides=[HOP]), 0, -1, 2)
    squares = build.op("Mul", parts, parts)
    power = build.op("Add", cut(squares, 0, len(waves), 1), cut(squares, len(waves), _END, 1))
    mel = build.op("MatMul", build.constant(mel_filters.T.astype(np.float32), "log_mel.filters"), power)
    log = build.op("Div", build.op("Log", build.op("Max", mel, number(1e-10))), number(np.log(10)))
    floored = build.op("Max", log, build.op("Sub", build.op("ReduceMax", log), number(8)))
    return build.op("Div", build.op("Add", floored, number(4)), number(4))


def keep_decoder(model: ir.Model, width: int) -> ir.DataType:
    """Returns the type of the encoder's output."""
    graph = model.graph
    placed = _placement(graph).outputs[0]
    dtype = placed.dtype or _FLOAT
    embedded = ir.val(EMBEDS_INPUT, dtype, ir.Shape(["batch", "length", width]))
    placed.replace_all_uses_with(embedded)
    io.remove_unused(model)
    graph.inputs[:] = [embedded, *(value for value in graph.inputs if value.name != FEATURES)]
    return dtype


def embedding_graph(audio_token: int, width: int, dtype: ir.DataType) -> ir.Model:
    """It only places the audio. The decoder holds the token table, which is also its head."""
    ids = ir.val("input_ids", ir.DataType.INT64, ir.Shape(["batch", "length"]))
    encoded = ir.val(ENCODED, dtype, ir.Shape(["rows", width]))
    anchor = ir.node("Identity", [ids])
    graph = ir.Graph([ids, encoded], [], nodes=[anchor], opset_imports={"": 21})
    build = Builder(anchor, PLACE)
    # After the prompt there is no audio, and a row of zeros keeps every lookup in range.
    rows = build.op("Concat", build.constant(np.zeros((1, width), dtype.numpy())), encoded, axis=0)
    row = build.op("Min", count_audio_tokens(build, ids, audio_token), build.op("Shape", encoded, end=1))
    graph.outputs.append(declare(build.op("Gather", rows, row), EMBEDS_INPUT, dtype, "batch", "length", width))
    graph.remove(anchor, safe=True)
    return ir.Model(graph, ir_version=10)
