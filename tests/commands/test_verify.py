"""`verify` passes what is right, and names each planted fault."""

import json
import os
import shutil

import onnx
import pytest

import olivepress
from conftest import cli, editing, python
from olivepress import UsageError
from olivepress.tasks.text.proof import reply_check
from stock import stock_bundle


def failures(bundle, checkpoint, **options):
    return {c.name: c.detail for c in olivepress.verify(bundle, checkpoint, **options).checks if not c.passed}


@pytest.fixture(params=["int4", "fp32"])
def precision(request):
    return request.param


@pytest.fixture
def foreign(precision, checkpoint, tmp_path):
    return stock_bundle(checkpoint(), tmp_path / "stock", precision)


def test_another_tools_bundle_passes(foreign, precision, checkpoint):
    verdict = olivepress.verify(foreign, checkpoint())
    assert verdict.passed
    assert ("export parity at short positions" in [c.name for c in verdict.checks]) == (precision == "fp32")
    with pytest.raises(UsageError, match="--model"):
        olivepress.verify(foreign)


def test_swapped_weights(foreign, checkpoint):
    model = onnx.load(foreign / "model.onnx")
    for node in model.graph.node:
        if "down_proj" in node.name:
            node.input[1:] = [
                n.replace(".0.", ".x.").replace(".1.", ".0.").replace(".x.", ".1.") for n in node.input[1:]
            ]
    onnx.save(model, foreign / "model.onnx")
    assert "MLP of layer 0" in failures(foreign, checkpoint())["weights"]


def test_a_wrong_rope_base(precision, checkpoint, tmp_path):
    with editing(shutil.copytree(checkpoint(), tmp_path / "model") / "config.json") as config:
        config["rope_parameters"]["rope_theta"] *= 10
    wrong = stock_bundle(tmp_path / "model", tmp_path / "stock", precision)
    assert "RoPE base" in failures(wrong, checkpoint())["position encoding"]


@pytest.mark.parametrize(("ids", "message"), [(3, "runs past the source's EOS id 2"), ([2, 99], "EOS id 99")])
def test_a_wrong_eos_id(ids, message, bundle, checkpoint):
    with editing(bundle / "genai_config.json") as config:
        config["model"]["eos_token_id"] = ids
    found = failures(bundle, checkpoint())
    assert message in found["stop tokens"]
    assert "genai_config.json" in found["files"]


def test_a_truncated_data_file(bundle, checkpoint):
    size = (bundle / "model.onnx.data").stat().st_size
    os.truncate(bundle / "model.onnx.data", size - 1)
    message = f"model.onnx.data is truncated: it has {size - 1} bytes and needs {size}"
    result = cli("verify", bundle, "--model", checkpoint(), "--json")
    assert result.returncode == 1
    assert message in json.loads(result.stdout)["checks"][0]["detail"]
    assert message in cli("run", bundle, "--prompt", "x").stderr


def test_the_users_samples_are_what_is_measured(bundle, checkpoint, built, tmp_path):
    (tmp_path / "mine.txt").write_text("A short text of my own.")
    verdict = olivepress.verify(bundle, checkpoint(), samples=tmp_path / "mine.txt")
    assert verdict.passed
    assert verdict.figures["tokens_compared"] < 25 < built.manifest.figures["tokens_compared"]


def test_replies_that_never_end_or_loop_fail():
    ending, endless, looping = [[5, 6, 2]] * 20, [list(range(10, 58))] * 20, [[7, 8] * 20 + [2]] * 20
    assert [reply_check(ours, ending, [2], "cpu").passed for ours in (ending, endless, looping)] == [True, False, False]


def test_a_text_bundle_can_be_traced(built, recipe, checkpoint):
    rows = olivepress.trace(built.path, model=checkpoint(), recipe=recipe)
    assert sum("bits" in row["scheme"] for row in rows) >= 2 * 4 + 1
    assert 6 < min(row["snr_accumulated_db"] for row in rows) < 60


def test_a_fresh_process_fetches_the_source_that_a_manifest_names():
    fetch = "Source('HuggingFaceTB/SmolLM2-135M-Instruct', 'main').config()['model_type']"
    assert python("-c", f"from olivepress.basics.source import Source; print({fetch})").stdout == "llama\n"
