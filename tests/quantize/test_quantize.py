"""The quantizer as a whole, on tiny models."""

import json
import re

import numpy as np
import pytest
import torch

import olivepress
from conftest import ROOT, copy_recipe
from olivepress import OlivepressError, UsageError
from olivepress.basics.files import cache_root, files_in
from olivepress.checks import reference
from olivepress.graph import io
from olivepress.graph.feeds import prompt_feeds
from olivepress.quantize import distill, pipeline, statistics
from olivepress.quantize import program as programs
from olivepress.quantize.matrices import find_matrices
from olivepress.quantize.options import QuantizeOptions
from olivepress.quantize.program import FloatWeights, Program
from olivepress.quantize.step_cache import StepCache
from olivepress.tasks.text import calibration as calibration_text
from olivepress.tasks.text.calibration import TextCalibration, windows_by_model
from olivepress.tasks.text.samples import BEGINNINGS, QUESTIONS

CPU = torch.device("cpu")


def measured(folder, step_cache):
    graph = io.load(folder / "model.onnx").graph
    matrices, ids = find_matrices(graph), np.random.default_rng(0).integers(3, 500, (6, 4, 64))
    batches = [{k: torch.from_numpy(v) for k, v in prompt_feeds(graph, {"input_ids": own}, 16).items()} for own in ids]
    program, step_cache = Program(graph, matrices, CPU), StepCache(step_cache, CPU)
    statistics.measure(program, matrices, batches, step_cache)
    return program, batches, {m: statistics.read_sensitivity(step_cache, m, at) for at, m in enumerate(matrices)}


def test_statistics_predict_the_real_kl(exported, tmp_path):
    program, batches, known = measured(exported("qwen2"), tmp_path)
    torch.manual_seed(0)
    for matrix, parts in known.items():
        exact, shaken = FloatWeights(CPU, torch.float32), FloatWeights(CPU, torch.float32)
        shaken.dense(matrix).add_(noise := 0.003 * torch.randn(matrix.rows, matrix.columns))
        p, q = (
            torch.cat([program.run(program.stages[0], b, w)["logits"] for b in batches]).double().log_softmax(-1)
            for w in (exact, shaken)
        )
        predicted = 0
        for rows, part in zip(matrix.parts, parts, strict=True):
            own = noise[rows.start : rows.stop]
            predicted += ((part.rows if part.rows.ndim == 2 else part.rows.diag()) @ own @ part.columns * own).sum() / 2
        # Attention adds up the errors of many tokens, which statistics of single tokens do not see.
        assert (0.2 if "qkv" in matrix.name else 0.6) < predicted / (p.exp() * (p - q)).sum(-1).mean() < 1.6, (
            matrix.name
        )


def test_stages_give_the_statistics_of_the_whole(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "fast_dtype", lambda device: torch.float32)
    whole = measured(exported(), tmp_path / "whole")[2]
    monkeypatch.setattr(programs, "WEIGHTS_PER_STAGE", 20_000)
    staged = measured(exported(), tmp_path / "staged")[2]
    for a, b in zip(whole.values(), staged.values(), strict=True):
        torch.testing.assert_close(a[0].columns, b[0].columns)
        torch.testing.assert_close(a[0].rows, b[0].rows)
    assert not list((tmp_path / "staged").glob("inputs*"))


@pytest.mark.parametrize("dies_at", ["inputs-2-0", "gradients-2-1", "product-1", "losses-3", "rounded-4", "distilled"])
def test_an_interrupted_run_resumes_to_the_same_bytes(dies_at, exported, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "WEIGHTS_PER_STAGE", 30_000)
    monkeypatch.setattr(calibration_text, "WINDOW", 32)
    monkeypatch.setattr(distill, "_STEPS_BETWEEN_SAVES", 2)
    options = QuantizeOptions(effort="best", calibration_windows=4, distillation_windows=8, block_sizes=[32])
    calibration = TextCalibration(checkpoint(), None, 512)
    store, writes = StepCache.__setitem__, []

    def run(name):
        model = io.load(path := exported() / "model.onnx")
        notes = pipeline.quantize(pipeline.Job(model.graph, path, calibration, tmp_path / name, 16), options)
        io.save(model, tmp_path / "model.onnx")
        return notes, (tmp_path / "model.onnx.data").read_bytes()

    def dying(step_cache, key, tensors):
        store(step_cache, key, tensors)
        writes.append(key)
        if key.startswith(dies_at) and "died" not in writes:
            writes.append("died")
            raise KeyboardInterrupt

    want = run("undisturbed")
    monkeypatch.setattr(StepCache, "__setitem__", dying)
    with pytest.raises(KeyboardInterrupt):
        run("interrupted")
    assert run("interrupted") == want
    assert all(writes.count(key) == 1 for key in writes if key.startswith(("windows", "done", "rounded")))


