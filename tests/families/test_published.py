"""Checkpoints shaped like the most downloaded ones build at the default effort, and are right."""

import statistics
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import olivepress
from conftest import copy_recipe, editing
from olivepress import OlivepressError
from olivepress.basics.devices import CPU, CUDA
from olivepress.basics.source import Source
from olivepress.bundle import genai_config
from olivepress.checks import reference
from olivepress.families.decoder import FAMILY, export
from olivepress.graph import edit, io
from olivepress.interfaces.sources import checkpoint_of, source_of
from olivepress.quantize.matrices import find_matrices
from olivepress.quantize.program import FloatWeights, Program, window_feeds
from published import PUBLISHED, save_published
from stock import stock_bundle, stock_logits

IDS = list(range(20, 170))
QUICK = ("qwen3.5", "granite3-moe")


@pytest.fixture(scope="module")
def roomy_recipe(tmp_path_factory):
    """Random weights are the hardest to round, and at 4 bits their noise would hide a fault."""
    return copy_recipe(tmp_path_factory.mktemp("recipes") / "roomy", headroom=0.4)


def cases(names):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in names]


@torch.no_grad()
def source_logits(checkpoint):
    return reference.load_exact(checkpoint)(torch.tensor([IDS])).logits[0]


def relative_error(got, want):
    return float((got - want).std() / want.std())


@pytest.mark.parametrize("name", cases(PUBLISHED))
def test_it_builds_and_follows_its_source(name, roomy_recipe, tmp_path):
    checkpoint = save_published(tmp_path / "model", name)
    made = olivepress.build(roomy_recipe, model=checkpoint, output=tmp_path / "out")
    want = source_logits(checkpoint)
    errors = [relative_error(stock_logits(made.path, IDS[:end]), want[end - 1]) for end in range(70, 151, 10)]
    # Single positions vary widely. Another model is off by 1.4.
    assert statistics.median(errors) < 0.35
    config = genai_config.read(made.path)
    assert config["search"]["max_length"] == 4096
    assert len(genai_config.stop_ids(config)) == len(PUBLISHED[name].stops)
    # Neither experts nor RoPE's tables are left in float.
    assert made.manifest.figures["megabytes"] * 1e6 < 0.55 * (checkpoint / "model.safetensors").stat().st_size
    assert ("takes text only" in (made.path / "README.md").read_text("utf-8")) == (name == "qwen3.5")
    assert "cannot render tools" not in (made.path / "chat_template.jinja").read_text("utf-8")


@pytest.mark.parametrize("name", cases(PUBLISHED))
def test_a_deep_model_is_proven_on_its_first_layers_and_exported_whole(name, tmp_path):
    config = PUBLISHED[name].config
    text = config.get("text_config", config)
    depth = 12
    deeper = {"num_hidden_layers": depth}
    deeper |= {key: (text[key] * depth)[:depth] for key in ("layer_types", "no_rope_layers") if key in text}
    checkpoint = save_published(
        tmp_path / "model", name, **{"text_config": text | deeper} if text is not config else deeper
    )
    checkpoint = checkpoint_of(source_of(str(checkpoint)))
    exporter, checks = export.export_decoder(checkpoint, tmp_path / "halved", halve=True)
    assert exporter == export.export_decoder(checkpoint, tmp_path / "whole")[0]
    assert exporter == "mobius" or f"of {depth} layers" in checks[0].detail
    halved, whole = (io.load(tmp_path / folder / "model.onnx").graph for folder in ("halved", "whole"))
    assert [node.op_type for node in halved] == [node.op_type for node in whole]
    for weight_name, weight in whole.initializers.items():
        np.testing.assert_allclose(edit.read(halved.initializers[weight_name]), edit.read(weight), 5e-4, 1e-7)


@pytest.mark.parametrize("name", cases(["qwen3.5", "lfm2", "qwen3-moe", "granite3-moe", "gpt-oss"]))
def test_calibration_runs_the_model_that_transformers_runs(name, tmp_path):
    checkpoint = save_published(tmp_path / "model", name)
    export.export_decoder(checkpoint, tmp_path / "export")
    graph = io.load(tmp_path / "export/model.onnx").graph
    program = Program(graph, find_matrices(graph), torch.device("cpu"))
    (stage,) = program.stages
    feeds = window_feeds(graph, {"input_ids": torch.tensor([IDS])})
    logits = program.run(stage, feeds, FloatWeights(program.device, torch.float32))["logits"][0]
    assert relative_error(logits, source_logits(checkpoint)) < 1e-4


