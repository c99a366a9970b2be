"""Write T5, BART or Marian from its weights, as one graph from both token sequences to the logits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.families.seq2seq import T5_TYPES
from olivepress.graph import edit
from olivepress.graph.edit import MICROSOFT, Builder, declare
from olivepress.graph.feeds import DECODER_IDS
from olivepress.graph.layers import PAST, PRESENT, Layers, Weights

CROSS_ATTENTIONS = (".EncDecAttention", ".encoder_attn")
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
# Low enough to hide a key, and small enough for float16.
_HIDDEN = -1e4
ACTIVATIONS: dict[str, Callable[[Builder, ir.Value], ir.Value]] = {
    "relu": lambda build, x: build.op("Relu", x),
    "gelu": lambda build, x: build.op("Gelu", x),
    "gelu_new": lambda build, x: build.op("Gelu", x, approximate="tanh"),
    **dict.fromkeys(("silu", "swish"), lambda build, x: build.op("Mul", x, build.op("Sigmoid", x))),
}


def assemble(config: Any, weights: Weights) -> ir.Model:
    """For T5, `weights` also has each side's `position_bias`, by head and by distance from -limit to limit."""
    source, mask = (ir.val(name, _INT64, ir.Shape(["batch", "source"])) for name in ("input_ids", "attention_mask"))
    target = ir.val(DECODER_IDS, _INT64, ir.Shape(["batch", "length"]))
    anchor = ir.node("Identity", [source])
    graph = ir.Graph([source, mask, target], [], nodes=[anchor], opset_imports={"": 21, MICROSOFT: 1})
    writer = (_T5 if config.model_type in T5_TYPES else _Bart)(anchor, config, weights)
    logits = writer.decoder(target, writer.encoder(source, mask), mask)
    graph.outputs.insert(0, declare(logits, "logits", _FLOAT, "batch", "length", edit.shape_of(writer.head)[1]))
    graph.remove(anchor, safe=True)
    return ir.Model(graph, ir_version=10)


def _scalar(build: Builder, value: float) -> ir.Value:
    return build.constant(np.array(value, np.float32))


class _Writer(Layers):
    letters: tuple[str, ...]
    """The names of an attention's query, key, value and output."""
    scale: float

    def __init__(self, anchor: ir.Node, config: Any, weights: Weights, heads: int, size: int, **norms: Any) -> None:
        super().__init__(anchor, weights, config.d_model, **norms)
        self.config = config
        self.heads, self.size = heads, size
        shape = weights["lm_head.weight"]().T.shape
        self.head = self.at("lm_head").constant(edit.deferred(lambda: weights["lm_head.weight"]().T, shape), "lm_head")

    def tokens(self, side: str, ids: ir.Value) -> ir.Value:
        build = self.at(f"{side}.embed_tokens")
        name = f"{side}.embed_tokens.weight"
        table = self.weights[name]()
        if side == "decoder" and np.array_equal(table, self.weights["lm_head.weight"]()):
            return build.op("Transpose", build.op("Gather", self.head, ids, axis=1), perm=[1, 2, 0])
        return build.op("Gather", self.weight(name, *table.shape), ids)

    def positions(self, side: str, ids: ir.Value, past: ir.Value | None = None) -> tuple[ir.Value, ir.Value]:
        """Of the new tokens, and of all."""
        build = self.at(f"{side}.positions")
        zero, one = build.integers(0), build.integers(1)
        first = zero if past is None else build.op("Gather", build.op("Shape", past), build.integers(2))
        end = build.op("Add", first, build.op("Gather", build.op("Shape", ids), one))
        return build.op("Range", first, end, one), build.op("Range", zero, end, one)

    def padding(self, side: str, mask: ir.Value, queries: ir.Value) -> ir.Value:
        """[batch, 1, queries, keys], to add to the scores."""
        build = self.at(f"{side}.padding")
        hidden = build.op("Cast", build.op("Equal", mask, build.integers(0)), to=_FLOAT)
        scores = build.op("Unsqueeze", build.op("Mul", hidden, _scalar(build, _HIDDEN)), build.integers([1, 2]))
        return build.op("Expand", scores, build.op("Concat", build.op("Shape", queries), build.integers([1]), axis=0))

    def cache(self, layer: int) -> list[ir.Value]:
        """A layer's past keys and values, as new inputs of the graph."""
        names = [PAST.format(kind, "self", layer) for kind in ("key", "value")]
        past = [declare(ir.val(""), name, _FLOAT, "batch", self.heads, "past", self.size) for name in names]
        self.at("decoder").graph.inputs.extend(past)
        return past

    def _project(self, x: ir.Value, name: str, letters: tuple[str, ...]) -> list[ir.Value]:
        count = len(letters)
        modules = [f"{name}.{letter}" for letter in letters]
        initials = "".join(letter[0] for letter in letters)
        joined = self.linear(x, f"{name}.{initials}", self.width, self.heads * self.size * count, modules)
        if count == 1:
            return [joined]
        return list(self.at(name).node("Split", joined, outputs=count, num_outputs=count, axis=-1).outputs)

    def _attend(self, name: str, *inputs: ir.Value | None, **attrs: Any) -> ir.Value:
        build = self.at(name)
        attrs |= {"num_heads": self.heads, "scale": self.scale}
        mixed, *presents = build.node("MultiHeadAttention", *inputs, domain=MICROSOFT, **attrs).outputs
        for present, past in zip(presents, filter(None, inputs[6:]), strict=True):
            renamed = str(past.name).replace(PAST[:4], PRESENT[:7])
            build.graph.outputs.append(declare(present, renamed, _FLOAT, "batch", self.heads, "total", self.size))
        return self.linear(mixed, f"{name}.{self.letters[3]}", self.heads * self.size, self.width)

    def self_attention(self, x: ir.Value, name: str, bias: ir.Value | None, past: list[ir.Value]) -> ir.Value:
        attrs = {"unidirectional": 1, "outputs": 3} if past else {}
        return self._attend(name, *self._project(x, name, self.letters[:3]), None, None, bias, *past, **attrs)

    def cross_attention(self, x: ir.Value, name: str, encoded: ir.Value, padding: ir.Value) -> ir.Value:
        build = self.at(name)
        by_head = []
        for projected in self._project(encoded, name, self.letters[1:3]):
            split = build.op("Reshape", projected, build.integers([0, 0, self.heads, self.size]))
            by_head.append(build.op("Transpose", split, perm=[0, 2, 1, 3]))
        return self._attend(name, *self._project(x, name, self.letters[:1]), *by_head, None, None, padding)


