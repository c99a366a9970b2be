"""Run an ONNX graph in PyTorch, forwards and backwards, with a few layers in memory at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from olivepress.graph import edit, experts
from olivepress.graph.edit import is_constant
from olivepress.graph.feeds import FIRST_SCORED, prompt_feeds
from olivepress.quantize.matrices import Matrix
from olivepress.quantize.operators import OPERATORS, mix_experts, widened

Tensors = dict[str, Tensor]
# A stage's weights, statistics and autograd tape take about 25 bytes a weight.
WEIGHTS_PER_STAGE = 200_000_000


def window_feeds(graph: ir.Graph, window: Tensors, head_size: int = 0) -> Tensors:
    """All the graph's inputs, from the tokens and whatever else the model looks at."""
    if "input_ids" not in window:
        return window
    given = {name: tensor.cpu().numpy() for name, tensor in window.items()}
    feeds = given | prompt_feeds(graph, given, head_size)
    return {name: torch.from_numpy(data) for name, data in feeds.items()}


def tokens_in(batch: Tensors) -> int:
    """A graph without tokens has one loss for each image."""
    if "input_ids" not in batch:
        return len(next(iter(batch.values())))
    return batch["input_ids"][:, first_scored(batch) :].numel()


def first_scored(batch: Tensors) -> int:
    return int(batch.get(FIRST_SCORED, 0))


def joined(windows: Sequence[Tensors]) -> list[Tensors]:
    """Neighbours with equally many tokens as one batch. Images and clips of any length go one at a time."""
    if "input_ids" not in windows[0] or FIRST_SCORED in windows[0]:
        return list(windows)
    runs = [list(run) for _, run in itertools.groupby(windows, lambda window: window["input_ids"].shape)]
    return [{name: torch.cat([window[name] for window in run]) for name in run[0]} for run in runs]


def moved(tensors: Tensors, device: torch.device) -> Tensors:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


