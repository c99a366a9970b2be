"""GPU bundles in true float16. These fail, not skip, when there is no adapter."""

import numpy as np
import onnx
import pytest
import torch

import olivepress
import tiny_cnn
from conftest import copy_recipe
from graphs import save_overflowing
from olivepress import CheckFailed
from olivepress.basics.devices import CPU, WEBGPU
from olivepress.runtime import providers
from olivepress.tasks.text.model import TextModel
from published import save_published
from tiny import save_overflowing_llama, save_seq2seq
from tiny_qwen3_asr import save_qwen

pytestmark = pytest.mark.webgpu


@pytest.mark.parametrize(
    ("kind", "device"),
    [("llama", "webgpu"), ("llama", "cuda"), ("gpt2", "webgpu"), ("qwen3", "cuda"), ("gemma3_text", "webgpu")],
)
def test_gpu_bundles_run_in_float16(kind, device, recipe, checkpoint, tmp_path):
    made = olivepress.build(recipe, device, model=checkpoint(kind), output=tmp_path / "out")
    assert "webgpu" in {check.provider for check in made.manifest.checks}
    verdict = olivepress.verify(made.path, checkpoint(kind), samples=_short_text(tmp_path), provider="webgpu")
    assert verdict.passed and verdict.figures["provider"] == "webgpu"
    assert verdict.figures["kl"] < 2 * made.manifest.figures["kl"]


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-moe", "phi4"])
def test_hybrids_experts_and_longrope_give_the_same_logits_as_on_the_cpu(name, recipe, tmp_path):
    made = olivepress.build(recipe, "webgpu", model=save_published(tmp_path / "model", name), output=tmp_path / "out")
    ids = list(range(20, 40))

    def logits_on(device):
        model = TextModel(made.path, providers.load_on(made.path, device))
        return np.stack(list(model.logits_from(model.greedy(32), ids, 15)))

    # Otherwise each provider rounds the products' inputs to 8 bits in its own way.
    graph = onnx.load(made.path / "model.onnx", load_external_data=False)
    for attribute in (own for node in graph.graph.node for own in node.attribute if own.name == "accuracy_level"):
        attribute.i = 0
    onnx.save(graph, made.path / "model.onnx")
    got, want = map(logits_on, (WEBGPU, CPU))
    errors = (got - want).std(1) / want.std()
    # At a few positions, a random hybrid magnifies any rounding several times.
    assert np.median(errors) < 0.1, errors


@pytest.mark.parametrize("device", ["webgpu", "cuda"])
def test_whisper_runs_in_float16(device, speech_recipe, random_whisper, tmp_path):
    made = olivepress.build(speech_recipe, device, model=random_whisper, output=tmp_path / "out")
    assert {check.name for check in made.manifest.checks if check.provider == "webgpu"} >= {
        "float16 arithmetic, encoder",
        "float16 arithmetic, fidelity",
    }


def test_ministral_runs_in_float16(vision_recipe, random_ministral, tmp_path):
    made = olivepress.build(vision_recipe, "webgpu", model=random_ministral, output=tmp_path / "out")
    ran = {check.name for check in made.manifest.checks if check.provider == "webgpu"}
    assert ran >= {"float16 arithmetic", "float16 arithmetic, vision features"}


def test_qwen3_asr_runs_in_float16(tmp_path):
    recipe, model = copy_recipe(tmp_path / "recipe", "qwen3_asr"), save_qwen(tmp_path / "model")
    made = olivepress.build(recipe, "webgpu", model=model, output=tmp_path / "out")
    assert "float16 arithmetic, fidelity" in {
        check.name for check in made.manifest.checks if check.provider == "webgpu"
    }


def _short_text(folder):
    (folder / "text.txt").write_text(
        "The adapter is slow, so this text is short, though longer than one window of forty-eight tokens."
    )
    return folder / "text.txt"


@pytest.fixture
def overflowing(tmp_path):
    return save_overflowing_llama(tmp_path / "model")


def test_values_too_large_for_float16_stay_in_float32(overflowing, recipe, tmp_path):
    made = olivepress.build(recipe, "webgpu", model=overflowing, output=tmp_path / "out")
    assert any("down_proj" in name for name in made.manifest.steps["Float16"]["kept_in_float32"])
    assert "webgpu" in {check.provider for check in made.manifest.checks}


def test_an_overflow_is_caught(overflowing, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("OLIVEPRESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("olivepress.graph.float16.SAFE_MAGNITUDE", float("inf"))
    with pytest.raises(CheckFailed, match=r"\[webgpu\]"):
        olivepress.build(recipe, "webgpu", model=overflowing, output=tmp_path / "out")


@pytest.mark.parametrize("kind", ["layer norm", "residual", "own cast", "llama"])
def test_emulation_and_webgpu_agree_on_what_overflows(kind, tmp_path):
    model = (
        save_overflowing_llama(tmp_path / "model") if kind == "llama" else save_overflowing(tmp_path / "m.onnx", kind)
    )
    emulated, real = (
        olivepress.parity(model, tmp_path / f"{gpu}.csv", 2, 2, use_gpu=gpu, workers=1)["rows"] for gpu in (False, True)
    )
    broken = [{row["experiment"] for row in rows if row["nan_rate"] or row["kl"] > 0.01} for rows in (emulated, real)]
    assert broken[0] == broken[1] and ("fp16" in broken[1]) == (kind != "own cast")
    assert not any(name.startswith(("searched", "recommended")) for name in broken[1])
    assert {row["ran_on"].split(",")[0] for row in real} == {"webgpu"}


@pytest.mark.parametrize("recipe", ["seq2seq", "cnn"])
def test_plain_bundles_run_in_float16(recipe, tmp_path):
    model = save_seq2seq(tmp_path / "model") if recipe == "seq2seq" else tmp_path / "net.onnx"
    if recipe == "cnn":
        torch.onnx.export(tiny_cnn.load(None), torch.zeros(1, 3, 33, 30), model, dynamo=False)
    made = olivepress.build(recipe, "webgpu", model=model, output=tmp_path / "out")
    assert "webgpu" in {check.provider for check in made.manifest.checks}
