"""Put Qwen3-ASR's audio encoder in front of its decoder.

They are one graph until the end, so that calibration can follow an error in the encoder to the logits.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.graph.edit import Builder
from olivepress.graph.feeds import EMBEDS_INPUT
from olivepress.graph.layers import Layers, Weights

FEATURES = "input_features"
PLACE = "audio.place"
"""The prefix of the nodes that hand each audio token its row of the encoder's output."""
CHUNK_FRAMES, CHUNK_TOKENS, FRAMES_PER_TOKEN = 100, 13, 8
_POSITIONS = "audio_tower.positions"


def stream_start(graph: ir.Graph) -> ir.Value:
    return graph.initializers[_POSITIONS].consumers()[0].outputs[0]


def add_encoder(graph: ir.Graph, config: Any, positions: np.ndarray, weights: Weights) -> None:
    """`config` is the whole model's, and `positions` has one row for each token of a chunk."""
    inputs, audio = {value.name: value for value in graph.inputs}, config.audio_config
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
    x, _ = layers.norm(
        *layers.encoder_layers(build.op("Add", x, places), "audio_tower", audio, bias), "audio_tower.ln_post"
    )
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
    build, channels, bins = layers.at("audio_tower.chunks"), audio.downsample_hidden_size, audio.num_mel_bins
    frames = build.op("Shape", features, start=2)
    chunks, left = _divide(build, frames, CHUNK_FRAMES)
    last = build.op(
        "Div", build.op("Add", left, build.integers(FRAMES_PER_TOKEN - 1)), build.integers(FRAMES_PER_TOKEN)
    )
    tokens = build.op("Add", build.op("Mul", chunks, build.integers(CHUNK_TOKENS)), last)
    missing = _divide(build, build.op("Sub", build.integers(CHUNK_FRAMES), left), CHUNK_FRAMES)[1]
    x = build.op("Pad", features, build.op("Concat", build.integers([0] * 5), missing, axis=0))
    x = build.op("Transpose", build.op("Reshape", x, build.integers([1, bins, -1, CHUNK_FRAMES])), perm=[2, 0, 1, 3])
    for at, inputs in enumerate((1, channels, channels), 1):
        name, bins = f"audio_tower.conv2d{at}", (bins + 1) // 2
        kernel = layers.weight(f"{name}.weight", channels, inputs, 3, 3), layers.weight(f"{name}.bias", channels)
        x = build.op("Gelu", layers.at(name).op("Conv", x, *kernel, strides=[2, 2], pads=[1] * 4))
    x = build.op("Reshape", build.op("Transpose", x, perm=[0, 3, 1, 2]), build.integers([1, -1, channels * bins]))
    x = build.op("Slice", x, build.integers([0]), tokens, build.integers([1]))
    return layers.linear(x, "audio_tower.conv_out", channels * bins, audio.d_model), tokens
