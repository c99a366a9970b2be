"""Copying recipes, and Make from another folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import olivepress
from conftest import ROOT, cli, editing
from olivepress import UsageError
from olivepress.recipes import load_recipe, recipe_for


def make(*words, cwd):
    plain = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    return subprocess.run(["make", "-f", ROOT / "Makefile", *words], cwd=cwd, capture_output=True, text=True, env=plain)


@pytest.mark.slow
def test_make_new_builds_and_publishes_with_awkward_paths(checkpoint, tmp_path):
    (home := tmp_path / "my wörk").mkdir()
    model = shutil.copytree(checkpoint(), home / "it's a $mödel")
    assert make("new", "NAME=mine", f"MODEL={model.name}", cwd=home).returncode == 0
    result = make("mine-cuda", "EFFORT=quick", "OUTPUT=öut put", cwd=home)
    assert result.returncode == 0, result.stderr
    assert (
        make("publish", "BUNDLE=öut put", "ARCHIVE=a b.zip", cwd=home).returncode == 0 and (home / "a b.zip").exists()
    )


def test_the_recipe_follows_the_architecture(random_ministral, random_whisper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = olivepress.new("eyes", random_ministral)
    inputs = {path.stem: json.loads(path.read_text())["input_model"]["model_path"] for path in folder.glob("cuda/*")}
    assert inputs["text"] == inputs["vision_embedding_export"] == str(random_ministral) != inputs["vision"]
    assert load_recipe("eyes").recipe.model_types == ("mistral3",)
    assert [recipe_for({"model_type": kind}) for kind in ("gpt2", "qwen3", "marian")] == ["gpt2", "llm", "seq2seq"]
    (bert := tmp_path / "bert").mkdir()
    (bert / "config.json").write_text('{"model_type": "bert", "architectures": ["BertForMaskedLM"]}')
    for arguments, message in [
        (("a", bert), "No recipe fits: BertForMaskedLM"),
        (("a", random_whisper, "gpt2"), "Try whisper"),
        (("eyes", random_whisper), "already"),
        (("llm", random_whisper), "already"),
        (("../a", random_whisper), "cannot be"),
        (("a-cuda", random_whisper), "cannot be"),
    ]:
        with pytest.raises(UsageError, match=message):
            olivepress.new(*arguments)
    assert [path.name for path in Path("recipes").iterdir()] == ["eyes"]


def test_a_mistake_is_reported_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("downloaded"))
    with editing(shutil.copytree(ROOT / "recipes/cnn", tmp_path / "mine") / "cpu_and_mobile/image.json") as config:
        config["passes"]["quantize"]["wieghts"] = "per_tensor"
    with pytest.raises(UsageError, match=r"image.json: passes.quantize: unknown key 'wieghts'. Did you mean 'weights'"):
        olivepress.build(tmp_path / "mine", output=tmp_path / "out")


@pytest.mark.slow
def test_build_all_carries_on_and_ends_with_a_table(recipe, checkpoint, tmp_path):
    with editing(shutil.copytree(recipe, tmp_path / "good") / "cpu_and_mobile/text.json") as config:
        config["input_model"]["model_path"] = str(checkpoint())
    (shutil.copytree(recipe, tmp_path / "bad") / "cpu_and_mobile/text.json").write_text("{")
    result = cli("build-all", "bad", "good", "--device", "cpu", cwd=tmp_path)
    bad, good = result.stdout.splitlines()[-2:]
    assert result.returncode == 1 and bad.split()[:3] == ["bad", "cpu", "failed"] and good.split()[2] == "built"


@pytest.mark.slow
def test_plain_olive_runs_a_recipes_json(checkpoint, tmp_path):
    with editing(Path(shutil.copy(ROOT / "recipes/llm/cpu_and_mobile/text.json", tmp_path))) as config:
        config["input_model"]["model_path"], config["output_dir"] = str(checkpoint()), "out"
    (tmp_path / "passes.json").write_text(cli("package-config").stdout)
    command = [
        Path(sys.executable).with_name("olive"),
        "run",
        "--config",
        "text.json",
        "--package-config",
        "passes.json",
    ]
    subprocess.run(command, cwd=tmp_path, check=True, env=os.environ | {"CI": "1"})
    assert olivepress.verify(tmp_path / "out", checkpoint()).passed
