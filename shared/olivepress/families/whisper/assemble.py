"""Write Whisper's graph from its weights.

Encoder and decoder are one graph, so that calibration can follow an error in the encoder to the logits. Convolutions
are written as products, so that they quantize like everything else.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import MICROSOFT, declare, operand
from olivepress.graph.layers import PAST, PRESENT, Layers, Weights

FEATURES = "audio_features"
HIDDEN = "hidden_states"
# Identities, which give a rotation of the encoder's stream a place to begin and end.
STREAM_ENTRY = "encoder.stream_entry"
STREAM_EXIT = "encoder.stream_exit"
POSITIONS = 1500
END = 2**31 - 1
_FLOAT = ir.DataType.FLOAT


def assemble(config: Any, weights: Weights) -> ir.Model:
    """`config` and the names in `weights` are those of transformers. Weights are read when the model is saved."""
    ids = ir.val("input_ids", ir.DataType.INT32, ir.Shape(["batch", "length"]))
    features = ir.val(FEATURES, _FLOAT, ir.Shape(["batch", config.num_mel_bins, 2 * POSITIONS]))
    anchor = ir.node("Identity", [ids])
    graph = ir.Graph([ids, features], [], nodes=[anchor], opset_imports={"": 21, MICROSOFT: 1})
    writer = _Writer(anchor, config, weights)
    audio = writer.encoder(features)
    hidden = writer.identity(audio, STREAM_EXIT)
    logits = writer.decoder(ids, audio)
    graph.outputs[:0] = [
        declare(logits, "logits", _FLOAT, "batch", "length", config.vocab_size),
        declare(hidden, HIDDEN, _FLOAT, "batch", POSITIONS, config.d_model),
    ]
    graph.remove(anchor, safe=True)
    return ir.Model(graph, ir_version=10)


class _Writer(Layers):
    def __init__(self, anchor: ir.Node, config: Any, weights: Weights) -> None:
        super().__init__(anchor, weights, config.d_model, biased=True)
        self.config = config

    def encoder(self, features: ir.Value) -> ir.Value:
        x = self.at("encoder").op("Transpose", features, perm=[0, 2, 1])
        x = self.convolution(x, "encoder.conv1", self.config.num_mel_bins, stride=1)
        x = self.identity(self.convolution(x, "encoder.conv2", self.width, stride=2), STREAM_ENTRY)
        stream = self.at("encoder").op("Add", x, self.weight("encoder.embed_positions.weight", POSITIONS, self.width))
        return self.norm(*self.encoder_layers(stream, "encoder", self.config), "encoder.layer_norm")[0]

    def decoder(self, ids: ir.Value, audio: ir.Value) -> ir.Value:
        build = self.at("decoder")
        heads = self.config.decoder_attention_heads
        vocabulary = self.config.vocab_size
        pasts = [
            [self.cache(ir.val(""), PAST.format(kind, "self", index), "past") for kind in ("key", "value")]
            for index in range(self.config.decoder_layers)
        ]
        build.graph.inputs.extend(past for pair in pasts for past in pair)
        first = build.op("Gather", build.op("Shape", pasts[0][0]), build.integers(2))
        length = build.op("Gather", build.op("Shape", ids), build.integers(1))
        positions = build.op("Range", first, build.op("Add", first, length), build.integers(1))
        places = self.weight("decoder.embed_positions.weight", self.config.max_target_positions, self.width)
        tokens = build.op("Gather", self.weight("decoder.embed_tokens.weight", vocabulary, self.width), ids)
        stream = build.op("Add", tokens, build.op("Gather", places, positions))
        branch = None
        for index, past in enumerate(pasts):
            layer = f"decoder.layers.{index}"
            x, stream = self.norm(stream, branch, f"{layer}.self_attn_layer_norm")
            self_attention = f"{layer}.self_attn"
            inputs = [*self.projections(x, self_attention, "qkv"), None, None, None, *past]
            branch, presents = self.attention(self_attention, *inputs, num_heads=heads, unidirectional=1, outputs=3)
            for kind, present in zip(("key", "value"), presents, strict=True):
                build.graph.outputs.append(self.cache(present, PRESENT.format(kind, "self", index), "total"))
            x, stream = self.norm(stream, branch, f"{layer}.encoder_attn_layer_norm")
            cross = f"{layer}.encoder_attn"
            inputs = [*self.projections(x, cross, "q"), *self.projections(audio, cross, "kv")]
            branch, _ = self.attention(cross, *inputs, num_heads=heads)
            x, stream = self.norm(stream, branch, f"{layer}.final_layer_norm")
            branch = self.mlp(x, layer, self.config.decoder_ffn_dim)
        head = edit.deferred(lambda: self.weights["proj_out.weight"]().T, (self.width, vocabulary))
        x = self.norm(stream, branch, "decoder.layer_norm")[0]
        return self.at("head").op("MatMul", x, build.constant(head, "proj_out.weight"))

    def cache(self, value: ir.Value, name: str, length: str) -> ir.Value:
        heads = self.config.decoder_attention_heads
        return declare(value, name, _FLOAT, "batch", heads, length, self.width // heads)

    def identity(self, x: ir.Value, name: str) -> ir.Value:
        return self.at(name).op("MatMul", x, self.at(name).constant(np.eye(self.width, dtype=np.float32), name))

    def convolution(self, x: ir.Value, name: str, channels: int, stride: int) -> ir.Value:
        build = self.at(name)
        padded = build.op("Pad", x, build.integers([0, 1, 0, 0, 1, 0]))
        taps = [
            build.op("Slice", padded, *(build.integers([bound]) for bound in (start, end, 1, stride)))
            for start, end in enumerate((-2, -1, END))
        ]
        return build.op("Gelu", self.linear(build.op("Concat", *taps, axis=-1), name, 3 * channels, self.width))


def features_input(graph: ir.Graph) -> ir.Value:
    return next(value for value in graph.inputs if value.name == FEATURES)


def stream_entry(graph: ir.Graph) -> ir.Value:
    """The encoder's stream before positions are added."""
    return graph.initializers[STREAM_ENTRY].consumers()[0].outputs[0]


def encoder_nodes(graph: ir.Graph) -> list[ir.Node]:
    features = {features_input(graph)}
    audio_only = edit.downstream(graph, features) - edit.downstream(graph, set(graph.inputs) - features)
    return [node for node in graph if node.outputs[0] in audio_only]


def attentions(graph: ir.Graph) -> tuple[list[ir.Node], list[ir.Node]]:
    """Those that look at the audio: the encoder's self-attention, and the decoder's cross-attention."""
    encoder = set(encoder_nodes(graph))
    nodes = [node for node in graph if node.op_type == "MultiHeadAttention" and operand(node, 1).producer() in encoder]
    return [node for node in nodes if node in encoder], [node for node in nodes if node not in encoder]
