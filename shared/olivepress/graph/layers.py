"""Write the layers of a transformer from its weights, which are read only when the model is saved."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.graph import edit
from olivepress.graph.edit import MICROSOFT, Builder

Weights = Mapping[str, Callable[[], np.ndarray]]
"""By their names in transformers."""
PAST = "past_{}_{}_{}"
PRESENT = "present_{}_{}_{}"
"""Filled with key or value, self or cross, and the layer."""


class Layers:
    """With `biased`, products have a bias and norms are LayerNorm. Without, there is none and they are RMSNorm."""

    def __init__(self, anchor: ir.Node, weights: Weights, width: int, biased: bool, epsilon: float = 1e-5) -> None:
        self.anchor = anchor
        self.weights = weights
        self.width = width
        self.biased = biased
        self.epsilon = epsilon

    def at(self, name: str) -> Builder:
        return Builder(self.anchor, name)

    def weight(self, name: str, *shape: int) -> ir.Value:
        return self.at(name).constant(edit.deferred(self.weights[name], shape), name)

    def linear(self, x: ir.Value, name: str, inputs: int, outputs: int, modules: list[str] | None = None) -> ir.Value:
        """One product for all `modules`, side by side. A convolution's taps follow one another along the inputs."""
        build = self.at(name)
        names = modules or [name]

        def matrix() -> np.ndarray:
            matrices = [self.weights[f"{module}.weight"]().T.reshape(inputs, -1) for module in names]
            return np.concatenate(matrices, axis=1) if modules else matrices[0]

        product = build.op("MatMul", x, build.constant(edit.deferred(matrix, (inputs, outputs)), f"{name}.weight"))
        if not self.biased:
            return product
        zeros = np.zeros(outputs // len(names), np.float32)
        biases = [self.weights.get(f"{module}.bias", lambda: zeros)() for module in names]
        return build.op("Add", product, build.constant(np.concatenate(biases), f"{name}.bias"))

    def norm(self, stream: ir.Value, branch: ir.Value | None, name: str) -> tuple[ir.Value, ir.Value]:
        """The normalized stream, and the stream with the branch added."""
        build = self.at(name)
        kind = "LayerNormalization" if self.biased else "SimplifiedLayerNormalization"
        parts = ["weight", "bias"] if self.biased else ["weight"]
        affine = [self.weight(f"{name}.{part}", self.width) for part in parts]
        if branch is None:
            return build.op(kind, stream, *affine, epsilon=self.epsilon), stream
        node = build.node(f"Skip{kind}", stream, branch, *affine, domain=MICROSOFT, outputs=4, epsilon=self.epsilon)
        return node.outputs[0], node.outputs[3]

    def projections(self, x: ir.Value, name: str, letters: str, sizes: list[int] | None = None) -> list[ir.Value]:
        build = self.at(name)
        modules = [f"{name}.{letter}_proj" for letter in letters]
        sizes = sizes or [self.width] * len(letters)
        joined = self.linear(x, f"{name}.{letters}_proj", self.width, sum(sizes), modules)
        if len(letters) == 1:
            return [joined]
        return list(build.node("Split", joined, build.integers(sizes), outputs=len(letters), axis=-1).outputs)

    def attention(self, name: str, *inputs: ir.Value | None, **attrs: Any) -> tuple[ir.Value, list[ir.Value]]:
        """Its projected output, and its cache."""
        mixed, *cache = self.at(name).node("MultiHeadAttention", *inputs, domain=MICROSOFT, **attrs).outputs
        return self.linear(mixed, f"{name}.out_proj", self.width, self.width), cache

    def mlp(self, x: ir.Value, layer: str, inner: int) -> ir.Value:
        wide = self.at(layer).op("Gelu", self.linear(x, f"{layer}.fc1", self.width, inner))
        return self.linear(wide, f"{layer}.fc2", inner, self.width)

    def encoder_layers(
        self, stream: ir.Value, name: str, config: Any, bias: ir.Value | None = None
    ) -> tuple[ir.Value, ir.Value | None]:
        """Each norm comes before its branch. Returns the stream and its last branch. `bias` is added to the scores."""
        branch = None
        rest = [] if bias is None else [None, None, bias]
        for layer in (f"{name}.layers.{index}" for index in range(config.encoder_layers)):
            x, stream = self.norm(stream, branch, f"{layer}.self_attn_layer_norm")
            qkv = self.projections(x, f"{layer}.self_attn", "qkv")
            branch, _ = self.attention(f"{layer}.self_attn", *qkv, *rest, num_heads=config.encoder_attention_heads)
            x, stream = self.norm(stream, branch, f"{layer}.final_layer_norm")
            branch = self.mlp(x, layer, config.encoder_ffn_dim)
        return stream, branch
