"""A recipe's own family and passes. The first test follows docs/recipes.md."""

import json
import re
import shutil
import zipfile

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import olivepress
from conftest import ROOT, cli, copy_recipe, editing, run_card
from olivepress import CheckFailed, UsageError
from olivepress.interfaces import registry
from stock import assert_follows_source

DOCS = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")


def test_adding_an_architecture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = re.findall(r"^`(recipes/patches/\S+)`[^\n]*\n\n```\w+\n(.*?)```", DOCS, re.MULTILINE | re.DOTALL)
    for name, text in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    torch.manual_seed(0)
    shapes = {"1.weight": (64, 768), "1.bias": (64,), "3.weight": (10, 64), "3.bias": (10,)}
    weights = {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    weights["3.bias"][7] = 30
    (tmp_path / "checkpoint").mkdir()
    save_file(weights, tmp_path / "checkpoint/model.safetensors")
    (tmp_path / "checkpoint/config.json").write_text('{"model_type": "patches"}')

    bundle = olivepress.build("patches").path
    assert olivepress.verify(bundle, "checkpoint").passed and olivepress.trace(bundle, model="checkpoint")
    Image.new("RGB", (40, 30), "grey").save("photo.png")
    assert json.loads(cli("run", bundle, "--image", "photo.png", "--json").stdout)["classes"][0]["label"] == "7"
    assert run_card(bundle, tmp_path).strip() == "7"

    moved = shutil.move("recipes/patches", "elsewhere")
    with pytest.raises(UsageError, match="--recipe"):
        olivepress.publish(bundle, archive="a.zip")
    olivepress.publish(bundle, archive="a.zip", recipe=moved)
    assert "model.onnx" in zipfile.ZipFile("a.zip").namelist()
    assert "family" not in [family.name for family in registry.families()]

    # The export is cached, and the edit must not get it from there.
    family = tmp_path / "elsewhere/family/__init__.py"
    edited = "model = load(checkpoint)\n        model[3].bias[7] = -30\n        torch.onnx.export(model,"
    family.write_text(family.read_text().replace("torch.onnx.export(load(checkpoint),", edited))
    with pytest.raises(CheckFailed, match="fidelity"):
        olivepress.build(moved, model="checkpoint", output=bundle)


def test_a_family_may_change_one_thing_about_a_built_in_one(checkpoint, tmp_path):
    recipe = copy_recipe(tmp_path / "renamed")
    (recipe / "family").mkdir()
    (recipe / "family/__init__.py").write_text("""
import shutil
from olivepress.basics.files import read_json, write_json
from olivepress.families.decoder import Decoder
from olivepress.interfaces.sources import converted

def as_llama(shards, folder):
    write_json(folder / "config.json", read_json(folder / "config.json") | {"model_type": "llama"})
    shutil.copy(shards[0], folder)

class Novel(Decoder):
    def require(self, checkpoint):
        pass

    def readable(self, checkpoint):
        return converted(checkpoint, as_llama)

FAMILY = Novel()
""")
    with editing(shutil.copytree(checkpoint(), tmp_path / "model") / "config.json") as config:
        config["model_type"] = "novel"
    bundle = olivepress.build(recipe, model=tmp_path / "model", output=tmp_path / "out").path
    assert_follows_source(bundle, checkpoint())
    assert olivepress.run(bundle, "Hi", recipe=recipe, max_new_tokens=4)


def test_an_edited_pass_runs_again_and_those_before_it_do_not(recipe, checkpoint, built, tmp_path, monkeypatch):
    monkeypatch.setattr("olivepress.families.decoder.export.export_decoder", None)
    copy = shutil.copytree(recipe, tmp_path / "counting")
    code = re.search(r"### A pass of your own.*?```python\n(.*?)```", DOCS, re.DOTALL)[1]
    with editing(copy / "cpu_and_mobile/text.json") as config:
        config["passes"]["count"] = {"type": "CountNodes", "op_type": "GroupQueryAttention"}

    def count(text):
        (copy / "passes.py").write_text(text)
        return olivepress.build(copy, model=checkpoint(), output=tmp_path / "out").manifest.steps["CountNodes"]["count"]

    assert (count(code), count(code.replace("sum(", "-sum("))) == (2, -2)
    with pytest.raises(UsageError, match="passes does not load: SyntaxError"):
        count("class")
