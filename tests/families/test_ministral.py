"""Ministral through stock GenAI against transformers, on random weights."""

import io as streams
import json
import shutil

import numpy as np
import onnxruntime_genai as og
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import olivepress
from conftest import cli, editing, python, run_card, snapshot
from olivepress import CheckFailed, OlivepressError, UsageError
from olivepress.families.ministral.model import ImageInputs
from olivepress.families.ministral.source import PixtralPreparer
from olivepress.graph import io
from olivepress.tasks.vision.pictures import picture
from tiny_ministral import save_ministral


def without_quantizers(recipe, folder):
    shutil.copytree(recipe, folder)
    with editing(folder / "cpu_and_mobile/text.json") as config:
        del config["passes"]["quantize"]
    with editing(folder / "cpu_and_mobile/vision.json") as config:
        del config["passes"]["quantize"]
    return folder


@pytest.fixture(scope="module")
def exact(vision_recipe, random_ministral, tmp_path_factory):
    home = tmp_path_factory.mktemp("exact")
    recipe = without_quantizers(vision_recipe, home / "recipe")
    return olivepress.build(recipe, model=random_ministral, output=home / "bundles/ministral/cpu_and_mobile").path


@pytest.fixture(scope="module")
def quantized(vision_recipe, random_ministral, tmp_path_factory):
    return olivepress.build(vision_recipe, model=random_ministral, output=tmp_path_factory.mktemp("vision") / "out")


@pytest.fixture(scope="module")
def source(random_ministral):
    model = transformers.Mistral3ForConditionalGeneration.from_pretrained(random_ministral).requires_grad_(False)
    return model, PixtralPreparer(random_ministral)


def start(model, length):
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=length + 8)
    return og.Generator(model, params)


def assert_same_logits(generator, source, inputs):
    """After the prompt, and after one more token through the cache."""
    first = generator.get_logits().ravel().copy()
    generator.append_tokens(np.array([77], np.int32))
    ids = torch.cat([inputs["input_ids"], torch.tensor([[77]])], 1)
    want = source[0](**{**inputs, "input_ids": ids, "attention_mask": None}, logits_to_keep=2).logits[0]
    np.testing.assert_allclose([first, generator.get_logits().ravel()], want, atol=1e-3)


@pytest.mark.parametrize("length", [9, 1500, 2048, 4200], ids=["short", "yarn", "the edge", "scaled queries"])
def test_text_matches(length, exact, source):
    ids = np.random.default_rng(0).integers(20, 500, length)
    generator = start(og.Model(str(exact)), length)
    generator.append_tokens(ids.astype(np.int32))
    assert_same_logits(generator, source, {"input_ids": torch.from_numpy(ids)[None]})


@pytest.mark.parametrize("sizes", [[(100, 75)], [(60, 130), (200, 90)], [(1080, 1920)]], ids=str)
def test_images_match(sizes, exact, source):
    images, model = [picture(at, size) for at, size in enumerate(sizes)], og.Model(str(exact))
    text, tokenizer = f"<s>[INST]{'[IMG]' * len(sizes)}What?[/INST]", og.Tokenizer(model)
    wanted, ours = source[1].inputs(images, "What?"), ImageInputs(exact, tokenizer)
    pixels = list(map(ours.pixels, images))
    ids = ours.expand(tokenizer.encode(text).tolist(), pixels)
    assert ids == wanted["input_ids"][0].tolist()
    generator = start(model, len(ids))
    generator.set_inputs(ours.tensors(ids, pixels))
    assert_same_logits(generator, source, wanted)


