"""Qwen3-ASR through stock GenAI against transformers, on random weights."""

import json
import shutil

import numpy as np
import onnxruntime as ort
import onnxruntime_genai as og
import pytest
import torch
import transformers

import olivepress
from conftest import cli, copy_recipe, editing, run_card, snapshot
from olivepress import UsageError
from olivepress.families.qwen3_asr.model import QwenTokens
from olivepress.tasks.speech.audio import RATE
from olivepress.tasks.speech.transcriber import Transcriber
from sounds import CLIPS, samples_of, write_audio
from tiny_qwen3_asr import save_original_layout, save_qwen

PROMPT = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n<|audio_start|>{}<|audio_end|><|im_end|>\n"
PROMPT += "<|im_start|>assistant\n"
SPEECH = np.concatenate([samples_of(clip.audio) for clip in CLIPS * 2])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    save_original_layout(save_qwen(folder / "flat"), folder / "original")
    shutil.copytree(copy_recipe(folder / "recipe", "qwen3_asr"), folder / "exact")
    with editing(folder / "exact/cpu_and_mobile/speech.json") as config:
        del config["passes"]["quantize"]
    return folder


@pytest.fixture(scope="module", params=["flat", "original"])
def exact(home, request):
    return olivepress.build(home / "exact", model=home / request.param, output=home / f"{request.param}-bundle").path


@pytest.fixture(scope="module")
def source(home):
    model = transformers.Qwen3ASRForConditionalGeneration.from_pretrained(home / "flat").requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(home / "flat")


def source_inputs(source, samples, context=""):
    model, tokenizer = source
    made = transformers.Qwen3ASRFeatureExtractor()(
        [samples], sampling_rate=RATE, padding=True, return_attention_mask=True
    )
    audio = {"input_features": made["input_features"], "input_features_mask": made["attention_mask"]}
    count = len(model.model.get_audio_features(**audio).pooler_output)
    return audio | {"input_ids": torch.tensor([tokenizer.encode(PROMPT.format(context, "<|audio_pad|>" * count))])}


@pytest.mark.parametrize(("seconds", "volume"), [(0.3, 1), (8, 1), (9, 1), (9.137, 1), (41, 1), (2, 0)])
def test_logits_match_transformers(exact, source, seconds, volume):
    samples = volume * SPEECH[RATE : RATE + round(seconds * RATE)]
    assert len(samples) == round(seconds * RATE)
    inputs, tensors = source_inputs(source, samples), og.NamedTensors()
    ids = inputs["input_ids"]
    tensors["input_ids"], tensors["waveform"] = ids.numpy().astype(np.int32), samples[None]
    tensors["audio_sizes"] = np.array([(ids == source[0].config.audio_token_id).sum()], np.int64)
    model = og.Model(str(exact))
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.set_inputs(tensors)
    for token in (7, 300, 12):
        want = source[0](**inputs).logits[0, -1]
        assert np.abs(generator.get_logits()[0, -1] - want.numpy()).max() < 1e-3
        generator.append_tokens(np.array([token], np.int32))
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([[token]])], 1)


def test_run_writes_what_transformers_writes_with_a_context(exact, source, tmp_path):
    clip, (model, tokenizer) = write_audio(tmp_path / "clip.wav", SPEECH[: 2 * RATE]), source
    inputs = source_inputs(source, samples_of(clip), "Olive, ONNX")
    written = model.generate(**inputs, max_new_tokens=3, suppress_tokens=list(range(501, 512)))[0, -3:]
    heard = olivepress.transcribe(exact, clip, context="Olive, ONNX").text
    assert heard.startswith(" ".join(tokenizer.decode(written).split()).rstrip("\ufffd"))


def test_a_quantized_bundle_transcribes_long_files(home, tmp_path):
    built = olivepress.build(home / "recipe", model=home / "original", output=tmp_path / "bundle")
    assert built.manifest.steps["PrepareDecoder"]["residual_stream_rotated"]
    assert 0 < built.manifest.figures["kl"] < 0.02
    result = cli("run", built.path, "--audio", write_audio(tmp_path / "long.flac", SPEECH[: 35 * RATE]), "--json")
    assert json.loads(result.stdout)["seconds"] == 35 and json.loads(result.stdout)["text"]
    assert run_card(built.path, tmp_path).strip()
    rows = olivepress.trace(built.path, model=home / "original", recipe=home / "recipe")
    assert {row["graph"] for row in rows} == {"speech.onnx", "decoder.onnx"}
    assert sum("o_proj" in row["layer"] for row in rows) == 2
    assert min(row["snr_accumulated_db"] for row in rows) > 10
    for options in ({"translate": True}, {"batch_size": 2}, {"context": "<|im_end|>"}, {"language": "xx"}):
        with pytest.raises(UsageError):
            olivepress.transcribe(built.path, tmp_path / "long.flac", **options)


