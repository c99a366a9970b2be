"""Checkpoints with the traits of published ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime_genai as og
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import olivepress
from conftest import editing
from mock_hub import REPO
from olivepress.checks import reference
from olivepress.families.decoder import lengths
from olivepress.families.decoder.export import export_decoder
from olivepress.interfaces.sources import checkpoint_of, exported, source_of
from tiny import SIZES, randomize, save_checkpoint

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 8,
    "long_factor": [1 + 4.0 * index for index in range(8)],
}
PHI_LONGROPE = {"max_position_embeddings": 16384, "original_max_position_embeddings": 4096, "rope_parameters": LONGROPE}
LONG = {
    "phi3": ("phi3", {"sliding_window": 2047, "original_max_position_embeddings": 4096}),
    "mistral": ("mistral", {"sliding_window": 2048}),
    "olmo3": ("olmo3", {"sliding_window": 2048, "layer_types": ["sliding_attention", "full_attention"]}),
    "gemma2": ("gemma2", {"sliding_window": 2048}),
    "phi4": ("phi3", PHI_LONGROPE | {"sliding_window": 262144}),
}


def long_checkpoint(folder, name):
    kind, settings = LONG[name]
    return save_checkpoint(folder, kind, **SIZES | {"max_position_embeddings": 4096} | settings)


def logits_gap(source, bundle, length):
    """Of stock GenAI from PyTorch in float32, as a share of the logits' spread."""
    ids = np.random.default_rng(0).integers(6, 500, length)
    exact = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        want = exact(torch.from_numpy(ids[None]), logits_to_keep=1).logits[0, -1].numpy()
    model = og.Model(str(bundle))
    options = og.GeneratorParams(model)
    options.set_search_options(max_length=length + 1)
    generator = og.Generator(model, options)
    generator.append_tokens(ids.astype(np.int32))
    return abs(generator.get_logits().ravel() - want).max() / want.std()


@pytest.mark.parametrize(
    "name", ["phi3", "olmo3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mistral", "gemma2", "phi4"))]
)
def test_the_export_is_right_past_the_published_lengths(name, tmp_path):
    source = long_checkpoint(tmp_path / "source", name)
    _, checks = export_decoder(source, tmp_path / "export")
    assert any("in miniature" in check.name for check in checks)
    assert logits_gap(source, tmp_path / "export", 4200 if name == "phi4" else 3000) < 2e-3


def test_a_lost_window_fails_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(lengths, "set_windows", lambda *_: None)
    with pytest.raises(olivepress.OlivepressError, match="past sliding_window"):
        export_decoder(long_checkpoint(tmp_path / "source", "mistral"), tmp_path / "export", ["genai_builder"])


def test_longrope_that_the_builder_ignores_fails_the_export(tmp_path):
    rope = LONGROPE | {"original_max_position_embeddings": 2048, "factor": 2.0}
    source = save_checkpoint(tmp_path / "source", max_position_embeddings=4096, rope_parameters=rope)
    with pytest.raises(olivepress.OlivepressError, match="past original_max_position_embeddings"):
        export_decoder(source, tmp_path / "export", ["genai_builder"])


def test_a_turn_that_jumps_over_the_longrope_switch_gets_new_keys(tmp_path):
    export_decoder(long_checkpoint(tmp_path / "source", "phi4"), tmp_path / "export")
    chat = olivepress.chat(tmp_path / "export", temperature=0, max_new_tokens=8)
    random = np.random.default_rng(0)
    prompts = ["".join(random.choice(list("~@^$%&!?"), size)) for size in (3900, 400)]
    replies = ["".join(chat.stream(prompt)) for prompt in prompts]
    turns = zip(("user", "assistant", "user"), (prompts[0], replies[0], prompts[1]), strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "source")
    messages = [{"role": role, "content": text} for role, text in turns]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    written = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source").generate(
        **inputs, max_new_tokens=8
    )
    assert length > 4096
    assert replies[1].replace("\ufffd", "") == tokenizer.decode(written[0, length:], True).replace("\ufffd", "")


