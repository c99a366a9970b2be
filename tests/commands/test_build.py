import errno
import html
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime_genai as og
import pytest

import olivepress
from conftest import ROOT, cli, copy_recipe, editing, python, snapshot
from olivepress import CheckFailed, OlivepressError, UsageError
from olivepress.bundle import manifest, report
from olivepress.tasks.text import TASK
from olivepress.tasks.text.calibration import TextCalibration
from stock import assert_follows_source
from tiny import ARCHITECTURES, save_checkpoint

QUICK = ("llama", "gemma3_text", "phi3", "gpt2", "gpt_neox")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in ARCHITECTURES]
)
def test_every_architecture_builds(kind, recipe, checkpoint, tmp_path):
    made = olivepress.build(recipe, model=checkpoint(kind), output=tmp_path / "out")
    assert_follows_source(made.path, checkpoint(kind))


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize("scaling", [LLAMA3, {"rope_type": "linear", "factor": 2.0}], ids=lambda s: s["rope_type"])
@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_scaled_rope_in_both_spellings(scaling, spelling, tmp_path):
    folder = save_checkpoint(tmp_path / "model", max_position_embeddings=131072)
    with editing(folder / "config.json") as config:
        del config["rope_parameters"]
        config[spelling] = scaling | ({"original_max_position_embeddings": 256} if scaling is LLAMA3 else {})
        (config if spelling == "rope_scaling" else config[spelling])["rope_theta"] = 50000.0
    made = olivepress.build("llm", model=folder, output=tmp_path / "out", effort="quick")
    assert "export parity at position 1500" in [check.name for check in made.manifest.checks]
    assert json.loads((made.path / "genai_config.json").read_text())["search"]["max_length"] == 4096
    assert made.manifest.figures["megabytes"] < 0.2
    assert_follows_source(made.path, folder)


@pytest.mark.parametrize("device", ["cuda", "webgpu"])
def test_gpu_bundles_build_without_a_gpu(device, recipe, checkpoint, tmp_path):
    made = olivepress.build(recipe, device, model=checkpoint(), output=tmp_path / "out")
    options = json.loads((made.path / "genai_config.json").read_text())["model"]["decoder"]["session_options"]
    assert [list(entry) for entry in options["provider_options"]] == [[device]]
    outputs = onnx.load(made.path / "model.onnx").graph.output
    assert {output.type.tensor_type.elem_type for output in outputs} == {onnx.TensorProto.FLOAT16}
    assert og.is_cuda_available() or "cuda" not in {check.provider for check in made.manifest.checks}
    assert_follows_source(made.path, checkpoint())


@pytest.mark.slow
def test_a_real_model_through_its_own_driver(tmp_path):
    result = python(ROOT / "gpt2/optimize.py", "--model", "distilbert/distilgpt2", "--effort", "quick", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("MB", "KL", "tokens/s", "reply"))
    assert "INFO" not in result.stdout + result.stderr
    made = manifest.read(tmp_path / "bundles/gpt2/cpu_and_mobile")
    assert made.figures["megabytes"] < 60
    assert (
        json.loads((tmp_path / "bundles/gpt2/cpu_and_mobile/genai_config.json").read_text())["search"]["max_length"]
        == 1024
    )


def test_a_bundle_is_self_contained(built, tmp_path_factory):
    needed = {"model.onnx", "model.onnx.data", "genai_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert set(os.listdir(built.path)) == {
        *needed,
        "chat_template.jinja",
        "olivepress.json",
        "report.html",
        "README.md",
        "inference_model.json",
    }
    for path in built.path.iterdir():
        assert not path.is_symlink() and path.stat().st_nlink == 1
        assert os.fsencode(tmp_path_factory.getbasetemp()) not in path.read_bytes()
    graph = onnx.load(built.path / "model.onnx").graph
    assert {tensor.name for tensor in graph.initializer} <= {name for node in graph.node for name in node.input}
    assert graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    assert (
        sum(tensor.dims[0] for tensor in graph.initializer if "lm_head" in tensor.name and "codes" in tensor.name)
        == 512
    )
    assert max(np.prod(t.dims) for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT) <= 512


def test_the_report_keeps_text_as_text(bundle):
    made = manifest.read(bundle)
    made.source["model"] = made.replies[0]["bundle"] = attack = "<script>alert(1)</script>"
    report.write(bundle, made, TASK)
    page = (bundle / "report.html").read_text(encoding="utf-8")
    assert html.escape(attack) in page and "<script" not in page
    assert page.count("<svg") == 2 and " src=" not in page


def test_a_repeated_build_imports_neither_olive_nor_torch(recipe, checkpoint, bundle):
    result = python(
        "-X", "importtime", "-m", "olivepress", "build", recipe, "--model", checkpoint(), "--output", bundle
    )
    assert "up to date" in result.stdout
    assert " torch" not in result.stderr and " olive\n" not in result.stderr


def test_whatever_affects_the_result_rebuilds(tmp_path, monkeypatch):
    folder, recipe = save_checkpoint(tmp_path / "modèle à moi"), copy_recipe(tmp_path / "my recipe")

    def build():
        made = olivepress.build(recipe, model=folder, output=tmp_path / "é out")
        return None if made.was_up_to_date else made.manifest.files["model.onnx.data"]

    first = build()
    assert build() is None
    (tmp_path / "é out/model.onnx.data").unlink()
    assert build() == first
    save_checkpoint(folder, seed=1)
    second = build()
    assert second not in (None, first)
    with editing(recipe / "cpu_and_mobile/text.json") as config:
        config["passes"]["quantize"]["symmetric"] = False
    assert build() not in (None, second)
    monkeypatch.setattr("olivepress.basics.toolchain.package_versions", lambda: {"olive-ai": "99"})
    monkeypatch.setattr("olivepress.families.decoder.export.export_decoder", lambda *_: 1 / 0)
    with pytest.raises(OlivepressError, match="ZeroDivisionError"):
        build()


