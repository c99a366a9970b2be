"""Whisper's graph and bundles against transformers: a random model, and whisper-tiny from the Hub."""

import json
import re
import shutil

import jiwer
import numpy as np
import onnxruntime as ort
import onnxruntime_genai as og
import pytest
import torch
import transformers

import olivepress
from conftest import cli, copy_recipe, editing, python, run_card
from olivepress import CheckFailed, UsageError
from olivepress.basics.source import find_source
from olivepress.families.whisper.export import export_whisper, write_halves
from olivepress.families.whisper.padding import thin_padding
from olivepress.families.whisper.source import WhisperSource
from olivepress.graph import io
from olivepress.graph.feeds import prompt_feeds
from olivepress.quantize.program import Program
from olivepress.tasks.speech.audio import RATE, Window
from olivepress.tasks.speech.decoding import Attempt, Language, decode
from olivepress.tasks.speech.proof import Scorer
from olivepress.tasks.speech.samples import CALIBRATION
from sounds import CLIPS, samples_of, write_audio
from tiny import save_whisper

TINY = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def whole(random_whisper, tmp_path_factory):
    export_whisper(random_whisper, folder := tmp_path_factory.mktemp("whisper"))
    return folder / io.GRAPH_FILE


@pytest.fixture(scope="module")
def tiny(speech_recipe, tmp_path_factory):
    return olivepress.build(speech_recipe, output=tmp_path_factory.mktemp("tiny") / "bundles/whisper/cpu_and_mobile")


def features(*seconds):
    noise = [np.random.default_rng(0).normal(0, 0.1, round(own * RATE)) for own in seconds]
    return transformers.WhisperFeatureExtractor(128)(noise, sampling_rate=RATE, return_tensors="np").input_features


def run_graph(path, **feeds):
    graph, session = io.load(path).graph, ort.InferenceSession(path)
    ids = feeds.pop("input_ids", np.zeros((1, 1)))
    return dict(
        zip(
            (o.name for o in graph.outputs),
            session.run(None, prompt_feeds(graph, {"input_ids": ids, **feeds})),
            strict=True,
        )
    )


def test_the_halves_of_a_thinned_graph_compute_what_calibration_saw(whole, random_whisper, tmp_path):
    model = io.load(whole)
    thin_padding(model.graph, random_whisper, sinks=8, stride=40)
    io.save(model, tmp_path / io.GRAPH_FILE)
    shutil.copy(whole.with_name("genai_config.json"), tmp_path)
    encoder, decoder = write_halves(tmp_path / io.GRAPH_FILE, tmp_path, on_cpu=True)
    source, program = WhisperSource(random_whisper).model, Program(model.graph, [], torch.device("cpu"))
    for seconds in [(0.1,), (4, 11), (29.3,), (29.9,), (2, 30)]:
        mel, ids = features(*seconds), np.tile(np.arange(7), (len(seconds), 1))
        caches = {k.replace("present", "past"): x for k, x in run_graph(encoder, audio_features=mel).items()}
        got = run_graph(decoder, input_ids=ids, **caches)["logits"]
        feeds = {
            k: torch.from_numpy(x)
            for k, x in prompt_feeds(model.graph, {"input_ids": ids, "audio_features": mel}).items()
        }
        *_, (_, values) = program.walk(feeds)
        np.testing.assert_allclose(got, values["logits"], atol=2e-3)
        used = np.count_nonzero(np.ptp(caches["past_key_cross_0"][0, 0], axis=1))
        assert min(1500, 50 * max(seconds)) <= used <= 50 * max(seconds) + 200
        if max(seconds) > 29.5:
            want = source(torch.from_numpy(mel), decoder_input_ids=torch.from_numpy(ids)).logits
            np.testing.assert_allclose(got, want.detach(), atol=1e-4)