class _T5(_Writer):
    letters = ("q", "k", "v", "o")
    scale = 1.0

    def __init__(self, anchor: ir.Node, config: Any, weights: Weights) -> None:
        epsilon = config.layer_norm_epsilon
        super().__init__(anchor, config, weights, config.num_heads, config.d_kv, biased=False, epsilon=epsilon)

    def position_bias(self, side: str, queries: ir.Value, keys: ir.Value) -> ir.Value:
        name = f"{side}.position_bias"
        build = self.at(name)
        limit = self.config.relative_attention_max_distance
        distance = build.op("Sub", keys, build.op("Unsqueeze", queries, build.integers([1])))
        shifted = build.op("Cast", build.op("Add", distance, build.integers(limit)), to=ir.DataType.INT32)
        column = build.op("Clip", shifted, *(build.constant(np.array(end, np.int32)) for end in (0, 2 * limit)))
        return build.op("Gather", build.constant(self.weights[name]()[None], name), column, axis=2)

    def feed_forward(self, stream: ir.Value, branch: ir.Value, layer: str) -> tuple[ir.Value, ir.Value]:
        x, stream = self.norm(stream, branch, f"{layer}.layer_norm")
        name = f"{layer}.DenseReluDense"
        build = self.at(name)
        inner = self.config.d_ff
        activate = ACTIVATIONS[self.config.dense_act_fn]
        if self.config.is_gated_act:
            both = self.linear(x, f"{name}.wi", self.width, 2 * inner, [f"{name}.wi_0", f"{name}.wi_1"])
            gate, up = build.node("Split", both, outputs=2, num_outputs=2, axis=-1).outputs
            wide = build.op("Mul", activate(build, gate), up)
        else:
            wide = activate(build, self.linear(x, f"{name}.wi", self.width, inner))
        return stream, self.linear(wide, f"{name}.wo", inner, self.width)

    def encoder(self, ids: ir.Value, mask: ir.Value) -> ir.Value:
        queries, keys = self.positions("encoder", ids)
        stream = self.tokens("encoder", ids)
        position_bias = self.position_bias("encoder", queries, keys)
        bias = self.at("encoder").op("Add", position_bias, self.padding("encoder", mask, queries))
        branch = None
        for layer in (f"encoder.block.{index}.layer" for index in range(self.config.num_layers)):
            x, stream = self.norm(stream, branch, f"{layer}.0.layer_norm")
            branch = self.self_attention(x, f"{layer}.0.SelfAttention", bias, [])
            stream, branch = self.feed_forward(stream, branch, f"{layer}.1")
        return self.norm(stream, branch, "encoder.final_layer_norm")[0]

    def decoder(self, ids: ir.Value, encoded: ir.Value, mask: ir.Value) -> ir.Value:
        pasts = [self.cache(index) for index in range(self.config.num_decoder_layers)]
        stream = self.tokens("decoder", ids)
        queries, keys = self.positions("decoder", ids, pasts[0][0])
        bias = self.position_bias("decoder", queries, keys)
        padding = self.padding("decoder", mask, queries)
        branch = None
        for index, past in enumerate(pasts):
            layer = f"decoder.block.{index}.layer"
            x, stream = self.norm(stream, branch, f"{layer}.0.layer_norm")
            branch = self.self_attention(x, f"{layer}.0.SelfAttention", bias, past)
            x, stream = self.norm(stream, branch, f"{layer}.1.layer_norm")
            branch = self.cross_attention(x, f"{layer}.1.EncDecAttention", encoded, padding)
            stream, branch = self.feed_forward(stream, branch, f"{layer}.2")
        x = self.norm(stream, branch, "decoder.final_layer_norm")[0]
        build = self.at("lm_head")
        if self.config.scale_decoder_outputs:
            x = build.op("Mul", x, _scalar(build, self.width**-0.5))
        return build.op("MatMul", x, self.head)