def test_a_failed_check_discards_the_new_bundle(recipe, checkpoint, bundle):
    before = snapshot(bundle.parent)
    with pytest.raises(CheckFailed, match=r"fidelity at short positions: KL .*limit 1e-06"):
        olivepress.build(recipe, model=checkpoint(), output=bundle, max_kl=1e-6)
    assert snapshot(bundle.parent) == before


@pytest.mark.parametrize(
    ("place", "error", "message"),
    [
        ("olivepress.families.decoder.edits.keep_last_token", RuntimeError("boom"), "boom"),
        ("olivepress.graph.io.save", OSError(errno.ENOSPC, "No space"), "is full"),
        ("olivepress.bundle.contents.copy_plain", OSError(errno.ENOSPC, "No space"), "is full"),
    ],
)
def test_a_failing_step_fails_the_build_and_the_next_one_works(place, error, message, bundle, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    options = {"model": save_checkpoint(tmp_path / "model", seed=len(place)), "output": bundle, "effort": "quick"}
    before = snapshot(bundle)
    with monkeypatch.context() as patch, pytest.raises(OlivepressError, match=message):
        patch.setattr(place, fail)
        olivepress.build("llm", **options)
    assert snapshot(bundle) == before
    assert_follows_source(olivepress.build("llm", **options).path, options["model"])


def start(*arguments):
    command = [sys.executable, "-m", "olivepress", "build", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)


@pytest.mark.slow
def test_kill_9_at_each_stage(recipe, bundle, tmp_path):
    before, folder = snapshot(bundle), save_checkpoint(tmp_path / "model", seed=7)
    for stage in ("Checking the export", "Measuring", "Comparing logits"):
        with start(recipe, "--model", folder, "--output", bundle) as process:
            next(line for line in process.stderr if line.startswith(stage))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        assert snapshot(bundle) == before
    assert_follows_source(olivepress.build(recipe, model=folder, output=bundle).path, folder)
    assert sorted(os.listdir(tmp_path)) == ["bundle", "model"]


@pytest.mark.slow
def test_two_builds_at_once(tmp_path):
    folder = save_checkpoint(tmp_path / "model", seed=8)
    processes = [start("llm", "--model", folder, "--effort", "quick", "--output", tmp_path / name) for name in "ab"]
    progress = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0], progress
    assert progress.count("Exporting") == 1
    assert (tmp_path / "a/model.onnx.data").read_bytes() == (tmp_path / "b/model.onnx.data").read_bytes()


def test_nothing_of_the_users_is_replaced(recipe, checkpoint, bundle, tmp_path):
    model, notes = shutil.copytree(checkpoint(), tmp_path / "in/model"), tmp_path / "documents/notes.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    shutil.copy(notes, bundle)
    (tmp_path / "link").symlink_to(model)
    before = snapshot(tmp_path)
    for output in (notes.parent, notes, bundle, model, model.parent, model / "inside", tmp_path / "link/inside"):
        with pytest.raises(UsageError, match=r"did not make|overlaps|is a file"):
            olivepress.build(recipe, model=model, output=output)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["README.md", "genai_config.json"])
@pytest.mark.parametrize("max_kl", [None, 0.2], ids=["the same build", "another"])
def test_an_edited_file_is_not_replaced(name, max_kl, recipe, checkpoint, bundle):
    (bundle / name).write_bytes((bundle / name).read_bytes() + b"\n")
    before = snapshot(bundle)
    with pytest.raises(UsageError, match=f"{name}, which was changed"):
        olivepress.build(recipe, model=checkpoint(), output=bundle, max_kl=max_kl)
    assert snapshot(bundle) == before


@pytest.mark.slow
def test_a_moved_model_is_read_where_it_is_now(recipe, tmp_path, monkeypatch):

    olivepress.build(recipe, model=save_checkpoint(tmp_path / "run", seed=11), output=tmp_path / "out")
    moved = (tmp_path / "run").rename(tmp_path / "run-v1")
    save_checkpoint(tmp_path / "run", seed=12)
    windows, read = TextCalibration.windows, []
    monkeypatch.setattr(TextCalibration, "windows", lambda *given: read.append(given[0].checkpoint) or windows(*given))
    monkeypatch.setattr("olivepress.families.decoder.export.export_decoder", None)
    olivepress.build(copy_recipe(tmp_path / "other", seed=1), model=moved, output=tmp_path / "out")
    assert read == [moved]


def test_a_model_that_is_saved_over_during_the_build_fails_it(tmp_path, monkeypatch):
    folder = save_checkpoint(tmp_path / "run", seed=13)
    monkeypatch.setattr(
        "olivepress.families.decoder.edits.fuse_projections", lambda _: save_checkpoint(folder, seed=14)
    )
    with pytest.raises(OlivepressError, match="changed during the build"):
        olivepress.build("llm", model=folder, output=tmp_path / "out", effort="quick")


def test_a_newer_manifest_is_not_misread(bundle):
    with editing(bundle / "olivepress.json") as stored:
        stored["format_version"] += 1
    result = cli("build", "llm", "--output", bundle, "--model", "distilbert/distilgpt2")
    assert (result.returncode, "Upgrade olivepress" in result.stderr) == (1, True)
