"""Static int8 as QuantizeLinear and DequantizeLinear pairs, which runtimes turn into integer kernels."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from olivepress.families.cnn.prepare import is_standard, weights_of
from olivepress.graph import edit
from olivepress.graph.edit import Builder, clamp_bounds, label, operand
from olivepress.graph.int8 import bound_pairs, channel_scales

# These only move numbers, so their output is on their input's grid.
MOVING = ("MaxPool", "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze")
_COMPUTING = ("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu")
_LARGEST_BIAS = 2**30


@dataclass(frozen=True)
class Grid:
    scale: float
    zero: int

    @classmethod
    def over(cls, low: float, high: float) -> Grid:
        scale = max((max(high, 0) - min(low, 0)) / 255, 1e-12)
        return cls(float(np.float32(scale)), round(-min(low, 0) / scale))


def data_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[: None if node.op_type in _COMPUTING else 1] if value is not None]


def can_quantize(node: ir.Node, floats: Container[str]) -> bool:
    values = [*data_inputs(node), *node.outputs]
    if node.domain or len(node.outputs) > 1 or not all(value.name in floats for value in values):
        return False
    # What makes an output is left in float where that costs nothing, which spares the output a rounding.
    return is_standard(node) or (node.op_type in MOVING + _COMPUTING and not node.outputs[0].is_graph_output())


@dataclass
class StaticInt8:
    grids: Mapping[str, Grid]
    """By the name of the value."""
    nodes: Container[str]
    per_channel: Container[str]
    mean_inputs: Mapping[str, np.ndarray]
    """Of each layer, by channel. The bias makes up for what rounding the weights does to the mean."""
    round: Callable[[str, np.ndarray, np.ndarray], np.ndarray]
    """A layer's codes, from its name, its rows of weights and their scales."""
    _constants: dict[tuple[ir.Graph, Grid], tuple[ir.Value, ir.Value]] = field(default_factory=dict)

    def applies_to(self, node: ir.Node) -> bool:
        return label(node) in self.nodes

    def weight(self, node: ir.Node) -> ir.Value | None:
        return operand(node, 1) if is_standard(node) else None

    def saved_bytes(self, weight: ir.Value) -> int:
        return 3 * edit.tensor_of(weight).size

    def lowered(self, build: Builder, node: ir.Node) -> list[ir.Value]:
        inputs = [self._on_grid(build, value, value) for value in data_inputs(node)]
        inputs += self._weights(build, node) if is_standard(node) else []
        copy = build.copy(node)
        copy.resize_inputs(max(len(inputs), len(copy.inputs)))
        for index, value in enumerate(inputs):
            copy.replace_input_with(index, value)
        is_exact = node.op_type == "Gemm" and node.outputs[0].name not in self.grids
        return [copy.outputs[0] if is_exact else self._on_grid(build, copy.outputs[0], node.outputs[0])]

    def _on_grid(self, build: Builder, value: ir.Value, like: ir.Value) -> ir.Value:
        grid = self.grids[str(like.name)]
        if (build.home, grid) not in self._constants:
            scale = build.constant(np.array(grid.scale, np.float32), f"{like.name}.scale")
            zero = build.constant(np.array(grid.zero, np.uint8), f"{like.name}.zero")
            self._constants[build.home, grid] = scale, zero
        scale, zero = self._constants[build.home, grid]
        return build.op("DequantizeLinear", build.op("QuantizeLinear", value, scale, zero), scale, zero)

    def _weights(self, build: Builder, node: ir.Node) -> list[ir.Value]:
        name = label(node)
        weight, bias = weights_of(node)
        step = self.grids[str(operand(node, 0).name)].scale
        groups = edit.attributes(node).get("group", 1)
        per_channel = name in self.per_channel
        # The kernels pair neighbouring input channels, and a depthwise kernel pairs nothing.
        is_paired = weight.shape[1] > 1 or groups < len(weight)
        channels_last = np.moveaxis(weight, 1, -1)
        rows = channels_last.reshape(len(weight), -1)
        scales = channel_scales(rows, per_channel, is_paired)
        # A channel whose weights are next to nothing would get a bias that 32 bits cannot hold.
        least = np.abs(bias) / (step * _LARGEST_BIAS)
        scales = np.maximum(scales, least if per_channel else least.max()).astype(np.float32)
        codes = self.round(name, rows, scales)
        codes = np.moveaxis((bound_pairs(codes) if is_paired else codes).reshape(channels_last.shape), -1, 1)
        errors = ((codes.T * scales).T - weight).reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(3)
        bias = bias - (errors @ self.mean_inputs[name].reshape(groups, -1, 1)).ravel()
        steps = np.maximum(scales * np.float32(step), np.finfo(np.float32).tiny)
        whole = np.rint(bias.astype(np.float64) / steps).clip(-2 * _LARGEST_BIAS + 1, 2 * _LARGEST_BIAS - 1)

        def stored(kind: str, data: np.ndarray, scale: np.ndarray) -> ir.Value:
            scale = scale if per_channel else np.array(scale[0])
            parts = {"codes": data, "scales": scale}
            if kind == "weight":
                parts["zeros"] = np.zeros_like(scale, np.int8)
            constants = [build.constant(array, f"{name}.{kind}.{key}") for key, array in parts.items()]
            return build.op("DequantizeLinear", *constants, axis=0)

        return [stored("weight", codes.astype(np.int8), scales), stored("bias", whole.astype(np.int32), steps)]


def fuse(graph: ir.Graph) -> Counter[str]:
    """Drop each ReLU that the grid before it already applies, and each rounding to the grid that a value is on."""
    fused: Counter[str] = Counter()
    for node in list(graph):
        first = edit.optional_operand(node, 0)
        before = None if first is None else first.producer()
        if before is None or before.op_type != "DequantizeLinear" or not (rounding := operand(before, 0).producer()):
            continue
        if (bounds := clamp_bounds(node)) and edit.sole_consumer(before.outputs[0]):
            scale, zero = (edit.read(operand(before, index)).item() for index in (1, 2))
            if zero == 0 and 255 * scale <= bounds[1] * 1.001 and (layer := operand(rounding, 0).producer()):
                fused[f"{'Linear' if layer.op_type == 'Gemm' else layer.op_type}+ReLU"] += 1
                edit.replace(node, before.outputs[0])
        elif node.op_type == "QuantizeLinear" and node.inputs[1:] == before.inputs[1:]:
            for again in node.outputs[0].consumers():
                again.outputs[0].replace_all_uses_with(before.outputs[0])
    return fused