class FloatWeights:
    """The graph's own matrices, read on first use. Subclasses watch them or stand in for them."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._loaded: dict[Matrix, Tensor] = {}

    def dense(self, matrix: Matrix) -> Tensor:
        if matrix not in self._loaded:
            self._loaded[matrix] = matrix.read(self.device).to(self.dtype)
        return self._loaded[matrix]

    def multiply(self, matrix: Matrix, x: Tensor) -> Tensor:
        return x.to(self.dtype) @ self.dense(matrix).T

    def multiply_routed(self, matrix: Matrix, x: Tensor, counts: list[int]) -> Tensor:
        """The tokens are sorted by expert, and `counts` says how many each has."""
        pairs = zip(x.to(self.dtype).split(counts), self.dense(matrix).chunk(len(counts)), strict=True)
        return torch.cat([tokens @ weight.T for tokens, weight in pairs])

    def look_up(self, matrix: Matrix, ids: Tensor) -> Tensor:
        return self.dense(matrix)[ids].float()

    def release(self) -> None:
        self._loaded.clear()


@dataclass
class Stage:
    nodes: list[ir.Node]
    matrices: list[Matrix]
    results: set[str]
    """What later stages need, whether this stage makes it or only hands it on."""


class Program:
    """The part of a graph that computes its first output, cut into stages."""

    def __init__(self, graph: ir.Graph, matrices: Sequence[Matrix], device: torch.device) -> None:
        self.graph = graph
        self.device = device
        self.output = graph.outputs[0].name or ""
        self._matrix_at = {node: matrix for matrix in matrices for node in (matrix.product, matrix.lookup) if node}
        self._experts_of: dict[ir.Value | None, Matrix] = {
            matrix.weight: matrix for matrix in matrices if matrix.mixture
        }
        self._constants: dict[ir.Value, Tensor] = {}
        self.stages = self._cut()

    def _operands(self, node: ir.Node) -> list[ir.Value]:
        if matrix := self._matrix_at.get(node):
            return [edit.operand(node, 1 if node is matrix.lookup else 0)]
        return [value for value in node.inputs if value is not None]

    def _cut(self) -> list[Stage]:
        needed = {self.output}
        stages = [Stage([], [], set(needed))]
        size = 0
        for node in reversed(self.graph):
            outputs = {output.name or "" for output in node.outputs}
            if node.op_type == "Constant" or not outputs & needed:
                continue
            used = list(filter(None, [self._matrix_at.get(node), *map(self._experts_of.get, node.inputs)]))
            if size and used and size + sum(matrix.rows * matrix.columns for matrix in used) > WEIGHTS_PER_STAGE:
                stages.insert(0, Stage([], [], set(needed)))
                size = 0
            for matrix in reversed(used):
                if matrix not in stages[0].matrices:
                    stages[0].matrices.insert(0, matrix)
                    size += matrix.rows * matrix.columns
            stages[0].nodes.insert(0, node)
            needed = needed - outputs | {value.name or "" for value in self._operands(node) if not is_constant(value)}
        return stages

    def constant(self, value: ir.Value) -> Tensor:
        if value not in self._constants:
            self._constants[value] = widened(torch.from_numpy(edit.read(value))).to(self.device)
        return self._constants[value]

    def run(self, stage: Stage, inputs: Tensors, weights: FloatWeights) -> Tensors:
        values = dict(inputs)
        self._run_nodes(stage.nodes, values, weights)
        return {name: values[name] for name in sorted(stage.results)}

    def walk(self, inputs: Tensors) -> Iterator[tuple[ir.Node, Tensors]]:
        """Run in float32, and show each node with the live values just before its turn. Ends with the output alone."""
        nodes = [node for stage in self.stages for node in stage.nodes]
        last_user = {value.name: node for node in nodes for value in self._operands(node)}
        values = moved(inputs, self.device)
        for node in nodes:
            yield node, values
            self._run_nodes([node], values, FloatWeights(self.device, torch.float32))
            for name in [name for name in values if last_user.get(name, node) is node and name != self.output]:
                del values[name]

    def _run_nodes(self, nodes: Sequence[ir.Node], values: Tensors, weights: FloatWeights) -> None:
        def fetch(value: ir.Value) -> Tensor:
            return values[value.name] if value.name in values else self.constant(value)

        for node in nodes:
            attrs = edit.attributes(node)
            results: Any
            if matrix := self._matrix_at.get(node):
                use = weights.look_up if node is matrix.lookup else weights.multiply
                results = use(matrix, fetch(*self._operands(node)))
            elif experts.is_mixture(node):
                used = node.inputs[: experts.DOWN_BIAS + 1]
                operands: list[Any] = [self._routed(value, weights) or (value and fetch(value)) for value in used]
                results = mix_experts(*operands, **attrs)
            elif node.op_type == "If":
                branch = attrs["then_branch" if fetch(edit.operand(node, 0)) else "else_branch"]
                self._run_nodes([inner for inner in branch if inner.op_type != "Constant"], values, weights)
                results = tuple(map(fetch, branch.outputs))
            else:
                results = OPERATORS[node.op_type](*(value and fetch(value) for value in node.inputs), **attrs)
            for output, result in zip(node.outputs, results if isinstance(results, tuple) else [results], strict=False):
                if output.name and result is not None:
                    values[output.name] = result

    def _routed(self, weight: ir.Value | None, weights: FloatWeights) -> Any:
        return partial(weights.multiply_routed, self._experts_of[weight]) if weight in self._experts_of else None

    def backward(
        self, stage: Stage, inputs: Tensors, weights: FloatWeights, gradients: Tensors | Callable[[Tensor], Tensor]
    ) -> Tensors:
        """Run a stage and push gradients back through it. The last stage derives them from its output."""
        leaves = {name: tensor.detach().requires_grad_(tensor.is_floating_point()) for name, tensor in inputs.items()}
        with torch.enable_grad():
            results = self.run(stage, leaves, weights)
        if callable(gradients):
            gradients = {self.output: gradients(results[self.output].detach())}
        names = [name for name in gradients if results[name].requires_grad]
        torch.autograd.backward([results[name] for name in names], [gradients[name] for name in names])
        return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
