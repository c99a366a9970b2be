"""Cut the one graph into GenAI's three. The first computes its own log-mel features, so that an app need not."""

import numpy as np
import onnx_ir as ir

from olivepress.families.qwen3_asr.encoder import FEATURES, PLACE, count_audio_tokens
from olivepress.graph import io
from olivepress.graph.edit import Builder, declare, operand
from olivepress.graph.feeds import EMBEDS_INPUT

WAVEFORM, ENCODED = "waveform", "audio_features"
FRAME, HOP, SHORTEST = 400, 160, 8000
_FLOAT, _END = ir.DataType.FLOAT, 2**31 - 1


def _placement(graph: ir.Graph) -> ir.Node:
    return next(node for node in graph if node.op_type == "Gather" and str(node.name).startswith(PLACE))


def keep_encoder(model: ir.Model, mel_filters: np.ndarray, width: int) -> None:
    """`mel_filters` is [frequencies, bins]."""
    graph, placement = model.graph, _placement(model.graph)
    features = next(value for value in graph.inputs if value.name == FEATURES)
    waveform, build = ir.val(WAVEFORM, _FLOAT, ir.Shape([1, "samples"])), Builder(graph[0], "log_mel")
    features.replace_all_uses_with(build.op("Cast", _log_mel(build, waveform, mel_filters), to=features.dtype))
    graph.outputs[:] = [declare(operand(placement, 0), ENCODED, placement.outputs[0].dtype or _FLOAT, 1, "rows", width)]
    io.remove_unused(model)
    graph.inputs[:] = [waveform]


def keep_decoder(model: ir.Model, width: int) -> ir.DataType:
    """Returns the type of the encoder's output."""
    graph, placed = model.graph, _placement(model.graph).outputs[0]
    dtype = placed.dtype or _FLOAT
    placed.replace_all_uses_with(embedded := ir.val(EMBEDS_INPUT, dtype, ir.Shape(["batch", "length", width])))
    io.remove_unused(model)
    graph.inputs[:] = [embedded, *(value for value in graph.inputs if value.name != FEATURES)]
    return dtype


def embedding(audio_token: int, width: int, dtype: ir.DataType) -> ir.Model:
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