@pytest.mark.parametrize(
    ("size", "mode", "kind"),
    [
        ((1080, 1920), "RGB", "jpeg"),
        ((4032, 3024), "RGB", "jpeg"),
        ((3000, 40), "RGB", "png"),
        ((5, 45), "RGBA", "png"),
        ((90, 60), "L", "jpeg"),
        ((90, 60), "P", "png"),
    ],
    ids=str,
)
def test_genais_own_processor_gives_right_colours_and_logits(size, mode, kind, exact, source):
    image = Image.new("RGB", size, (250, 120, 10)).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(file := streams.BytesIO(), kind)
    model = og.Model(str(exact))
    inputs = model.create_multimodal_processor()("[INST][IMG]Hi[/INST]", images=og.Images.open_bytes(file.getvalue()))
    given = {
        name: torch.from_numpy(inputs[name].as_numpy().copy()) for name in ("input_ids", "pixel_values", "image_sizes")
    }
    want = source[1].image_processor(image, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(given["pixel_values"].mean((0, 2, 3)), want.mean((0, 2, 3)), atol=0.05)
    generator = start(model, given["input_ids"].numel())
    generator.set_inputs(inputs)
    assert_same_logits(generator, source, given | {"input_ids": given["input_ids"].long()})


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_run_sees_files_as_transformers_does(mode, exact, source, tmp_path):
    upright, exif = picture(0, (70, 150)).convert(mode), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "photo.png", exif=exif)
    inputs = source[1].inputs([upright], "What?")
    want = source[0].generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    got = olivepress.run(exact, "What?", [tmp_path / "photo.png"], max_new_tokens=6)
    # Random weights also write half characters, which a stream leaves out.
    assert got == source[1].tokenizer.decode(want, skip_special_tokens=True).replace("\ufffd", "")
    ours = ImageInputs(exact, og.Tokenizer(og.Model(str(exact)))).read(tmp_path / "photo.png")
    np.testing.assert_allclose(ours, inputs["pixel_values"][0], atol=1e-5)


def test_a_chat_keeps_its_image_and_the_documented_app_works(exact, built):
    home = exact.parents[2]
    picture(0, (90, 60)).save(photo := home / "photo.jpg")
    result = cli("run", exact, "--image", photo, "--max-new-tokens", 3, "--json", input="One\nTwo\n")
    first, second = map(json.loads, result.stdout.splitlines())
    assert second["prompt_tokens"] > first["prompt_tokens"] > 4 * 3
    growing = shutil.copytree(exact, home / "growing/bundle")
    with editing(growing / "genai_config.json") as config:
        assert config["search"]["max_length"] == min(8192, config["model"]["context_length"])
        config["search"]["past_present_share_buffer"] = False
    assert run_card(growing, growing.parent).strip() == run_card(exact, home).strip() != ""
    for bundle, prompt, image, problem in [
        (exact, "Say [IMG]", photo, "cannot be part of a prompt"),
        (exact, "Hi", exact / "genai_config.json", "cannot be read as an image"),
        (built.path, "Hi", photo, "takes no images"),
    ]:
        with pytest.raises(OlivepressError, match=problem):
            olivepress.run(bundle, prompt, [image])


def test_the_bundle_is_quantized_throughout_and_holds_its_table_once(quantized):
    graphs = {part: io.load(quantized.path / part / "model.onnx").graph for part in ("decoder", "vision", "embedding")}
    bits = {part: {n.attributes["bits"].value for n in graphs[part] if n.op_type == "MatMulNBits"} for part in graphs}
    assert 4 in bits["decoder"] and bits["vision"] <= {8}
    assert sum(node.op_type == "GroupQueryAttention" for node in graphs["decoder"]) == 2
    assert not any(node.op_type == "MatMul" for node in graphs["vision"])
    assert sum(value.const_value.nbytes for value in graphs["embedding"].initializers.values()) < 1000
    names = {check.name for check in quantized.manifest.checks}
    assert names >= {"vision features", "fidelity with an image", "images matter", "colours", "portraits"}


@pytest.mark.slow
def test_samples_calibrate_and_are_scored(vision_recipe, random_ministral, quantized, exact, source, tmp_path):
    rows = []
    for at in range(2):
        (image := picture(at, (80, 50))).save(tmp_path / f"{at}.png")
        inputs = source[1].inputs([image], "What?")
        reply = source[0].generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answer = "aubergine" if at else source[1].tokenizer.decode(reply, skip_special_tokens=True)
        rows.append({"Image": f"{at}.png", "prompt": "What?", "answer": answer})
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Private?"}]
    rows += [{"image": "0.png", "messages": chat, "choices": ["yes", "no"]}, {"image": "1.png", "prompt": "Say."}]
    (samples := tmp_path / "rows.jsonl").write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    limit = 1.1 * quantized.manifest.figures["megabytes"]
    made = olivepress.build(
        vision_recipe, model=random_ministral, output=tmp_path / "out", samples=samples, max_size=limit
    )
    assert made.manifest.files["vision/model.onnx.data"] != quantized.manifest.files["vision/model.onnx.data"]
    assert sum(path.stat().st_size for path in made.path.rglob("model.onnx*")) / 1e6 <= limit
    assert not {"What?", "Private?"} & {reply["prompt"] for reply in made.manifest.replies}
    figures = olivepress.verify(exact, random_ministral, samples).figures
    assert figures["source_accuracy"] == figures["accuracy"] == 0.6667 and figures["same_reply"] == 1


