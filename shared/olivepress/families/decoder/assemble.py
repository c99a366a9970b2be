"""Write a decoder from its weights: one inside a larger model, or a mixture of experts.

GenAI's builder ramps YaRN wrongly and drops the scaling of late queries, and mobius drops that scaling wherever it
uses grouped-query attention. Here the frequencies come from transformers itself.

The decoder looks tokens up on its own, so that a tied table is stored once. From `inputs_embeds` it takes only the
positions of image or audio tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from safetensors import safe_open

from olivepress.basics.errors import OlivepressError
from olivepress.basics.source import safetensors_files
from olivepress.bundle import genai_config
from olivepress.graph import edit, experts
from olivepress.graph.edit import MICROSOFT, Builder, declare
from olivepress.graph.feeds import EMBEDS_INPUT
from olivepress.graph.io import GRAPH_FILE
from olivepress.graph.layers import Layers, Weights
from olivepress.graph.rotary_tables import rotary_tables

PAST, PRESENT = "past_key_values.{}.{}", "present.{}.{}"
"""Filled with the layer, and key or value."""
_FLOAT, _INT32, _INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64


@dataclass
class Rope:
    frequencies: np.ndarray
    amplitude: float


def assemble(config: Any, rope: Rope, image_token: int | None, weights: Weights) -> ir.Model:
    """`config` is transformers' text config. Weights are read when the model is saved."""
    ids = ir.val("input_ids", _INT64, ir.Shape(["batch", "length"]))
    mask = ir.val("attention_mask", _INT64, ir.Shape(["batch", "total"]))
    anchor = ir.node("Identity", [ids])
    graph = ir.Graph([ids, mask], [], nodes=[anchor], opset_imports={"": 21, MICROSOFT: 1})
    writer = _Writer(anchor, config, weights)
    build = writer.at("embedding")
    stream = build.op("Gather", writer.weight("embed_tokens.weight", config.vocab_size, config.hidden_size), ids)
    if factor := getattr(config, "embedding_multiplier", None):
        stream = build.op("Mul", stream, build.scalar(factor))
    if image_token is not None:
        images = ir.val(EMBEDS_INPUT, _FLOAT, ir.Shape(["batch", "length", config.hidden_size]))
        graph.inputs.append(images)
        is_image = build.op("Unsqueeze", build.op("Equal", ids, build.integers(image_token)), build.integers([2]))
        stream = build.op("Where", is_image, images, stream)

    filled = build.op("ReduceSum", mask, build.integers([1]), keepdims=1)
    last = build.op("Cast", build.op("Sub", filled, build.integers(1)), to=_INT32)
    total = build.op("Cast", build.op("Gather", build.op("Shape", mask), build.integers(1)), to=_INT32)
    tables = rotary_tables(build, rope.frequencies, rope.amplitude, config.max_position_embeddings)
    query_scale = _query_scale(build, config, ids, filled)
    branch = None
    for index in range(config.num_hidden_layers):
        x, stream = writer.norm(stream, branch, f"layers.{index}.input_layernorm")
        branch = writer.grouped_attention(x, index, query_scale, last, total, *tables)
        x, stream = writer.norm(stream, branch, f"layers.{index}.post_attention_layernorm")
        mlp = f"layers.{index}.mlp"
        branch = writer.mixture(x, mlp) if f"{mlp}.experts.down_proj" in weights else writer.gated_mlp(x, mlp)
    logits = writer.linear(writer.norm(stream, branch, "norm")[0], "lm_head", config.hidden_size, config.vocab_size)
    graph.outputs.insert(0, declare(logits, "logits", _FLOAT, "batch", "length", config.vocab_size))
    graph.remove(anchor, safe=True)
    return ir.Model(graph, ir_version=10)


def drop_image_input(graph: ir.Graph) -> None:
    """Make it a plain text decoder."""
    images = next(value for value in graph.inputs if value.name == EMBEDS_INPUT)
    (merge,) = images.consumers()
    merge.outputs[0].replace_all_uses_with(edit.operand(merge, 2))
    graph.remove(merge, safe=True)
    graph.inputs.remove(images)