@pytest.mark.slow
def test_an_expert_that_calibration_never_chose_is_still_rounded_well(recipe, tmp_path):
    checkpoint = save_published(tmp_path / "model", "gpt-oss")
    weights = load_file(checkpoint / "model.safetensors")
    weights["model.layers.0.mlp.router.bias"][3] = -100
    save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})
    made = olivepress.build(recipe, model=checkpoint, output=tmp_path / "out")
    stored = {
        tensor.name: onnx.numpy_helper.to_array(tensor)
        for tensor in onnx.load(made.path / "model.onnx").graph.initializer
    }
    codes, scales = (
        torch.tensor(next(data for key, data in stored.items() if "layers.0" in key and "down" in key and kind in key))
        for kind in ("codes", "scales")
    )
    levels = torch.stack([codes[3] & 15, codes[3] >> 4], -1).view(*scales[3].shape, -1) - 8.0
    rounded = (levels * scales[3][..., None]).flatten(1)
    # The stream is rotated, which leaves the products of the neurons' outputs as they were.
    weight = weights["model.layers.0.mlp.experts.down_proj"][3].float()
    assert relative_error(rounded.T @ rounded, weight @ weight.T) < 0.15


def words(codes, order=range(8)):
    """Eight 4-bit codes of the last axis in each int32."""
    nibbles = codes.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).int()