def test_preparing_changes_nothing_and_a_poor_thinning_is_left_out(speech_recipe, tmp_path):
    english = save_whisper(tmp_path / "model", multilingual=False, tie_word_embeddings=False, num_mel_bins=80)
    with editing(shutil.copytree(speech_recipe, tmp_path / "recipe") / "cpu_and_mobile/speech.json") as config:
        del config["passes"]["quantize"], config["passes"]["split"]["int8_cache"]
        config["passes"]["padding"]["max_kl"] = 1e-12
    made = olivepress.build(tmp_path / "recipe", model=english, output=tmp_path / "out").manifest
    assert made.steps["PrepareWhisper"]["residual_stream_rotated"] and not made.steps["ThinPadding"]["applied"]
    assert [check.name for check in made.checks].count("export parity") == 2


@pytest.mark.slow
def test_samples_and_sizes(random_whisper, tmp_path):
    (tmp_path / "calls").mkdir()
    weights, recipe = [], copy_recipe(tmp_path / "recipe", "whisper", effort="best", distillation_windows=4)
    for clip in CLIPS[:2]:
        write_audio(tmp_path / "calls/secret-name.mp3", samples_of(clip.audio))
        options = {"samples": tmp_path / "calls", "max_size": 0.82}
        made = olivepress.build(recipe, model=random_whisper, output=tmp_path / "out", **options)
        assert sum(path.stat().st_size for path in made.path.glob("*.onnx*")) <= 0.82e6
        weights.append(made.manifest.files["decoder.onnx.data"])
    assert weights[0] != weights[1]
    assert not any(b"secret-name" in path.read_bytes() for path in made.path.iterdir())