def _query_scale(build: Builder, config: Any, ids: ir.Value, filled: ir.Value) -> ir.Value | None:
    """Queries grow with each original context that has passed. By a table, since float16 cannot count that far."""
    beta, span = map(config.rope_parameters.get, ("llama_4_scaling_beta", "original_max_position_embeddings"))
    if not beta:
        return None
    length = build.op("Gather", build.op("Shape", ids), build.integers(1))
    first = build.op("Relu", build.op("Cast", build.op("Sub", filled, length), to=_INT32))
    steps = build.op("Cast", build.op("Range", build.integers(0), length, build.integers(1)), to=_INT32)
    spans = build.op("Div", build.op("Add", first, steps), build.constant(np.array(span, np.int32)))
    scales = 1 + beta * np.log1p(np.arange(config.max_position_embeddings // span + 1))
    return build.op("Gather", build.constant(scales[:, None].astype(np.float32)), spans)


class _Writer(Layers):
    def __init__(self, anchor: ir.Node, config: Any, weights: Weights) -> None:
        super().__init__(anchor, weights, config.hidden_size, biased=False, epsilon=config.rms_norm_eps)
        self.config = config

    def grouped_attention(self, x: ir.Value, index: int, query_scale: ir.Value | None, *shared: ir.Value) -> ir.Value:
        config = self.config
        name = f"layers.{index}.self_attn"
        build = self.at(name)
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        sizes = [count * config.head_dim for count in (heads, groups, groups)]
        query, key, value = self.projections(x, name, "qkv", sizes)
        if f"{name}.q_norm.weight" in self.weights:
            query, key = self.head_norm(query, f"{name}.q_norm", heads), self.head_norm(key, f"{name}.k_norm", groups)
        if query_scale is not None:
            query = build.op("Mul", query, query_scale)
        past = [self.cache(ir.val(""), PAST.format(index, kind), "past") for kind in ("key", "value")]
        attrs = {"num_heads": heads, "kv_num_heads": groups, "do_rotary": 1}
        attrs["local_window_size"] = getattr(config, "sliding_window", None) or -1
        if scale := getattr(config, "attention_multiplier", None):
            attrs["scale"] = float(scale)
        inputs = (query, key, value, *past, *shared)
        node = build.node("GroupQueryAttention", *inputs, domain=MICROSOFT, outputs=3, **attrs)
        build.graph.inputs.extend(past)
        for kind, present in zip(("key", "value"), node.outputs[1:], strict=True):
            build.graph.outputs.append(self.cache(present, PRESENT.format(index, kind), "total"))
        return self.linear(node.outputs[0], f"{name}.o_proj", heads * config.head_dim, self.width)

    def head_norm(self, x: ir.Value, name: str, heads: int) -> ir.Value:
        build = self.at(name)
        size = self.config.head_dim
        by_head = build.op("Reshape", x, build.integers([0, -1, size]))
        gain = self.weight(f"{name}.weight", size)
        normed = build.op("SimplifiedLayerNormalization", by_head, gain, epsilon=self.epsilon)
        return build.op("Reshape", normed, build.integers([0, -1, heads * size]))

    def cache(self, value: ir.Value, name: str, length: str) -> ir.Value:
        return declare(value, name, _FLOAT, "batch", self.config.num_key_value_heads, length, self.config.head_dim)

    def gated_mlp(self, x: ir.Value, name: str) -> ir.Value:
        build = self.at(name)
        inner = self.config.intermediate_size
        gate, up = (self.linear(x, f"{name}.{part}_proj", self.width, inner) for part in ("gate", "up"))
        gated = build.op("Mul", build.op("Mul", gate, build.op("Sigmoid", gate)), up)
        return self.linear(gated, f"{name}.down_proj", inner, self.width)

    def mixture(self, x: ir.Value, name: str) -> ir.Value:
        config = self.config
        build = self.at(name)
        count = config.num_local_experts
        inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
        up_name = f"{name}.experts.gate_up_proj"
        up = edit.deferred(lambda: experts.interleaved(self.weights[up_name]()), (count, 2 * inner, self.width))
        down = self.weight(f"{name}.experts.down_proj", count, self.width, inner)
        scores = self.linear(x, f"{name}.gate", self.width, count)
        rescale = getattr(config, "norm_topk_prob", True)
        return experts.mix(build, x, scores, build.constant(up, up_name), down, config.num_experts_per_tok, rescale)


def lazy_weights(checkpoint: Path) -> dict[str, Callable[[], np.ndarray]]:
    """By their names inside the decoder, the encoder or the projector. Each read maps the file afresh."""
    weights: dict[str, Callable[[], np.ndarray]] = {}
    for shard in safetensors_files(checkpoint):
        for name in safe_open(shard, "pt").keys():  # noqa: SIM118
            short = name.removeprefix("model.").removeprefix("language_model.").removeprefix("model.")
            weights[short] = partial(_read, shard, name)
    if "embed_tokens.weight" not in weights:
        raise OlivepressError("The checkpoint has no token table in model*.safetensors.")
    return {"lm_head.weight": weights["embed_tokens.weight"]} | weights


def _read(shard: Path, name: str) -> np.ndarray:
    return safe_open(shard, "pt").get_tensor(name).to(torch.float32, copy=True).numpy()


def decoder_config(text: Any, model_type: str) -> genai_config.Config:
    """For the decoder alone. `text` is transformers' text config."""

    def caches(role: str, pattern: str) -> dict[str, str]:
        return {f"{role}_{kind}_names": pattern.format("%d", kind) for kind in ("key", "value")}

    sizes = ("hidden_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers")
    decoder = {
        "filename": GRAPH_FILE,
        "head_size": text.head_dim,
        **{name: getattr(text, name) for name in sizes},
        "inputs": {name: name for name in ("input_ids", EMBEDS_INPUT, "attention_mask")} | caches("past", PAST),
        "outputs": {"logits": "logits", **caches("present", PRESENT)},
    }
    model = {"context_length": text.max_position_embeddings, "vocab_size": text.vocab_size, "decoder": decoder}
    return {"model": {"type": model_type, **model}, "search": {"past_present_share_buffer": True}}
