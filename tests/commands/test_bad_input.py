"""Each mistake gets one message that names it."""

import http.server
import os
import shutil
import threading

import pytest
from safetensors.torch import load_file, save_file

import olivepress
from conftest import cli, copy_recipe, editing
from olivepress import OlivepressError, UsageError
from olivepress.basics.source import Source
from tiny import save_checkpoint


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        gated = "/gated/" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.parametrize(("model", "message"), [("acme/gated", "is gated"), ("acme/nothing", "There is no model")])
def test_hub_refusals(model, message, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hf")}
        result = cli("build", "llm", "--model", model, cwd=tmp_path, env=env)
        hub.shutdown()
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert message in result.stderr
    assert not (tmp_path / "bundles").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "lmm"], "Did you mean 'llm'"),
        (["build", "llm", "--device", "cdua"], "Did you mean 'cuda'"),
        (["build", "llm", "--model", "./missing"], "not a folder"),
        (["build", "llm", "--samples", "missing.txt"], "does not exist"),
        (["build", "llm", "--max-size", "nan"], "not a positive number"),
        (["run", ".", "--prompt", "x"], "not a bundle"),
    ],
)
def test_wrong_usage_exits_2(arguments, message, tmp_path):
    result = cli(*arguments, cwd=tmp_path)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (2, True, False)


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        (
            "passes.quantize",
            {"block_size": [32]},
            "passes.quantize: unknown key 'block_size'. Did you mean 'block_sizes'",
        ),
        ("passes.quantize", {"Effort": "quick"}, "Did you mean 'effort'"),
        ("passes.quantize", {"block_sizes": [48]}, "passes.quantize.block_sizes"),
        ("passes.quantize", {"effort": "quick"}, "would have no effect"),
        ("passes.quantize", {"type": "QuantiseWeights"}, "Did you mean 'QuantizeWeights'"),
        ("passes", {"extra": {"type": "OnnxPeepholeOptimizer", "save_as_external": True}}, "'save_as_external_data'"),
        ("input_model", {"modelpath": "x"}, "Did you mean 'model_path'"),
        ("systems.local", {"accelerators": [{"execution_providers": ["CUDAExecutionProvider"]}]}, "must use CPU"),
        ("", {"output_dir": "x"}, "no effect"),
        ("", {"evaluater": "x"}, "Did you mean 'evaluator'"),
    ],
)
def test_config_mistakes_are_found_before_any_download(section, change, message, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(Source, "fetch", None)
    recipe = copy_recipe(tmp_path / "recipe")
    with editing(recipe / "cpu_and_mobile/text.json") as place:
        for key in filter(None, section.split(".")):
            place = place[key]
        place.update(change)
    with pytest.raises(UsageError, match=f"text.json.*{message}"):
        olivepress.build(recipe, model=checkpoint(), output=tmp_path / "out")


def test_a_config_saved_on_windows_is_the_same_config(recipe, checkpoint, bundle, tmp_path):
    path = shutil.copytree(recipe, tmp_path / recipe.name) / "cpu_and_mobile/text.json"
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b", ", b",\r\n"))
    assert olivepress.build(tmp_path / recipe.name, model=checkpoint(), output=bundle).was_up_to_date


def configured(**change):
    def apply(folder):
        with editing(folder / "config.json") as config:
            config.update(change)

    return apply


def without_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if "1.mlp.up" not in k}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (configured(model_type="t5", architectures=["T5ForConditionalGeneration"]), "T5.*is not supported"),
        (configured(model_type="bert", architectures=["BertForMaskedLM"]), "Bert.*is not supported"),
        (configured(model_type="novel", auto_map={"AutoConfig": "code.Config"}), "own code"),
        (configured(quantization_config={"quant_method": "bitsandbytes"}), "already quantized"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9000), "cut short"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.x\nsize 77\n"), "LFS.*77"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (without_a_weight, "lacks 1 of the model's weights"),
    ],
)
def test_unusable_checkpoints(damage, message, checkpoint, tmp_path):
    damage(shutil.copytree(checkpoint(), tmp_path / "model"))
    with pytest.raises(OlivepressError, match=message):
        olivepress.build("llm", model=tmp_path / "model", output=tmp_path / "out")
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("layers", [2, 6], ids=["whole", "by its first layers"])
def test_an_export_that_loads_but_is_wrong_is_refused(layers, tmp_path, monkeypatch):
    from olivepress.families.decoder import export

    right = export.export_with_genai_builder
    source = save_checkpoint(tmp_path / "source", seed=21, num_hidden_layers=layers)
    configured(rope_parameters={"rope_type": "default", "rope_theta": 9000.0})(shutil.copytree(source, tmp_path / "m"))
    monkeypatch.setattr(export, "export_with_genai_builder", lambda _, *rest: right(tmp_path / "m", *rest))
    with pytest.raises(OlivepressError, match="export parity"):
        export.export_decoder(source, tmp_path / "out", ["genai_builder"], halve=True)
    assert export.export_decoder(source, tmp_path / "out", ["genai_builder", "mobius"], halve=True)[0] == "mobius"
