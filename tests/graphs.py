"""Small ONNX graphs with known faults, written with ONNX's own helpers."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def save_graph(path, nodes, weights, shape=("batch", 32), output="logits", opset=17):
    x, y = (
        helper.make_tensor_value_info("x", TensorProto.FLOAT, shape),
        helper.make_tensor_value_info(output, TensorProto.FLOAT, None),
    )
    tensors = [numpy_helper.from_array(np.asarray(data, np.float32), name) for name, data in weights.items()]
    graph = helper.make_graph(nodes, "test", [x], [y], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9), path)
    return path


def node(op_type, inputs, output, **attrs):
    return helper.make_node(op_type, inputs.split(), [output], name=f"{output}_node", **attrs)


def save_chain(folder, count, planted=(), **keys):
    """Residual products. Channel 0 is always zero, so an outlier in its row only stretches the weight's grid."""
    rng, nodes, weights, stream = np.random.default_rng(0), [], {}, "x"
    for at in range(count):
        weight = weights[f"w{at}"] = rng.normal(0, 0.01, (32, 32))
        weight[0], weight[:, 0] = 30.0 * (at in planted), 0
        nodes += [
            node("MatMul", f"{stream} w{at}", f"p{at}"),
            node("Add", f"{stream} p{at}", stream := "logits" if at == count - 1 else f"s{at}"),
        ]
    save_graph(folder / "chain.onnx", nodes, weights)
    rows = [{"input": [0, *rng.normal(size=31).tolist()]} for _ in range(16)]
    (folder / "samples.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "search.json").write_text(json.dumps({"graph": "chain.onnx", "samples_jsonl": "samples.jsonl", **keys}))
    return folder / "search.json"


def save_overflowing(path, kind):
    rng = np.random.default_rng(0)
    weights = {"first": rng.normal(0, 0.2, (32, 32)), "last": rng.normal(0, 0.2, (32, 32)), "two": 2, "tiny": 1e-5}
    nodes = [node("MatMul", "x first", "h")]
    if kind == "layer norm":
        # Mul and Reciprocal, which no runtime fuses back into one safe kernel.
        weights["size"] = 800
        nodes += [node("Mul", "h size", "large"), node("ReduceMean", "large", "mean", axes=[-1])]
        nodes += [node("Sub", "large mean", "centred"), node("Mul", "centred centred", "square")]
        nodes += [node("ReduceMean", "square", "variance", axes=[-1]), node("Sqrt", "variance", "deviation")]
        nodes += [node("Div", "centred deviation", "normed")]
    elif kind == "residual":
        weights |= {"size": 300, "gain": np.ones(32), "wide": rng.normal(0, 70, (32, 32))}
        nodes += [node("Mul", "h size", "large"), node("Tanh", "h", "bent"), node("Mul", "bent large", "gated")]
        nodes += [node("MatMul", "gated wide", "branch"), node("Add", "branch h", "stream")]
        nodes += [node("LayerNormalization", "stream gain", "normed")]
    else:
        weights["gain"] = np.ones(32)
        nodes += [node("Greater", "h tiny", "positive"), node("Cast", "positive", "mask", to=TensorProto.FLOAT)]
        nodes += [node("Cast", "h", "same", to=TensorProto.FLOAT), node("Add", "same mask", "normed")]
    used = {name for own in nodes for name in own.input} | {"last"}
    return save_graph(
        path, [*nodes, node("MatMul", "normed last", "logits")], {name: weights[name] for name in used & set(weights)}
    )
