import json
import os
import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import olivepress
from conftest import cli, snapshot
from olivepress import OlivepressError, UsageError
from olivepress.graph import io
from olivepress.quantize.any_graph import constant_bytes
from olivepress.workflow import runner, upstream

CORE = "text_core/asr_text_core.onnx"


def tensor(name, *shape, dtype=np.float32):
    return numpy_helper.from_array(np.random.default_rng(len(name)).normal(0, 0.1, shape).astype(dtype), name)


def model_of(nodes, weights, inputs, outputs, dtype=np.float32):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes, "g", inputs, [helper.make_tensor_value_info(o, kind, None) for o in outputs], weights
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def matrix_input(width, dtype=np.float32):
    return helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [width, width])


def awkward(dtype=np.float32):
    """Every way to use a weight, with sizes that no block divides."""
    node, shapes = (
        helper.make_node,
        {"w": (40, 33), "shared": (40, 40), "table": (51, 40), "gemm": (33, 40), "c": (33,)},
    )

    def branch(name, weight, own):
        return model_of([node("MatMul", ["x", weight], [name], name)], own, [], [name], dtype).graph

    branches = {"then_branch": branch("then", "shared", [])}
    branches["else_branch"] = branch("else", "inner", [tensor("inner", 40, 40, dtype=dtype)])
    nodes = [
        node("MatMul", ["x", "w"], ["unnamed"]),
        node("MatMul", ["x", "shared"], ["first"], "/a/first"),
        node("MatMul", ["first", "x"], ["scores"], "/a/scores"),
        node("Transpose", ["table"], ["head"]),
        node("MatMul", ["x", "head"], ["logits"], "/lm_head/MatMul"),
        node("Gather", ["table", "ids"], ["embedded"]),
        node("Gemm", ["x", "gemm", "c"], ["dense"], "gemm", transA=1, transB=1, alpha=0.5, beta=2.0),
        node("Constant", [], ["inline"], value=tensor("inline", 40, 40, dtype=dtype)),
        node("Transpose", ["inline"], ["turned"], perm=[1, 0]),
        node("MatMul", ["x", "turned"], ["last"], "last"),
        node("If", ["flag"], ["chosen"], **branches),
    ]
    inputs = [matrix_input(40, dtype), helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, [2])]
    inputs.append(helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))
    outputs = ["unnamed", "scores", "logits", "embedded", "dense", "last", "chosen"]
    return model_of(
        nodes, [tensor(name, *shape, dtype=dtype) for name, shape in shapes.items()], inputs, outputs, dtype
    )


def save_tree(root, dtype=np.float32):
    for path in (CORE, "audio_encoder/audio_encoder.onnx"):
        (root / path).parent.mkdir(parents=True)
        onnx.save(awkward(dtype), root / path, save_as_external_data=True, location="old.bin", convert_attribute=True)
    (root / "config.json").write_text("{}")
    return root


@pytest.fixture
def tree(tmp_path):
    return save_tree(tmp_path / "in")


def outputs_of(path, dtype, flag):
    feeds = {"x": np.random.default_rng(0).normal(size=(40, 40)).astype(dtype), "ids": np.array([3, 50])}
    session = ort.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds | {"flag": np.array(flag)}), strict=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("bits", "form"), [(2, "QOperator"), (4, "QOperator"), (8, "QOperator"), (4, "QDQ"), (8, "QDQ")]
)
def test_the_result_computes_the_same_and_the_plan_is_true(dtype, symmetric, bits, form, tmp_path):
    tree, out = save_tree(tmp_path / "in", dtype), tmp_path / "out"
    before, options = snapshot(tree), {"bits": bits, "block_size": 16, "symmetric": symmetric, "quant_format": form}
    predicted = olivepress.quantize(tree, out, dry_run=True, **options)
    assert not out.exists()
    plan = olivepress.quantize(tree, out, check=True, **options)
    counts = [plan[key] for key in ("matmuls", "direct", "foldable", "quantized", "kept_for_other_uses")]
    assert plan == predicted and counts == [8, 5, 2, 7, ["table"]]
    assert 0 <= constant_bytes(io.load(out / CORE).graph) - plan["bytes_after"] <= 4
    for flag in (True, False):
        want, got = (outputs_of(root / CORE, dtype, flag) for root in (tree, out))
        assert list(want) == list(got)
        for name, value in want.items():
            error = np.linalg.norm((got[name] - value).astype(float)) / np.linalg.norm(value.astype(float))
            assert error == 0 if name == "embedded" else 0 < error < {2: 0.45, 4: 0.11, 8: 0.02}[bits], name
    after = snapshot(out)
    assert snapshot(tree) == before
    assert {path.name for path in {*before, *after} if before.get(path) != after.get(path)} == {
        *("asr_text_core.onnx", "asr_text_core.onnx.data", "old.bin")
    }
    assert not (out / "text_core/old.bin").exists()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("transposed", [True, False])
