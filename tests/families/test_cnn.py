"""Static int8 against PyTorch, and the trace."""

import json
import shutil
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import transformers
from onnx import numpy_helper
from onnxruntime.quantization import quantize_static

import olivepress
import tiny_cnn
from conftest import ROOT, cli, editing, run_card
from graphs import node, save_graph
from olivepress import UsageError
from olivepress.families.cnn.source import import_timm
from olivepress.families.cnn.static import StaticOptions
from olivepress.families.cnn.static import quantize_static as quantize
from olivepress.graph import io
from olivepress.tasks.image.model import Preprocessing
from olivepress.tasks.image.samples import scene

MODULE = {"type": "PyTorchModel", "model_script": "../tiny_cnn.py", "model_loader": "load"}
MODULE["io_config"] = {"input_names": ["x"], "input_shapes": [[1, 3, 33, 30]], "output_names": ["y"]}


def module_recipe(folder, **quantize):
    shutil.copy(ROOT / "tests/tiny_cnn.py", shutil.copytree(ROOT / "recipes/cnn", folder))
    with editing(folder / "cpu_and_mobile/image.json") as config:
        config["input_model"] = MODULE
        config["passes"]["quantize"] |= quantize
    return folder


def kernels(path, scratch):
    """What ONNX Runtime really runs."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(scratch / "optimized.onnx"), 3
    ort.InferenceSession(path, options)
    return Counter(own.op_type for own in onnx.load(scratch / "optimized.onnx", load_external_data=False).graph.node)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    home = tmp_path_factory.mktemp("cnn")
    return olivepress.build(module_recipe(home / "recipe"), output=home / "bundle")


def test_every_kind_of_layer_runs_on_integer_kernels(built, tmp_path):
    found, notes = kernels(built.path / "model.onnx", tmp_path), built.manifest.steps["QuantizeStatic"]
    assert (found["QLinearConv"], found["QGemm"], found["QLinearAdd"], found["QLinearConcat"]) == (5, 2, 1, 1)
    assert not {"Conv", "FusedConv", "Gemm", "Relu", "BatchNormalization"} & set(found)
    assert notes["fused"] == {"Conv+ReLU": 3, "Add+ReLU": 1, "Linear+ReLU": 1}
    assert (
        built.manifest.steps["PrepareClassifier"]["batch_norms_folded"] == 5
        and "Softplus" in notes["left_in_float"].values()
    )
    pixels = np.stack([Preprocessing.of(built.path).pixels(scene(500 + at)) for at in range(8)])
    got, want = (
        ort.InferenceSession(built.path / "model.onnx").run(None, {"pixel_values": pixels})[0],
        tiny_cnn.load(None)(torch.tensor(pixels)),
    )
    assert np.linalg.norm(got - want.detach().numpy()) < 0.05 * np.linalg.norm(got)


@pytest.mark.slow
def test_each_layer_takes_the_scheme_that_the_config_names(tmp_path):
    layers = {"stem": "float", "dilated.0": "per_tensor"}
    made = olivepress.build(module_recipe(tmp_path / "recipe", layers=layers), output=tmp_path / "bundle")
    rows = olivepress.trace(
        made.path, model=tmp_path / "recipe/cpu_and_mobile/image.json", recipe=tmp_path / "recipe", cases=2
    )
    schemes = {row["layer"]: row["scheme"] for row in rows}
    assert [schemes[name] for name in ("stem.0", "dilated.0", "grouped.0")] == [
        "float",
        "int8, per-tensor",
        "int8, per-channel",
    ]
    with pytest.raises(UsageError, match=r"Did you mean 'dilated\.0'"):
        olivepress.build(module_recipe(tmp_path / "other", layers={"dilatd.0": "float"}), output=tmp_path / "none")


def test_the_trace_points_at_a_planted_scale(built, tmp_path):
    bundle, recipe = shutil.copytree(built.path, tmp_path / "bundle"), built.path.with_name("recipe")
    model = onnx.load(bundle / "model.onnx", load_external_data=False)
    (conv,) = (own for own in model.graph.node if own.name == "grouped.0/Conv")
    (rounding,) = (own for own in model.graph.node if conv.output[0] in own.input)
    (scale,) = (own for own in model.graph.initializer if own.name == rounding.input[1])
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) / np.float32(20), scale.name))
    onnx.save(model, bundle / "model.onnx")
    rows = olivepress.trace(
        bundle, model=recipe / "cpu_and_mobile/image.json", recipe=recipe, plot=tmp_path / "trace.svg"
    )
    (worst,) = (row for row in rows if row["worst"] == 1)
    assert worst["layer"] == "grouped.0" and worst["clipped"] > 0.3 and worst["fused"] == ["BatchNorm"]
    assert all(row["snr_alone_db"] > worst["snr_alone_db"] + 15 for row in rows if row is not worst)
    assert (
        rows[0]["snr_accumulated_db"] > 25 > rows[-1]["snr_accumulated_db"] and (tmp_path / "trace.svg").stat().st_size
    )


def test_a_transformers_checkpoint_runs_with_its_own_preprocessing(tmp_path):
    torch.manual_seed(0)
    labels = dict(enumerate(["cat, true cat", "dog", "<b>eel</b>"]))
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], id2label=labels)
    source = transformers.ResNetForImageClassification(config)
    pixels = torch.tensor(np.stack([Preprocessing([48, 48], 54).pixels(scene(200 + at)) for at in range(16)]))
    for _ in range(40):
        source(pixels)  # BatchNorm learns its statistics, as in a trained model.
    source.eval().save_pretrained(tmp_path / "model")
    (processor := transformers.ConvNextImageProcessorPil(size={"shortest_edge": 48})).save_pretrained(
        tmp_path / "model"
    )
    (tmp_path / "photos").mkdir()
    for at in range(4):
        scene(at).resize((90 + at, 61)).save(tmp_path / f"photos/{at}.PNG")
    made = olivepress.build("cnn", model=tmp_path / "model", output=tmp_path / "bundle", samples=tmp_path / "photos")
    want = source(**processor(scene(1).resize((91, 61)), return_tensors="pt")).logits.softmax(-1)[0].detach()
    found = json.loads(cli("run", made.path, "--image", tmp_path / "photos/1.PNG", "--json").stdout)["classes"]
    assert {own["label"]: own["probability"] for own in found} == pytest.approx(
        dict(zip(labels.values(), want.tolist(), strict=True)), abs=0.01
    )
    assert run_card(made.path, tmp_path).strip() in labels.values()
    rows = [
        {"image": "photos/1.PNG", "label": label}
        for label in (found[0]["label"].split(",")[0].upper(), found[1]["class"])
    ]
    (tmp_path / "labelled.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert olivepress.verify(made.path, tmp_path / "model", tmp_path / "labelled.jsonl").figures["accuracy"] == 0.5


@pytest.mark.slow
def test_a_timm_checkpoint_and_an_onnx_file(tmp_path):
    timm = import_timm()
    timm.models.save_for_hf(timm.create_model("test_resnet", num_classes=5), tmp_path / "timm", safe_serialization=True)
    assert olivepress.build("cnn", model=tmp_path / "timm", output=tmp_path / "a").manifest.figures["kl"] < 0.01
    torch.onnx.export(
        tiny_cnn.load(None), torch.zeros(1, 3, 33, 30), tmp_path / "net.onnx", dynamo=False, opset_version=11
    )
    assert 0 < olivepress.build("cnn", model=tmp_path / "net.onnx", output=tmp_path / "b").manifest.figures["kl"] < 0.05


def test_scores_beside_boxes_are_found_unaided(tmp_path):
    rng = np.random.default_rng(0)
    weights = {"a": rng.normal(0, 0.3, (4, 3, 1, 1)), "b": rng.normal(0, 0.3, (2, 3, 1, 1)), "side": 640}
    nodes = [node("Conv", "x a", "raw"), node("Sigmoid", "raw", "unit"), node("Mul", "unit side", "boxes")]
    nodes += [
        node("Conv", "x b", "marks"),
        node("Sigmoid", "marks", "scores"),
        node("Concat", "boxes scores", "both", axis=1),
    ]
    path = save_graph(
        tmp_path / "head.onnx", [*nodes, node("Transpose", "both", "y", perm=[0, 2, 3, 1])], weights, (1, 3, 8, 8), "y"
    )
    cases = [{"x": rng.normal(size=(1, 3, 8, 8)).astype(np.float32)} for _ in range(16)]
    notes = quantize(model := io.load(path), path, cases, StaticOptions(workers=1))
    io.save(model, tmp_path / "int8.onnx")
    want, got = (ort.InferenceSession(own).run(None, cases[0])[0] for own in (path, tmp_path / "int8.onnx"))
    assert notes["nodes_to_exclude"] == ["both_node"] and np.abs(want - got)[..., 4:].mean() < 0.01


def test_another_tools_graph_can_be_traced(tmp_path):
    torch.onnx.export(
        tiny_cnn.load(None), torch.zeros(1, 3, 33, 30), tmp_path / "net.onnx", dynamo=False, input_names=["x"]
    )
    feeds = iter([{"x": np.random.default_rng(at).normal(size=(1, 3, 33, 30)).astype(np.float32)} for at in range(8)])
    quantize_static(
        tmp_path / "net.onnx", tmp_path / "int8.onnx", type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    )
    result = cli("trace", "int8.onnx", "--model", "net.onnx", cwd=tmp_path)
    assert result.stdout.count("int8, per-tensor") >= 7 and "***" in result.stdout


@pytest.mark.slow
def test_a_model_that_ends_in_softmax_runs(tmp_path):
    module = torch.nn.Sequential(tiny_cnn.load(None), torch.nn.Softmax(1)).eval()
    torch.onnx.export(module, torch.zeros(1, 3, 33, 30), tmp_path / "net.onnx", dynamo=False)
    made = olivepress.build("cnn", model=tmp_path / "net.onnx", output=tmp_path / "bundle")
    scene(1).save(tmp_path / "photo.png")
    want = module(torch.tensor(Preprocessing.of(made.path).pixels(scene(1))[None]))[0]
    (found,) = olivepress.classify(made.path, tmp_path / "photo.png", top=1)
    assert found["classes"][0]["class"] == want.argmax()
    assert found["classes"][0]["probability"] == pytest.approx(want.max().item(), abs=0.05)