class _Bart(_Writer):
    letters = ("q_proj", "k_proj", "v_proj", "out_proj")

    def __init__(self, anchor: ir.Node, config: Any, weights: Weights) -> None:
        heads = config.decoder_attention_heads
        super().__init__(anchor, config, weights, heads, config.d_model // heads, biased=True)
        self.scale = self.size**-0.5

    def embed(self, side: str, ids: ir.Value, positions: ir.Value) -> ir.Value:
        build = self.at(f"{side}.embed_positions")
        x = self.tokens(side, ids)
        if self.config.scale_embedding:
            x = build.op("Mul", x, _scalar(build, self.width**0.5))
        name = f"{side}.embed_positions.weight"
        # BART's table starts with two rows that no position uses.
        table = self.weights[name]()[-self.config.max_position_embeddings :]
        x = build.op("Add", x, build.op("Gather", build.constant(table, name), positions))
        norm = f"{side}.layernorm_embedding"
        return self.norm(x, None, norm)[0] if f"{norm}.weight" in self.weights else x

    def feed_forward(self, x: ir.Value, layer: str, inner: int) -> ir.Value:
        wide = self.linear(x, f"{layer}.fc1", self.width, inner)
        wide = ACTIVATIONS[self.config.activation_function](self.at(layer), wide)
        return self.norm(x, self.linear(wide, f"{layer}.fc2", inner, self.width), f"{layer}.final_layer_norm")[0]

    def encoder(self, ids: ir.Value, mask: ir.Value) -> ir.Value:
        positions, _ = self.positions("encoder", ids)
        x = self.embed("encoder", ids, positions)
        padding = self.padding("encoder", mask, positions)
        for layer in (f"encoder.layers.{index}" for index in range(self.config.encoder_layers)):
            branch = self.self_attention(x, f"{layer}.self_attn", padding, [])
            x, _ = self.norm(x, branch, f"{layer}.self_attn_layer_norm")
            x = self.feed_forward(x, layer, self.config.encoder_ffn_dim)
        return x

    def decoder(self, ids: ir.Value, encoded: ir.Value, mask: ir.Value) -> ir.Value:
        pasts = [self.cache(index) for index in range(self.config.decoder_layers)]
        positions, _ = self.positions("decoder", ids, pasts[0][0])
        x = self.embed("decoder", ids, positions)
        padding = self.padding("decoder", mask, positions)
        for index, past in enumerate(pasts):
            layer = f"decoder.layers.{index}"
            branch = self.self_attention(x, f"{layer}.self_attn", None, past)
            x, _ = self.norm(x, branch, f"{layer}.self_attn_layer_norm")
            branch = self.cross_attention(x, f"{layer}.encoder_attn", encoded, padding)
            x, _ = self.norm(x, branch, f"{layer}.encoder_attn_layer_norm")
            x = self.feed_forward(x, layer, self.config.decoder_ffn_dim)
        build = self.at("lm_head")
        bias = build.constant(self.weights["final_logits_bias"]()[0], "lm_head.bias")
        return build.op("Add", build.op("MatMul", x, self.head), bias)