def test_the_error_is_below_onnx_runtimes(symmetric, transposed, tmp_path):
    weight = np.random.default_rng(0).standard_t(4, (300, 1100)).astype(np.float32)
    weight[:, 0] = 0

    def product(path, gemm):
        node = helper.make_node(
            "Gemm" if gemm else "MatMul", ["x", "w"], ["y"], "only", **{"transB": 1} if gemm else {}
        )
        stored = numpy_helper.from_array(weight.T if gemm else weight, "w")
        onnx.save(model_of([node], [stored], [matrix_input(300)], ["y"]), path)
        return path

    (tmp_path / "in").mkdir()
    product(tmp_path / "in/m.onnx", transposed)
    olivepress.quantize(tmp_path / "in", tmp_path / "out", symmetric=symmetric)
    peer = MatMulNBitsQuantizer(
        onnx.load(product(tmp_path / "peer.onnx", False)), block_size=128, is_symmetric=symmetric
    )
    peer.process()
    ours, theirs = (
        np.linalg.norm(ort.InferenceSession(model).run(None, {"x": np.eye(300, dtype=np.float32)})[0] - weight)
        for model in (tmp_path / "out/m.onnx", peer.model.model.SerializeToString())
    )
    assert ours < theirs


@pytest.mark.parametrize(
    ("flags", "quantized"),
    [
        (["--exclude-pattern", "/a/", "--exclude-pattern", "lm_head"], 5),
        (["--exclude-node", "gemm", "--exclude-node", "unnamed"], 5),
        (["--include-node", "then"], 1),
        (["--no-fold-transposed-weights"], 5),
    ],
)
def test_choosing_nodes(flags, quantized, tree, tmp_path):
    result = cli("quantize", "--input-dir", tree, "--output-dir", tmp_path / "out", "--json", "--check", *flags)
    nodes = io.load(tmp_path / "out" / CORE).graph.all_nodes()
    assert json.loads(result.stdout)["quantized"] == sum(node.op_type == "MatMulNBits" for node in nodes) == quantized


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"exclude_nodes": ["gem"]}, "Did you mean 'gemm'"),
        ({"exclude_patterns": ["lmhead"]}, "Did you mean 'lm_head'"),
        ({"include_nodes": ["/a/scores"]}, "not a constant"),
        ({"exclude_patterns": [""]}, "Nothing would be quantized"),
        ({"block_size": 100}, "block_size"),
        ({"quant_format": "QDQ", "accuracy_level": 4}, "no effect"),
        ({"graph": "text_core/asr_text.onnx"}, "Did you mean"),
    ],
)
def test_requests_that_cannot_work(options, problem, tree, tmp_path):
    with pytest.raises(OlivepressError, match=problem):
        olivepress.quantize(tree, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_no_path_loses_anything(tree, tmp_path):
    other, papers = save_tree(tmp_path / "other"), tmp_path / "papers"
    papers.mkdir()
    (papers / "thesis.txt").write_text("Years of work")
    (tmp_path / "link").symlink_to(tree)
    (tree / "borrowed.json").symlink_to(other / "config.json")
    project = save_tree(tmp_path / "project")
    before = snapshot(tmp_path)
    for output in (tree, tree / "inside", tmp_path, tmp_path / "link", tmp_path / "link/new", other, papers, project):
        with pytest.raises(UsageError):
            olivepress.quantize(tree, output, overwrite=True)
    for graph in (tree / CORE, f"../other/{CORE}"):
        with pytest.raises(UsageError, match="inside the input"):
            olivepress.quantize(tree, tmp_path / "out", graph)
    assert snapshot(tmp_path) == before


def test_overwriting_and_failing(tree, tmp_path):
    olivepress.quantize(tree, out := tmp_path / "out")
    with pytest.raises(UsageError, match="--overwrite"):
        olivepress.quantize(tree, out)
    (out / "config.json").write_text("edited")
    with pytest.raises(UsageError, match=r"config\.json, which was changed"):
        olivepress.quantize(tree, out, overwrite=True)
    (out / "config.json").write_text("{}")
    (tree / "config.json").unlink()
    olivepress.quantize(tree, out, overwrite=True)
    good, weights = snapshot(out), tree / "text_core/old.bin"
    assert not (out / "config.json").exists()
    weights.write_bytes(b"\xff" * weights.stat().st_size)
    assert olivepress.quantize(tree, dry_run=True)["quantized"] == 7
    with pytest.raises(OlivepressError, match="infinite or NaN"):
        olivepress.quantize(tree, out, overwrite=True)
    os.truncate(weights, 100)
    with pytest.raises(OlivepressError, match="truncated"):
        olivepress.quantize(tree, out, overwrite=True)
    assert snapshot(out) == good


def test_a_weight_file_that_another_graph_needs_stays(tree, tmp_path):
    (tree / "text_core/twin.onnx").write_bytes((tree / CORE).read_bytes())
    olivepress.quantize(tree, tmp_path / "out")
    twin, original = (
        outputs_of(path, np.float32, True) for path in (tmp_path / "out/text_core/twin.onnx", tree / CORE)
    )
    np.testing.assert_array_equal(twin["logits"], original["logits"])


def test_it_is_an_olive_pass(tree, tmp_path):
    config = {
        "input_model": {"type": "ONNXModel", "model_path": str(tree / CORE)},
        "passes": {"only": {"type": "QuantizeGraph", "bits": 8, "exclude_nodes": ["gemm"]}},
        "cache_dir": str(tmp_path / "cache"),
        "output_dir": str(tmp_path / "out"),
    }
    with upstream.swallowed_errors_raised():
        upstream.import_olive().workflows.run(config, package_config=runner.package_config())
    assert sum(node.op_type == "MatMulNBits" for node in io.load(tmp_path / "out/model.onnx").graph.all_nodes()) == 6


def test_a_read_only_input_gives_an_output_that_its_owner_can_write(tree, tmp_path):
    (tree / "config.json").chmod(0o400)
    olivepress.quantize(tree, tmp_path / "out")
    assert (tmp_path / "out/config.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("way", ["quantize", "save"])
def test_external_constants_stay_out_of_the_graph_file(way, tmp_path):
    def constant(name):
        return helper.make_node("Constant", [], [name], value=tensor(name, 100, 100))

    def branch(name):
        return model_of([constant(name)], [], [], [name]).graph

    function = helper.make_function("local", "Table", [], ["t"], [constant("t")], [helper.make_opsetid("", 18)])
    nodes = [
        constant("offset"),
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("If", ["flag"], ["chosen"], then_branch=branch("a"), else_branch=branch("bb")),
        helper.make_node("Table", [], ["table"], domain="local"),
        helper.make_node("Sum", ["offset", "chosen", "table"], ["sum"]),
    ]
    inputs = [matrix_input(100), helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, [])]
    model = model_of(nodes, [tensor("w", 100, 100)], inputs, ["sum", "product"])
    model.functions.append(function)
    model.opset_import.append(helper.make_opsetid("local", 1))
    feeds = {"x": np.eye(100, dtype=np.float32), "flag": np.array(False)}
    want = ort.InferenceSession(model.SerializeToString()).run(["sum"], feeds)
    given, out = tmp_path / "in", tmp_path / "out"
    given.mkdir()
    onnx.save(model, given / "m.onnx", save_as_external_data=True, convert_attribute=True)
    if way == "quantize":
        olivepress.quantize(given, out)
    else:
        out.mkdir()
        io.save(io.load(given / "m.onnx"), out / "m.onnx")
    shutil.rmtree(given)
    assert (out / "m.onnx").stat().st_size < 5000
    np.testing.assert_array_equal(ort.InferenceSession(out / "m.onnx").run(["sum"], feeds), want)