def test_an_export_that_differs_is_refused(tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(CheckFailed, match="export parity"):
        export_whisper(save_whisper(tmp_path / "model", activation_function="relu"), tmp_path / "out")


def test_requests_that_cannot_work(speech_recipe, random_whisper, checkpoint, built, tiny, tmp_path):
    with editing(shutil.copytree(speech_recipe, tmp_path / "recipe") / "cuda/speech.json") as config:
        config["passes"]["split"]["int8_cache"] = True
    for attempt, problem in [
        (lambda: olivepress.build(tmp_path / "recipe", "cuda"), "int8_cache is for the CPU"),
        (lambda: olivepress.build("whisper", model=checkpoint(), output=tmp_path / "out"), "Try llm"),
        (lambda: olivepress.build("whisper", samples=tmp_path / "recipe"), "holds no audio"),
        (lambda: olivepress.transcribe(built.path, CLIPS[0].audio), "takes no audio"),
        (lambda: olivepress.run(tiny.path, "Hello"), "--audio"),
    ]:
        with pytest.raises(UsageError, match=problem):
            attempt()


@pytest.mark.parametrize("timestamps", [False, True])
def test_decoding_follows_transformers_token_for_token(timestamps):
    source = WhisperSource(find_source(TINY).fetch())
    clips = [samples_of(CLIPS[0].audio), samples_of(CALIBRATION.with_suffix("") / "14.opus")]
    attempts = [Attempt(Window(clips[0], 0), Language(), False, timestamps)]
    attempts.append(Attempt(Window(clips[1][: 3 * RATE], 0), Language("es"), True, timestamps))
    decode(source, attempts)
    for attempt, settings in zip(attempts, ({}, {"language": "es", "task": "translate"}), strict=True):
        want = source.model.generate(
            source.features([attempt.window.samples]),
            **settings,
            return_timestamps=timestamps,
            force_unique_generate_call=True,
            max_new_tokens=len(attempt.written) + 1,
        )[0].tolist()
        assert attempt.prompt + attempt.written == want[:-1]


def test_tiny_is_small_and_close(tiny):
    figures = tiny.manifest.figures
    assert figures["megabytes"] < 44 and figures["kl"] < 0.02 and figures["wer"] < 0.2
    assert tiny.manifest.steps["ThinPadding"]["kl"] < 0.001
    encoder = io.load(tiny.path / "encoder.onnx").graph
    codes = [node.inputs[1].const_value.numpy() for node in encoder if node.op_type == "DynamicQuantizeMatMul"]
    # Without VNNI, two products are summed in 16 bits.
    assert codes and 2 * 255 * max(np.abs(own.astype(int)).max() for own in codes) < 2**15


def test_the_documented_app_and_beam_search_work(tiny):
    home = tiny.path.parents[2]
    write_audio(home / "speech.wav", samples_of(CLIPS[1].audio))
    assert "water the plants" in run_card(tiny.path, home)
    model = og.Model(str(tiny.path))
    params, processor = og.GeneratorParams(model), model.create_multimodal_processor()
    params.set_search_options(num_beams=3, max_length=30)
    generator, prompt = og.Generator(model, params), "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    generator.set_inputs(processor([prompt], audios=og.Audios.open(str(home / "speech.wav"))))
    while not generator.is_done():
        generator.generate_next_token()
    assert "water the plants" in processor.decode(generator.get_sequence(0))


def test_run_transcribes_what_people_have(tiny, tmp_path):
    short, everything = samples_of(CLIPS[1].audio), np.concatenate([samples_of(clip.audio) for clip in CLIPS])
    files = [
        write_audio(tmp_path / "long one.mp3", everything, 48000, "stereo"),
        write_audio(tmp_path / "silence.wav", np.zeros(40 * RATE)),
        write_audio(tmp_path / "phone.wav", short, 8000),
        write_audio(tmp_path / "faint.m4a", short / 50, 48000),
    ]
    result = python("-X", "importtime", "-m", "olivepress", "run", tiny.path, "--json", "--audio", *files)
    long, silence, *others = map(json.loads, result.stdout.splitlines())
    wer, _ = Scorer(tmp_path).rates([" ".join(clip.text for clip in CLIPS)], [long["text"]], ["en"])
    assert wer < 0.2 and long["language"] == "en" and long["segments"][-1]["end"] > long["seconds"] - 2 > 40
    assert silence["text"] == "" and all("the plants" in other["text"] for other in others)
    assert not re.search(r"\| +(torch|olive|transformers|onnx_ir)$", result.stderr, re.MULTILINE)


def test_subtitles_never_replace_a_file(tiny, tmp_path):
    command = ("run", tiny.path, "--audio", CLIPS[1].audio, "--format", "srt", "--output-dir", tmp_path)
    assert cli(*command).returncode == 0
    assert re.match(r"1\n00:00:00,\d+ --> 00:00:0\d,\d+\n.*the plants", (tmp_path / "01.srt").read_text())
    (tmp_path / "01.srt").write_text("corrected")
    assert cli(*command).returncode == 2 and (tmp_path / "01.srt").read_text() == "corrected"
    assert "--prompt has no effect" in cli(*command, "--prompt", "Hi").stderr


def test_verify_names_what_is_wrong(tiny, tmp_path):
    bundle = shutil.copytree(tiny.path, tmp_path / "bundle")
    with editing(bundle / "audio_processor_config.json") as config:
        config["feature_extraction"]["sequence"][1]["operation"]["attrs"]["win_fn"] = "hamming"
    failed = {check.name for check in olivepress.verify(bundle, samples=CLIPS[1].audio).checks if not check.passed}
    assert {"files", "features"} <= failed


def test_error_rates_are_for_the_corpus_after_normalizing(tmp_path):
    wanted, got = ["MISTER SMITH HAS TWENTY ONE CATS", "Ja, schön!"], ["Mr. Smith has 21 cats.", "ja schon"]
    wer, cer = Scorer(tmp_path).rates(wanted, got, ["en", "de"])
    assert wer == pytest.approx(1 / 7, abs=1e-4)
    assert cer == pytest.approx(1 / len("mister smith has 21 catsja schön"), abs=1e-4) and wer < jiwer.wer(wanted, got)


@pytest.mark.slow
def test_a_trace_follows_the_encoder_into_the_decoder(speech_recipe, random_whisper, tmp_path):
    made = olivepress.build(speech_recipe, model=random_whisper, output=tmp_path / "out")
    rows = olivepress.trace(made.path, model=random_whisper, recipe=speech_recipe)
    assert {row["graph"] for row in rows} == {"encoder.onnx", "decoder.onnx"}
    assert min(row["snr_accumulated_db"] for row in rows) > 10


def test_each_chinese_character_counts_as_a_word(tmp_path):
    assert Scorer(tmp_path).rates(["今天天气很好。"], ["今天 天汽很好"], ["zh"])[0] == pytest.approx(1 / 6, abs=1e-4)