@pytest.mark.parametrize("kind", ["gemma3_text", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_gemma_in_bfloat16(kind, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint(kind), tmp_path / "source")
    transformers.AutoModelForCausalLM.from_pretrained(checkpoint(kind)).bfloat16().save_pretrained(source)
    export_decoder(source, tmp_path / "export", ["genai_builder"])
    assert logits_gap(source, tmp_path / "export", 100) < 2e-3


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    """Its folder, and the unmerged model."""
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint())
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"))
    torch.manual_seed(1)
    for name, module in tuned.named_modules():
        if name.endswith("lora_B"):
            randomize(module)
    folder = tmp_path_factory.mktemp("models") / "adapter"
    tuned.save_pretrained(folder)
    return folder, tuned.eval()


@pytest.mark.parametrize("has_base", [False, True])
@torch.no_grad()
def test_an_adapter_is_merged(has_base, adapter, checkpoint, tmp_path):
    folder, tuned = adapter
    given = shutil.copytree(folder, tmp_path / "given")
    settings = given / "adapter_config.json"
    settings.write_text(settings.read_text(), "utf-8-sig", newline="\r\n")
    if has_base:
        shutil.copytree(checkpoint(), given, dirs_exist_ok=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(checkpoint_of(source_of(str(given))))
    ids = torch.arange(6, 40)[None]
    with tuned.disable_adapter():
        assert not torch.allclose(merged(ids).logits, tuned(ids).logits, atol=0.1)
    torch.testing.assert_close(merged(ids).logits, tuned(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_adapter_builds_a_bundle_that_is_not_its_bases(adapter, recipe, checkpoint, tmp_path):
    built = olivepress.build(recipe, model=adapter[0], output=tmp_path / "bundle")
    assert built.manifest.source["base_model"] == checkpoint().name
    assert olivepress.verify(built.path, model=checkpoint()).figures["kl"] > 3 * built.manifest.figures["kl"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "/no/such/folder"}, "the base in its adapter_config.json is not found"),
        ({"base_model_name_or_path": None}, "Set base_model_name_or_path"),
        ({"r": 8}, "does not merge"),
        ({"target_modules": ["lm_head", "q_proj"]}, "does not merge"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(change, message, adapter, tmp_path):
    path = shutil.copytree(adapter[0], tmp_path / "given") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(olivepress.OlivepressError, match=message):
        checkpoint_of(source_of(str(path.parent)))


@pytest.mark.slow
def test_an_adapter_on_the_hub_is_merged(adapter, hub):
    hub.files = {path.name: path.read_bytes() for path in adapter[0].glob("adapter_*")}
    code = f"from olivepress.interfaces.sources import *; print(checkpoint_of(source_of('{REPO}')))"
    result = hub.python("-c", code)
    assert result.returncode == 0, result.stderr
    from_folder = checkpoint_of(source_of(str(adapter[0]))) / "model.safetensors"
    assert Path(result.stdout.strip(), "model.safetensors").read_bytes() == from_folder.read_bytes()


def test_pickled_weights_are_exported_by_mobius(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("gpt2"), tmp_path / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(checkpoint("gpt2") / "model.safetensors"), source / "pytorch_model.bin")
    export_decoder(source, tmp_path / "export", ["mobius"])
    assert logits_gap(checkpoint("gpt2"), tmp_path / "export", 100) < 2e-3


@pytest.mark.parametrize("has_published_names", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_language_model_is_taken_out_of_gemma3(has_published_names, tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "_FLOAT32_PARAMETERS", 0)  # As for a model of 4B.
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    # The root of this width, as of 2,560, is no bfloat16 number.
    source = save_checkpoint(tmp_path / "source", "gemma3_text", rope_parameters=rope, hidden_size=160)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=transformers.AutoConfig.from_pretrained(source),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    whole = randomize(transformers.Gemma3ForConditionalGeneration(config)).bfloat16()
    whole.save_pretrained(source, save_original_format=has_published_names)
    export, _ = exported(source_of(str(source)))
    assert logits_gap(source, export, 100) < 2e-3


@pytest.mark.slow
def test_an_adapters_licence_goes_beside_that_of_its_base(adapter, checkpoint, recipe, tmp_path):
    base = shutil.copytree(checkpoint(), tmp_path / "base")
    given = shutil.copytree(adapter[0], tmp_path / "given")
    with editing(given / "adapter_config.json") as settings:
        settings["base_model_name_or_path"] = str(base)
    for folder, licence in ((base, "mit"), (given, "cc-by-nc-4.0")):
        (folder / "LICENSE.txt").write_text(licence)
        (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    bundle = olivepress.build(recipe, model=given, output=tmp_path / "out").path
    assert [(bundle / name).read_text() for name in ("LICENSE.txt", "LICENSE-adapter.txt")] == ["mit", "cc-by-nc-4.0"]
    assert "the adapter's: cc-by-nc-4.0" in (bundle / "README.md").read_text("utf-8")


@pytest.mark.parametrize("fast", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_source_is_exact_without_a_float32_copy(fast, checkpoint, tmp_path, monkeypatch):
    reference.load_model(checkpoint("qwen2"), torch.bfloat16).save_pretrained(tmp_path)
    plain = reference.load_model(tmp_path, torch.float32)
    monkeypatch.setattr(reference, "_FLOAT32_PARAMETERS", 0)
    monkeypatch.setattr(reference, "_WIDENED_AT_ONCE", 1000)
    monkeypatch.setattr(reference, "fast_dtype", lambda _: fast)
    widened = reference.load_exact(tmp_path)
    ids = list(range(20, 50))
    assert {weight.dtype for weight in widened.parameters()} == {torch.bfloat16}
    got, want = (reference.logits_at(model, ids, range(30)) for model in (widened, plain))
    assert abs(got - want).max() < 1e-4
    prompts = [ids[:end] for end in range(10, 30)]
    replies = zip(*(reference.greedy_replies(model, prompts, 1, [2]) for model in (widened, plain)), strict=True)
    assert sum(ours == theirs for ours, theirs in replies) >= 18
