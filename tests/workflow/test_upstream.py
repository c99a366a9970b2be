"""Each test reproduces an upstream fault. When one fails, its workaround can go."""

import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import onnxruntime_genai as og
import pytest
import torch
import transformers

from conftest import python
from olivepress.families.decoder.export import export_with_genai_builder, export_with_mobius
from olivepress.graph import feeds, io
from olivepress.workflow import runner, upstream

olive = upstream.import_olive()


@pytest.fixture
def exported(exported, tmp_path_factory):
    """A copy, because Olive hard-links its input, which ONNX's loaders then refuse in other tests."""
    return functools.cache(lambda: shutil.copytree(exported(), tmp_path_factory.mktemp("copy") / "export"))


def run_olive(tmp_path, input_model, **step):
    config = {"input_model": input_model, "passes": {"only": step}, "cache_dir": str(tmp_path / "cache")}
    return olive.workflows.run(config | {"output_dir": str(tmp_path / "out")}, package_config=runner.package_config())


def hf(folder):
    return {"type": "HfModel", "model_path": str(folder)}


def fails_in_olive(tmp_path, folder, **step):
    with pytest.raises(Exception) as raised, upstream.swallowed_errors_raised():
        run_olive(tmp_path, hf(folder), **step)
    return str(raised.value)


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_olive_swallows_the_error_of_a_pass(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("olivepress.families.decoder.export.export_decoder", raising(RuntimeError("boom")))
    assert not run_olive(tmp_path, hf(checkpoint()), type="ExportDecoder").has_output_model()
    assert fails_in_olive(tmp_path, checkpoint(), type="ExportDecoder") == "boom"


def test_olive_remembers_a_failure(checkpoint, tmp_path, monkeypatch):
    from olive.exception import OlivePassError

    with monkeypatch.context() as patch:
        patch.setattr("olivepress.families.decoder.export.export_decoder", raising(OlivePassError()))
        run_olive(tmp_path, hf(checkpoint()), type="ExportDecoder")
    assert not run_olive(tmp_path, hf(checkpoint()), type="ExportDecoder").has_output_model()
    upstream.drop_unfinished_runs(tmp_path / "cache")
    assert run_olive(tmp_path, hf(checkpoint()), type="ExportDecoder").has_output_model()


def test_olive_mistakes_an_option_for_a_path(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "mobius").mkdir()
    monkeypatch.chdir(tmp_path)
    step = {"type": "ExportDecoder", "exporters": ["mobius"]}
    assert str(tmp_path)[-12:] in fails_in_olive(tmp_path, checkpoint(), **step)
    with upstream.nothing_to_mistake_for_a_path():
        assert run_olive(tmp_path, hf(checkpoint()), **step).has_output_model()


def test_olive_leaves_hard_links_that_onnx_refuses(exported, tmp_path):
    folder = shutil.copytree(exported(), tmp_path / "in")
    model = {"type": "ONNXModel", "model_path": str(folder), "onnx_file_name": "model.onnx"}
    run_olive(tmp_path, model, type="AddOliveMetadata", graph_name="g")
    with pytest.raises(Exception, match="hard link"):
        onnx.load(folder / "model.onnx")
    upstream.break_hard_links(folder)
    onnx.load(folder / "model.onnx")


def test_genai_drops_its_last_token_when_more_are_appended(exported):
    """The workaround for this one has to be in tasks/text/conversation.py."""
    model, logits = og.Model(str(exported())), []
    for ask_first in (False, True):
        generator = og.Generator(model, og.GeneratorParams(model))
        generator.append_tokens([5, 6, 7])
        generator.generate_next_token()
        if ask_first:
            generator.get_logits()
        generator.append_tokens([8, 9])
        logits.append(generator.get_logits().copy())
    assert abs(logits[0] - logits[1]).max() > 0.01


def test_olive_ignores_a_misspelt_option(exported, tmp_path):
    model = {"type": "ONNXModel", "model_path": str(exported()), "onnx_file_name": "model.onnx"}
    assert run_olive(tmp_path, model, type="AddOliveMetadata", graph_name="g", grahp_name="x").has_output_model()


def test_olives_model_builder_pass_fails(checkpoint, tmp_path):
    assert "quantized_model" in fails_in_olive(tmp_path, checkpoint(), type="ModelBuilder", precision="fp32")


def test_olives_mobius_pass_fails_on_a_folder(checkpoint, tmp_path):
    assert "Repo id" in fails_in_olive(tmp_path, checkpoint("gpt2"), type="MobiusBuilder")


def test_the_builder_fails_on_gemma3(checkpoint, tmp_path, monkeypatch):
    export_with_genai_builder(checkpoint("gemma3_text"), tmp_path)
    monkeypatch.setattr("olivepress.families.decoder.export._spell_rope_for_builder", lambda config: None)
    with pytest.raises(KeyError, match="rope_type"):
        export_with_genai_builder(checkpoint("gemma3_text"), tmp_path)


def test_mobius_refuses_links(checkpoint, tmp_path):
    import mobius

    shutil.copytree(checkpoint("gpt2"), tmp_path / "linked", copy_function=os.symlink)
    with pytest.raises(ValueError, match="Unsafe weight filename"):
        mobius.build(str(tmp_path / "linked"))
    export_with_mobius(tmp_path / "linked", tmp_path / "out", 512)


def test_mobius_writes_a_config_that_genai_cannot_run(checkpoint, tmp_path):
    import mobius
    from mobius.integrations.ort_genai import write_ort_genai_config

    package = mobius.build(str(checkpoint("gpt2")), execution_provider="cpu")
    package.save(str(tmp_path))
    write_ort_genai_config(package, str(tmp_path), local_config_dir=str(checkpoint("gpt2")))
    assert json.loads(Path(tmp_path, "genai_config.json").read_text())["model"]["context_length"] > 512
    with pytest.raises(RuntimeError):
        model = og.Model(str(tmp_path))
        og.Generator(model, og.GeneratorParams(model)).append_tokens([5, 6])


# Olive's HTTP client is replaced, and so is every way to the network. Whatever it tries to send is printed.
WITH_MOCKED_SENDERS = """
import importlib.abc, os, runpy, socket, sys, requests
def sent(*arguments, **options):
    os.write(report, b"SENT ")
    raise OSError
report = os.dup(1)
requests.Session.send = socket.socket.connect = socket.getaddrinfo = sent

class Watcher(importlib.abc.MetaPathFinder):
    def find_spec(self, name, *_):
        if name in ("onnxruntime", "onnxruntime_genai"):
            os.write(report, f"{name}={os.environ.get('ORT_DISABLE_TELEMETRY')} ".encode())
sys.meta_path.insert(0, Watcher())
"""


def outside_ci(tmp_path, script, **variables):
    from olive.telemetry.telemetry import _CI_ENV_VARS

    env = {k: v for k, v in os.environ.items() if k not in _CI_ENV_VARS and "TELEMETRY" not in k}
    private = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "OLIVE_TELEMETRY_CACHE_DIR": str(tmp_path)}
    result = python("-c", WITH_MOCKED_SENDERS + script, env=env | private | variables, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.slow
def test_olive_sends_a_heartbeat_despite_its_opt_out(tmp_path):
    script = "from olive.telemetry import Telemetry; Telemetry().shutdown()"
    assert "SENT" in outside_ci(tmp_path, script, OLIVE_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")


def test_our_entry_points_send_nothing(checkpoint, tmp_path):
    script = f"""
from olivepress.cli import main
assert main(["build", "llm", "--model", {str(checkpoint())!r}, "--effort", "quick", "--output", "out"]) == 0
assert main(["run", "out", "--prompt", "Hi", "--json"]) == 0
from olive.telemetry import Telemetry; Telemetry().shutdown()
assert "CI" not in os.environ
"""
    printed = outside_ci(tmp_path, script)
    assert "SENT" not in printed
    assert {word for word in printed if word.startswith("onnxruntime")} == {"onnxruntime=1", "onnxruntime_genai=1"}


def test_runtimes_imported_before_us_are_silenced(tmp_path):
    script = """
from unittest import mock
runtimes = sys.modules["onnxruntime"] = sys.modules["onnxruntime_genai"] = mock.Mock()
import olivepress
print(runtimes.disable_telemetry_events.call_count)
"""
    assert outside_ci(tmp_path, script) == ["2"]


def test_the_builder_gets_ministrals_late_positions_wrong(random_ministral, tmp_path):
    """The reason for families/decoder/assemble.py, whose logits are within 0.001."""
    whole = transformers.Mistral3ForConditionalGeneration.from_pretrained(random_ministral).requires_grad_(False)
    export_with_genai_builder(random_ministral, tmp_path)
    session, graph = ort.InferenceSession(path := tmp_path / io.GRAPH_FILE), io.load(path).graph
    ids = np.random.default_rng(0).integers(20, 500, (1, 4200))
    embedded = whole.get_input_embeddings()(torch.from_numpy(ids)).numpy()
    (got,) = session.run(["logits"], feeds.prompt_feeds(graph, {"input_ids": ids, "inputs_embeds": embedded}, 32))
    gaps = np.abs(got - whole(torch.from_numpy(ids)).logits.numpy())[0, [0, 1500, -1]].max(1)
    assert gaps[0] < 1e-3 < gaps[1] < gaps[2]


def test_products_give_zeros_unless_their_scales_are_folded(built):
    """The reason why apps and runtime/ranges.py must keep constant folding on."""
    options, path = ort.SessionOptions(), built.path / io.GRAPH_FILE
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    inputs = feeds.prompt_feeds(io.load(path).graph, {"input_ids": [[5, 6]]}, 16)
    unfolded, folded = (ort.InferenceSession(path, own).run(["logits"], inputs)[0] for own in (options, None))
    assert not np.allclose(unfolded, folded, atol=0.1)