def test_max_size_is_met_and_a_second_size_reuses_the_statistics(recipe, checkpoint, built, tmp_path, monkeypatch):
    monkeypatch.setattr(Program, "backward", None)
    monkeypatch.setattr(calibration_text, "windows_by_model", None)
    limit = 1.4 * built.manifest.figures["megabytes"]
    larger = olivepress.build(recipe, model=checkpoint(), output=tmp_path / "out", max_size=limit)
    assert 0.8 * limit < sum(path.stat().st_size for path in larger.path.glob("model.onnx*")) / 1e6 <= limit
    assert larger.manifest.figures["kl"] < built.manifest.figures["kl"] / 2


def test_an_impossible_size_is_refused_before_calibrating(checkpoint, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OlivepressError, match="smallest possible size") as refusal:
        patch.setattr(pipeline, "_windows", None)
        olivepress.build("llm", model=checkpoint(), output=tmp_path / "out", max_size=0.01)
    smallest = float(re.search(r"is ([\d.]+) MB", str(refusal.value))[1])
    fitted = olivepress.build("llm", model=checkpoint(), output=tmp_path / "out", max_size=smallest, effort="quick")
    assert fitted.manifest.figures["megabytes"] <= smallest


def test_changed_samples_are_calibrated_on_afresh(recipe, checkpoint, tmp_path):
    text, path, weights = (ROOT / "LICENSE").read_text(), tmp_path / "my samples.jsonl", []
    chat = {"messages": [{"role": "user", "content": "secret-marker"}, {"role": "assistant", "content": text}]}
    for rows in ([{"text": text}, chat], [{"text": text.upper()}, chat]):
        path.write_text("\n".join(map(json.dumps, rows)))
        made = olivepress.build(recipe, model=checkpoint(), output=tmp_path / "out", samples=path)
        weights.append(made.manifest.files["model.onnx.data"])
    assert weights[0] != weights[1]
    tokens = np.array(reference.encode(reference.load_tokenizer(checkpoint()), text)[20:40]).tobytes()
    for cached in files_in(cache_root()).values():
        assert not any(excerpt in cached.read_bytes() for excerpt in (b"secret-marker", tokens)), cached
    assert not any(
        b"secret-marker" in file.read_bytes() or b"my samples" in file.read_bytes() for file in made.path.iterdir()
    )


def test_too_few_samples_are_refused(recipe, checkpoint, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(OlivepressError, match="needs at least 512"):
        olivepress.build(recipe, model=checkpoint(), output=tmp_path / "out", samples=tmp_path / "short.txt")


def test_exclude_keeps_weights_in_float_and_must_match(checkpoint, tmp_path):
    made = olivepress.build(
        copy_recipe(tmp_path / "a", exclude=["o_proj"]), model=checkpoint(), output=tmp_path / "out"
    )
    assert not any("o_proj" in matrix["name"] for matrix in made.manifest.steps["QuantizeWeights"]["matrices"])
    with pytest.raises(UsageError, match="no weight has 'o_prjo'"):
        olivepress.build(copy_recipe(tmp_path / "b", exclude=["o_prjo"]), model=checkpoint(), output=tmp_path / "out")


def test_the_model_writes_the_same_text_for_the_same_seed_with_chat_in_it(checkpoint):
    first, again, other = (windows_by_model(checkpoint(), 8, 256, seed, torch.device("cpu")) for seed in (0, 0, 1))
    assert first.equal(again)
    assert not first.equal(other)
    assert "<s><|user|>\n" in reference.load_tokenizer(checkpoint()).decode(first.flatten())


@pytest.mark.parametrize("name", ["openings.txt", "calibration.txt"])
def test_nothing_that_the_checks_ask_is_calibrated_on(name):
    folder = ROOT / "shared/olivepress/tasks/text"
    calibrated_on = (folder / name).read_text(encoding="utf-8")
    held_out = (folder / "held_out.txt").read_text(encoding="utf-8")
    excerpts = [held_out[start : start + 40] for start in range(len(held_out) - 40)]
    assert not [probe for probe in (*QUESTIONS, *BEGINNINGS, *excerpts) if probe in calibrated_on]


def test_the_model_writes_only_what_the_built_in_text_cannot_fill(checkpoint, monkeypatch):
    calibration = TextCalibration(checkpoint(), None, 512)
    with monkeypatch.context() as patch:
        patch.setattr(calibration_text, "windows_by_model", None)
        standard = torch.cat([window["input_ids"] for window in calibration.windows(24, 0)])
    assert "<|assistant|>" in reference.load_tokenizer(checkpoint()).decode(standard.flatten())
    assert len(calibration.windows(96, 0)) == 96


def test_most_windows_open_as_a_sample_does_and_lose_no_token(checkpoint):
    tokenizer = reference.load_tokenizer(checkpoint())
    chats = [[{"role": "user", "content": "word " * length}] for length in range(5, 20)] * 4
    windows = calibration_text.windows_from_samples(chats, tokenizer, 1000, 128, 0)
    assert 0.6 < (windows[:, 0] == tokenizer.bos_token_id).float().mean() < 0.9
    assert len(chats) - 10 < (windows == tokenizer.bos_token_id).sum() <= len(chats)