def quantize_checkpoint(folder, method, **settings):
    """Returns the float weights that the packed ones stand for."""
    weights = load_file(folder / "model.safetensors")
    packed = dict(weights)
    for name in [name for name in weights if name.endswith("proj.weight")]:
        outputs, inputs = packed.pop(name).shape
        codes = torch.randint(16, (inputs, outputs))
        zeros = torch.randint(6, 10, (inputs // 32, outputs))
        scales = (torch.rand(zeros.shape) * 0.01 + 0.005).half()
        groups = (torch.randperm(inputs) if settings.get("desc_act") else torch.arange(inputs)) // 32
        weights[name] = ((codes - zeros[groups]) * scales[groups]).T
        if method == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": words(codes, order), "qzeros": words(zeros, order)}
        else:
            less = settings.get("checkpoint_format") != "gptq_v2"
            parts = {
                "qweight": words(codes.T).T.contiguous(),
                "qzeros": words(zeros - int(less)),
                "g_idx": groups.int(),
            }
        packed |= {name.removesuffix("weight") + part: data for part, data in (parts | {"scales": scales}).items()}
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    with editing(folder / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": method,
            "bits": 4,
            "group_size": 32,
            "desc_act": False,
        } | settings
    return weights


@pytest.mark.parametrize("settings", [{"desc_act": True}, {"checkpoint_format": "gptq_v2"}, {"version": "GEMM"}])
def test_awq_and_gptq_are_widened_exactly(settings, tmp_path):
    checkpoint = save_published(tmp_path / "model", "mistral")
    want = quantize_checkpoint(checkpoint, "awq" if "version" in settings else "gptq", **settings)
    FAMILY.require(checkpoint)
    got = reference.load_model(FAMILY.readable(checkpoint), "auto").state_dict()
    assert got.keys() == want.keys() and all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_awq_and_gptq_build_the_model_that_the_stock_builder_reads(method, recipe, tmp_path):
    checkpoint = save_published(tmp_path / "model", "mistral")
    quantize_checkpoint(checkpoint, method, sym=False)
    stock = stock_logits(stock_bundle(checkpoint, tmp_path / "stock", "int4"), IDS).view(-1, 640)[-1]
    assert relative_error(source_logits(FAMILY.readable(checkpoint))[-1], stock) < 0.15
    made = olivepress.build(recipe, model=checkpoint, output=tmp_path / "out")
    assert relative_error(stock_logits(made.path, IDS), stock) < 0.45


@pytest.mark.slow
def test_mxfp4_builds_the_model_that_transformers_reads(recipe, tmp_path):
    checkpoint = save_published(tmp_path / "model", "gpt-oss")
    weights = load_file(checkpoint / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(120, 122, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})
    with editing(checkpoint / "config.json") as config:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    widening = transformers.Mxfp4Config(dequantize=True)
    source = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, quantization_config=widening).float()
    made = olivepress.build(recipe, model=checkpoint, output=tmp_path / "out")
    assert relative_error(stock_logits(made.path, IDS), source(torch.tensor([IDS])).logits[0, -1].detach()) < 0.45


@pytest.mark.parametrize("given", ["model-Q4_K_M.GGUF", "."])
def test_gguf_gets_a_message_that_says_what_to_give(given, recipe, tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    with pytest.raises(OlivepressError, match=r"is in GGUF.*transformers checkpoint"):
        olivepress.build(recipe, model=tmp_path / given, output=tmp_path.with_name("out"))


LONGROPE = PUBLISHED["phi4"].config["rope_scaling"] | {"original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "cpmant", "architectures": ["CpmAntForCausalLM"], "rope_scaling": None}, "does not know"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "gptq, 3 bits"),
        pytest.param({"rope_scaling": LONGROPE, "head_dim": 48}, "No exporter", marks=pytest.mark.slow),
        ({"template": "{{ messages[0].content | wordwrap(5) }}"}, "token ids"),
    ],
)
def test_a_model_that_cannot_be_right_is_refused_before_its_weights_are_fetched(changes, reason, recipe, tmp_path):
    checkpoint = save_published(tmp_path / "model", "llama3.2")
    (checkpoint / "model.safetensors").unlink()
    if "template" in changes:
        (checkpoint / "chat_template.jinja").write_text(changes["template"])
    with editing(checkpoint / "config.json") as config:
        config.update(changes)
    with mock.patch.object(Source, "fetch", side_effect=AssertionError), pytest.raises(OlivepressError, match=reason):
        olivepress.build(recipe, model=checkpoint, output=tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_none_is_refused_while_its_weights_are_not_there(name, tmp_path):
    checkpoint = save_published(tmp_path / "model", name)
    (checkpoint / "model.safetensors").unlink()
    assert FAMILY.require(checkpoint) is None


@pytest.mark.parametrize(
    ("layers", "device", "has_images", "length", "is_allocated_up_front"),
    [
        (4, CPU, False, 4096, True),
        (24, CPU, False, 4096, False),
        (24, CUDA, False, 4096, True),
        (4, CPU, True, 8192, True),
    ],
)
def test_a_large_cache_grows_and_is_not_cut_short(layers, device, has_images, length, is_allocated_up_front):
    decoder = {"filename": "", "num_hidden_layers": layers, "num_key_value_heads": 32, "head_size": 64}
    model = {"context_length": 32768, "decoder": decoder | {"inputs": ["inputs_embeds"] * has_images}}
    config = {"model": model, "search": {"past_present_share_buffer": True}}
    genai_config.set_device(config, device)
    genai_config.set_max_length(config)
    assert config["search"] == {"max_length": length, "past_present_share_buffer": is_allocated_up_front}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3.2", "phi4", "gemma3", "lfm2", "qwen3.5"])
def test_a_growing_cache_gives_the_same_replies(name, recipe, tmp_path):
    made = olivepress.build(recipe, model=save_published(tmp_path / "model", name), output=tmp_path / "out")
    replies = []
    # With the last length, the cache counts as large, and a chat shares one of the size that it needs.
    for is_shared, length in ((True, 4096), (False, 4096), (False, 2**21)):
        with editing(made.path / "genai_config.json") as config:
            config["search"] |= {"past_present_share_buffer": is_shared, "max_length": length}
            config["model"]["context_length"] = length
        assert genai_config.can_share_cache(made.path) == (length > 4096)
        chat = olivepress.chat(made.path, max_new_tokens=12, temperature=0)
        replies.append(["".join(chat.stream(prompt)) for prompt in ("Name a fruit.", "Another.")])
    assert replies[0] == replies[1] == replies[2] and any(replies[0])