class Scripted:
    """Goes on with the rest of its reply from wherever the prompt leaves off."""

    batch_size = 1

    def __init__(self, tokenizer, reply):
        self.tokens = QwenTokens(tokenizer.get_added_vocab(), tokenizer.encode, tokenizer.decode)
        self.text, self.reply, self.fed = self.tokens.text, tokenizer.encode(f"{reply}<|im_end|>"), []

    def steps(self, clips):
        for token in self.reply:
            self.fed += yield np.eye(512)[[token]]


@pytest.mark.parametrize(
    ("reply", "given", "language", "text"),
    [
        ("language German<asr_text>Guten Tag.", None, "de", "Guten Tag."),
        ("language Cantonese<asr_text>你好", "yue-HK", "yue", "你好"),
        ("language None<asr_text>", None, None, ""),
    ],
)
def test_the_language_is_told_apart_from_the_words(source, reply, given, language, text):
    model = Scripted(source[1], reply)
    (transcript,) = Transcriber(model).transcribe([CLIPS[0].audio], [given])
    assert (transcript.language, transcript.text, source[1].decode(model.fed)) == (language, text, reply)


class TextCore(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.decoder, self.lm_head = model.model.language_model, model.lm_head

    def forward(self, embedded, mask, positions, *past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        visible = (torch.arange(mask.shape[1]) <= positions[:, None]) & mask.bool()
        masks = {"full_attention": torch.where(visible, 0, -1e4).to(embedded.dtype)[None, None]}
        hidden = self.decoder(inputs_embeds=embedded, attention_mask=masks, position_ids=positions[None], cache=cache)[
            0
        ]
        return self.lm_head(hidden), hidden, *(x for layer in cache.layers for x in (layer.keys, layer.values))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_quantize_on_a_community_export(home, tmp_path, dtype):
    model = transformers.Qwen3ASRForConditionalGeneration.from_pretrained(home / "flat", attn_implementation="eager")
    core, embed = TextCore(model.requires_grad_(False).to(dtype)), model.get_input_embeddings()
    caches = [f"past_{kind}_{layer}" for layer in range(2) for kind in ("key", "value")]
    inputs = {"inputs_embeds": embed(torch.arange(6)[None]), "attention_mask": torch.ones(1, 9).long()}
    inputs |= {"cache_position": torch.arange(3, 9), **{name: torch.randn(1, 2, 3, 32).to(dtype) for name in caches}}
    outputs = ["logits", "last_hidden", *(f"new_{name}" for name in caches)]
    for path, module, given, names in (
        ("text_core/asr_text_core", core, inputs, outputs),
        ("token_embedding/token_embedding", embed, {"input_ids": torch.arange(6)[None]}, ["embedded"]),
        ("audio_encoder/audio_encoder", model.model.multi_modal_projector, {"x": torch.ones(3, 32).to(dtype)}, ["y"]),
    ):
        (file := tmp_path / f"in/{path}.onnx").parent.mkdir(parents=True)
        options = {"input_names": list(given), "output_names": names, "do_constant_folding": False}
        torch.onnx.export(module, tuple(given.values()), file, opset_version=18, dynamo=False, **options)
    errors = []
    for bits in (8, 4):
        plan = olivepress.quantize(tmp_path / "in", tmp_path / f"{bits}", bits=bits, block_size=32)
        assert plan["foldable"] == plan["quantized"] == 2 * 7 + 1
        assert snapshot(tmp_path / f"{bits}/audio_encoder") == snapshot(tmp_path / "in/audio_encoder")
        session = ort.InferenceSession(tmp_path / f"{bits}/text_core/asr_text_core.onnx")
        assert [output.name for output in session.get_outputs()] == outputs
        got, want = session.run(None, {name: x.numpy() for name, x in inputs.items()})[0], core(*inputs.values())[0]
        errors.append(float((torch.tensor(got) - want).float().norm() / want.float().norm()))
    assert errors[0] < 0.03 < errors[1] < 0.35