@pytest.mark.slow
def test_verify_finds_swapped_colours_and_skip_export_mends_them(vision_recipe, random_ministral, quantized, tmp_path):
    bundle = shutil.copytree(quantized.path, tmp_path / "bundle")
    with editing(bundle / "processor_config.json") as config:
        config["processor"]["transforms"].insert(1, {"operation": {"name": "rgb", "type": "ConvertRGB"}})
    failed = [str(check) for check in olivepress.verify(bundle, random_ministral).checks if not check.passed]
    assert len(failed) == 2 and "red and blue are swapped" in failed[1]
    (bundle / "processor_config.json").unlink()  # A build replaces no edited file.
    flags = (
        "--config-dir",
        "cpu_and_mobile",
        "--device",
        "cpu",
        "--models-dir",
        bundle,
        "--model-path",
        random_ministral,
    )
    assert python(vision_recipe / "optimize.py", *flags, "--skip-export").returncode == 0
    before, after = snapshot(quantized.path), snapshot(bundle)
    assert {path.name for path in before if before[path] != after[path]} <= {
        "olivepress.json",
        "report.html",
        "README.md",
    }


@pytest.mark.slow
def test_mobius_alone_fails_on_portraits(vision_recipe, random_ministral, tmp_path, monkeypatch):
    monkeypatch.setenv("OLIVEPRESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("olivepress.families.ministral.export.free_patch_positions", lambda *_: None)
    with pytest.raises(CheckFailed, match="portraits"):
        olivepress.build(vision_recipe, model=random_ministral, output=tmp_path / "out", effort="standard")


@pytest.mark.slow
def test_fp8_with_other_settings_for_cuda(tmp_path):
    """Untied like the 8B and 14B, and with nothing as in the 3B."""
    normalization = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
    folder = save_ministral(tmp_path / "fp8", normalization, tied=False, patch=16, image_size=512)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in weights if "language_model" in name and name.endswith("proj.weight")]:
        weights[f"{name}_scale_inv"] = scale = weights[name].abs().max() / 448
        weights[name.replace("weight", "activation_scale")] = torch.tensor(1.0)
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
    original = transformers.Mistral3ForConditionalGeneration.from_pretrained(
        shutil.copytree(folder, tmp_path / "float")
    )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with editing(folder / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "weight_block_size": None,
        }
    made = olivepress.build("ministral", "gpu", model=folder, output=tmp_path / "out", effort="quick")
    model = json.loads((made.path / "genai_config.json").read_text())["model"]
    for part in ("decoder", "vision", "embedding"):
        assert model[part]["session_options"]["provider_options"] == [{"cuda": {"enable_cuda_graph": "0"}}]
        assert io.load(made.path / part / "model.onnx").graph.outputs[0].dtype == io.ir.DataType.FLOAT16
    assert model["vision"]["patch_size"] == 16 and "0.4" in (made.path / "processor_config.json").read_text()
    assert olivepress.verify(made.path, original.name_or_path, provider="cpu").passed


def test_flags_that_cannot_work(vision_recipe, checkpoint, tmp_path):
    with editing(shutil.copytree(vision_recipe, tmp_path / "recipe") / "cuda/text.json") as config:
        config["input_model"]["model_path"] = "another/model"
    for options, problem in [
        ({"device": "gpu", "config_dir": "webgpu"}, "contradicts"),
        ({"config_dir": "cdua"}, "no config folder"),
        ({"device": "gpu"}, "must be one model"),
        ({"skip_export": True, "model": checkpoint()}, "Build it once without"),
        ({"model": checkpoint()}, "Try llm"),
    ]:
        with pytest.raises(UsageError, match=problem):
            olivepress.build(tmp_path / "recipe", output=tmp_path / "out", **options)


@pytest.mark.slow
def test_a_trace_covers_the_vision_graph_and_the_decoder(vision_recipe, random_ministral, quantized):
    rows = olivepress.trace(quantized.path, model=random_ministral, recipe=vision_recipe)
    assert {row["graph"] for row in rows} == {"vision/model.onnx", "decoder/model.onnx"}
    assert min(row["snr_accumulated_db"] for row in rows) > 10
