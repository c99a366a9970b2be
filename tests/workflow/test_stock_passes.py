"""Configs of olive-recipes' kind, which start with Olive's own exporters."""

import json

import pytest
import torch
import transformers

import olivepress
from conftest import copy_recipe, editing
from olivepress import CheckFailed, UsageError
from olivepress.graph import io
from stock import assert_follows_source

CPU = {"type": "LocalSystem", "accelerators": [{"device": "cpu", "execution_providers": ["CPUExecutionProvider"]}]}


def recipe_of(folder, model, passes, **others):
    (folder / "cpu_and_mobile").mkdir(parents=True)
    (folder / "optimize.py").write_text("from olivepress import Recipe\nRECIPE = Recipe('stock', max_kl=0.5)")
    config = {"input_model": {"type": "HfModel", "model_path": "acme/model", **model}, "passes": passes, **others}
    (folder / "cpu_and_mobile/text.json").write_text(json.dumps(config))
    return folder


def test_model_builder_and_then_our_passes(checkpoint, tmp_path):
    passes = {
        "m": {"type": "ModelBuilder", "precision": "fp32", "search": {"max_length": 300}},
        "t": {"type": "GraphSurgeries", "surgeries": [{"surgeon": "TieWordEmbeddings"}], "save_as_external_data": True},
        "prepare": {"type": "PrepareDecoder"},
        "quantize": {"type": "QuantizeWeights", "calibration_windows": 2},
        "last_token": {"type": "LastTokenLogits"},
    }
    rest = {"systems": {"local_system": CPU}, "engine": {"target": "local_system"}, "no_artifacts": True}
    recipe = recipe_of(tmp_path / "recipe", {"load_kwargs": {"torch_dtype": "float16"}}, passes, **rest)
    built = olivepress.build(recipe, model=checkpoint(), output=tmp_path / "out")
    assert list(built.manifest.configs["text"]["passes"]) == ["m", "t", "AdoptExport", *list(passes)[2:]]
    assert {"export parity at short positions", "token ids"} <= {check.name for check in built.manifest.checks}
    assert built.manifest.quantization["matrices"] and built.manifest.figures["megabytes"] < 0.2
    assert json.loads((built.path / "genai_config.json").read_text())["search"]["max_length"] == 300
    assert_follows_source(built.path, checkpoint())


def test_model_builder_alone_gets_our_checks(checkpoint, tmp_path):
    step = {"type": "ModelBuilder", "precision": "int4", "int4_block_size": 16, "extra_options": {"filename": "a.onnx"}}
    recipe = recipe_of(tmp_path / "recipe", {}, {"convert": step})
    built = olivepress.build(recipe, model=checkpoint(), output=tmp_path / "out")
    products = [node for node in io.load(built.path / "model.onnx").graph if node.op_type == "MatMulNBits"]
    assert {node.attributes.get_int("block_size") for node in products} == {16}
    with pytest.raises(CheckFailed, match="fidelity"):
        olivepress.build(recipe, model=checkpoint(), output=tmp_path / "out", max_kl=1e-6)


def test_onnx_conversion_and_then_our_passes(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "model")
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(tmp_path / "model")
    shapes = {"input_names": ["pixel_values"], "input_shapes": [[1, 3, 32, 32]], "output_names": ["logits"]}
    passes = {
        "conversion": {"type": "OnnxConversion", "target_opset": 17, "save_as_external_data": True},
        "prepare": {"type": "PrepareClassifier"},
        "quantize": {"type": "QuantizeStatic", "cases": 8, "workers": 1},
    }
    recipe = recipe_of(tmp_path / "recipe", {"task": "image-classification", "io_config": shapes}, passes)
    made = olivepress.build(recipe, model=tmp_path / "model", output=tmp_path / "out").manifest
    assert {check.name for check in made.checks} > {"export parity", "export of the preprocessing", "fidelity"}
    assert made.steps["QuantizeStatic"]["layers"] == {"per_channel": 7} and made.figures["kl"] < 1e-3


def test_a_config_needs_an_export(checkpoint, tmp_path):
    recipe = recipe_of(tmp_path / "recipe", {}, {"prepare": {"type": "PrepareDecoder"}})
    with pytest.raises(UsageError, match="must start with an export"):
        olivepress.build(recipe, model=checkpoint(), output=tmp_path / "out")


def test_a_stock_olive_pass_can_stand_between_ours(checkpoint, tmp_path):
    recipe = copy_recipe(tmp_path / "mixed")
    with editing(recipe / "cpu_and_mobile/text.json") as config:
        last = config["passes"].pop("configure")
        stock = {"type": "AddOliveMetadata", "graph_name": "mine", "save_as_external_data": True}
        config["passes"] |= {"stock": stock, "configure": last}
    assert_follows_source(olivepress.build(recipe, model=checkpoint(), output=tmp_path / "out").path, checkpoint())
