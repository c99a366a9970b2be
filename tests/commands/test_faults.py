"""`verify` passes sound bundles, and names each planted fault. No bundle has its manifest, as from another tool."""

import functools
import shutil

import pytest

import olivepress
from conftest import copy_recipe
from faults import FAULTS
from olivepress.basics.source import find_source
from stock import stock_bundle
from tiny import save_seq2seq
from tiny_qwen3_asr import save_qwen

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL = {"smol": ("llm", SMOL), "whisper": ("whisper", "openai/whisper-tiny"), "cnn": ("cnn", "timm/resnet18.a1_in1k")}
REAL["t5"] = ("seq2seq", "google-t5/t5-small")
# Tests beside each family have the faults for these, which take another build.
TESTED_ELSEWHERE = {"portraits"}
QUICK = ("max_length above the context", "no system turn", "a word as end token")


@pytest.fixture(scope="module")
def sound(request, tmp_path_factory):
    """sound("cnn") is a bundle and its source."""

    @functools.cache
    def make(kind):
        home = tmp_path_factory.mktemp(kind)
        given = request.getfixturevalue
        text = given("checkpoint")()
        if kind == "text":
            return given("built").path, text
        if kind == "float":
            return given("exported")(), text
        options = {}
        if kind in REAL:
            recipe, model = REAL[kind]
        elif kind == "base":
            recipe, model, options = "gpt2", "distilbert/distilgpt2", {"effort": "quick"}
        elif kind == "half":
            recipe, model, options = given("recipe"), text, {"device": "webgpu"}
        elif kind == "vision":
            recipe, model = given("vision_recipe"), given("random_ministral")
        elif kind == "seq2seq":
            recipe, model = "seq2seq", save_seq2seq(home / "model", "bart")
        else:
            recipe, model = copy_recipe(home / "recipe", kind), save_qwen(home / "model")
        return olivepress.build(recipe, model=model, output=home / "bundle", **options).path, model

    return make


def failures(bundle, model, **options):
    return {
        check.name: check.detail for check in olivepress.verify(bundle, model, **options).checks if not check.passed
    }


def bare_copy(bundle, folder):
    return shutil.copytree(bundle, folder / "bundle", ignore=shutil.ignore_patterns("olivepress.json"))


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(fault, id=f"{fault.bundle}: {fault.name}", marks=[] if fault.name in QUICK else pytest.mark.slow)
        for fault in FAULTS
    ],
)
def test_a_fault_is_named(fault, sound, tmp_path):
    original, model = sound(fault.bundle)
    bundle = bare_copy(original, tmp_path)
    fault.damage(bundle)
    found = failures(bundle, model, **fault.options)
    assert fault.check in found and fault.words in found[fault.check], found
    assert not fault.is_alone or list(found) == [fault.check], found


@pytest.mark.slow
@pytest.mark.parametrize("kind", dict.fromkeys(fault.bundle for fault in FAULTS))
def test_our_sound_bundles_pass_checks_that_each_catch_a_fault_alone(kind, sound, tmp_path):
    original, model = sound(kind)
    options = {"max_drop": 15} if kind == "smol" else {}
    verdict = olivepress.verify(bare_copy(original, tmp_path), model, **options)
    assert verdict.passed, [str(check) for check in verdict.checks if not check.passed]
    needed = {fault.check.replace("export parity", "fidelity") for fault in FAULTS if fault.is_alone}
    run = {check.name.replace("export parity", "fidelity") for check in verdict.checks if "float16" not in check.name}
    assert {name for name in run - needed - TESTED_ELSEWHERE if "at position" not in name} == set()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int4", "int8", "fp32"])
def test_the_stock_builders_bundles_pass(precision, tmp_path):
    assert failures(stock_bundle(find_source(SMOL).fetch(), tmp_path / "stock", precision), SMOL) == {}


@pytest.mark.slow
def test_the_stock_builders_whisper_passes(tmp_path):
    _, model = REAL["whisper"]
    assert failures(stock_bundle(find_source(model).fetch(), tmp_path / "stock", "fp32"), model) == {}
