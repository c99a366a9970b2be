"""The few primitives that every graph edit is written with."""

import itertools
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

MICROSOFT = "com.microsoft"
# Marks new values. `io.save` numbers them, so that equal edits give equal bytes.
UNNAMED = "unnamed:"
FOLDED = "with_batch_norm."


def fresh_name() -> str:
    return f"{UNNAMED}{uuid.uuid4().hex}"


def label(node: ir.Node) -> str:
    """An unnamed node goes by its output."""
    return node.name or node.outputs[0].name or ""


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [attr.as_graph() for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]


def with_inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for graph in subgraphs_of(node) for inner in graph.all_nodes())]


def reads(node: ir.Node) -> set[ir.Value]:
    return {value for reader in with_inner_nodes(node) for value in reader.inputs if value is not None}


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and ir.convenience.get_const_tensor(value) is not None


def tensor_of(value: ir.Value) -> ir.TensorProtocol:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None, f"{value.name} is not a constant"
    return tensor


def shape_of(constant: ir.Value) -> tuple[int, ...]:
    return tuple(tensor_of(constant).shape.numpy())


def read_tensor(tensor: ir.TensorProtocol) -> np.ndarray:
    """A private copy. External data is unmapped again, so only the weights in use take memory."""
    if isinstance(tensor, _Deferred):
        return tensor.numpy()
    data = np.array(tensor.numpy())
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()
    return data


def read(constant: ir.Value) -> np.ndarray:
    return read_tensor(tensor_of(constant))


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None, f"{node.name} lacks input {index}"
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def sole_consumer(value: ir.Value) -> ir.Node | None:
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None


def downstream(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources and all that depends on them."""
    reached = set(sources)
    for node in graph:
        if reached & reads(node):
            reached.update(node.outputs)
    return reached


def varying_values(graph: ir.Graph) -> set[ir.Value]:
    """Values that depend on the graph's inputs."""
    return downstream(graph, (value for value in graph.inputs if not value.is_initializer()))


def is_linear(node: ir.Node) -> bool:
    """A product with a constant matrix, which is stored as [inputs, outputs]."""
    return node.op_type == "MatMul" and operand(node, 1).is_initializer() and len(shape_of(operand(node, 1))) == 2


def weight_of(product: ir.Node) -> tuple[ir.Value, bool]:
    """A MatMul's or Gemm's second input, from before a Transpose of it, and whether that is [outputs, inputs]."""
    value = operand(product, 1)
    is_transposed = bool(attributes(product).get("transB"))
    before = value.producer()
    if before is not None and before.op_type == "Transpose" and is_constant(before.inputs[0]):
        return operand(before, 0), is_transposed ^ (list(attributes(before).get("perm", [])) != [0, 1])
    return value, is_transposed


def bias_after(linear: ir.Node) -> ir.Value | None:
    """The vector that is added to this product's output, where nothing else uses either."""
    add = sole_consumer(linear.outputs[0])
    if add is None or add.op_type != "Add":
        return None
    bias = operand(add, 1)
    is_bias = bias.is_initializer() and sole_consumer(bias) and shape_of(bias) == shape_of(operand(linear, 1))[1:]
    return bias if is_bias else None


class _Deferred(ir.LazyTensor):
    """Each reading gives a new array."""


def deferred(
    compute: Callable[[], np.ndarray], shape: Sequence[int], dtype: ir.DataType = ir.DataType.FLOAT
) -> ir.TensorProtocol:
    """A tensor that is computed afresh whenever it is read or saved, so that no edit holds all the weights.

    An edit may change the array that `compute` gave.
    """
    return _Deferred(lambda: ir.Tensor(np.ascontiguousarray(compute(), dtype.numpy())), dtype, ir.Shape(shape))


def transform(weight: ir.Value, change: Callable[[np.ndarray], np.ndarray]) -> None:
    """Change a float weight's values, keeping its shape."""
    before = tensor_of(weight)
    weight.const_value = deferred(lambda: change(read_tensor(before)), shape_of(weight))
    weight.const_value.name = weight.name


def declare(value: ir.Value, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
    value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
    return value


class Builder:
    """Adds nodes in front of `anchor`. Constants go into `home`, which may be a graph around the anchor's."""

    def __init__(self, anchor: ir.Node, prefix: str | None = None, home: ir.Graph | None = None) -> None:
        assert anchor.graph is not None
        self.graph = anchor.graph
        self.anchor = anchor
        self.home = self.graph if home is None else home
        self.prefix = prefix or anchor.name or anchor.op_type

    def constant(self, data: np.ndarray | ir.TensorProtocol, name: str | None = None) -> ir.Value:
        name = wanted = name or f"{self.prefix}.constant"
        suffixes = itertools.count(1)
        while name in self.home.initializers:
            name = f"{wanted}_{next(suffixes)}"
        tensor = ir.Tensor(np.asarray(data, order="C")) if isinstance(data, np.ndarray) else data
        tensor.name = name
        value = ir.val(name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self.home.register_initializer(value)
        return value

    def integers(self, values: int | Sequence[Any]) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def scalar(self, number: float, dtype: type = np.float32) -> ir.Value:
        return self.constant(np.array(number, dtype))

    def node(self, op_type: str, *inputs: ir.Value | None, domain: str = "", outputs: int = 1, **attrs: Any) -> ir.Node:
        node = ir.node(op_type, inputs, attrs, domain=domain, num_outputs=outputs, name=f"{self.prefix}/{op_type}")
        for output in node.outputs:
            output.name = fresh_name()
        if domain:
            self.home.opset_imports.setdefault(domain, 1)
        self.graph.insert_before(self.anchor, node)
        return node

    def copy(self, node: ir.Node) -> ir.Node:
        copy = self.node(node.op_type, *node.inputs, domain=node.domain, outputs=len(node.outputs))
        copy.attributes.update(node.attributes)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.name = old.name and new.name
        return copy

    def op(self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attrs: Any) -> ir.Value:
        return self.node(op_type, *inputs, domain=domain, outputs=1, **attrs).outputs[0]


def replace(old: ir.Node, new: ir.Value) -> None:
    """Remove a one-output node and let `new` stand in for it, under the same name."""
    assert old.graph is not None
    ir.convenience.replace_nodes_and_values(old.graph, old, [old], [], old.outputs, [new])


def append(node: ir.Node, extend: Callable[[Builder, ir.Value], ir.Value]) -> None:
    """Put more work between a one-output node and all its consumers."""
    build = Builder(node)
    replace(node, extend(build, build.copy(node).outputs[0]))


def has_weight(node: ir.Node) -> bool:
    return node.op_type in ("Conv", "Gemm") and all(map(is_constant, filter(None, node.inputs[1:])))


def has_batch_norm(node: ir.Node) -> bool:
    """Whether one was folded into it. That is noted in its weight's name, which alone survives saving."""
    return has_weight(node) and f".{FOLDED}" in str(operand(node, 1).name)


def clamp_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """For ReLU and its kin, which a grid that starts at zero applies by itself."""
    if node is not None and node.op_type == "Relu":
        return 0, np.inf
    if node is not None and node.op_type == "Clip" and len(node.inputs) == 3 and all(map(is_constant, node.inputs[1:])):
        low, high = (float(read(operand(node, index)).item()) for index in (1, 2))
        return (low, high) if low == 0 else None
    return None
