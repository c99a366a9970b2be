"""Accuracy on questions, against transformers used directly."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import olivepress
from conftest import cli, snapshot
from faults import after_output
from olivepress import CheckFailed, OlivepressError, UsageError
from olivepress.checks.accuracy import accuracy_figures
from olivepress.tasks.text import calibration
from olivepress.tasks.text.questions import holds, parse_question, starts_with
from olivepress.tasks.text.samples import read_samples

CHOICES = ["module", "the input", "hidden state", "a"]


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
    return path


@pytest.fixture(scope="module")
@torch.no_grad()
def rows(checkpoint):
    """The source gets the first 16 right, and the last 4 wrong."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint())
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint())

    def chance(ids, choice):
        whole = ids + tokenizer.encode(choice, add_special_tokens=False)
        labels = [-100] * len(ids) + whole[len(ids) :]
        return -model(torch.tensor([whole]), labels=torch.tensor([labels])).loss * (len(whole) - len(ids))

    made = []
    for number in range(8):
        chat = [{"role": "user", "content": f"Which of {number}?"}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        made.append({"messages": chat, "choices": CHOICES, "answer": max(CHOICES, key=lambda own: chance(ids, own))})
    for number in range(4):
        ids = tokenizer.encode(prompt := f"Layer {number} takes")
        best = max(range(4), key=lambda place: chance(ids, f" {CHOICES[place]}"))
        made.append({"Prompt": prompt, "choices": CHOICES, "answer": "ABCD"[best] if number % 2 and best else best})
    for number in range(1000):
        ids = torch.tensor([tokenizer.encode(prompt := f"Step {number}:")])
        reply = tokenizer.decode(model.generate(ids, max_new_tokens=3, do_sample=False)[0, ids.shape[1] :]).split()
        if len(reply) > 1 and reply[0].isascii() and reply[0].isalpha():
            made.append({"prompt": prompt, "answer": reply[0]})
        if len(made) == 16:
            break
    return made + [{"prompt": f"Case {number} is", "answer": "aubergine"} for number in range(4)]


def test_an_exact_bundle_answers_as_transformers_does(rows, exported, checkpoint, tmp_path):
    verdict = olivepress.verify(exported(), checkpoint(), write_rows(tmp_path / "rows.jsonl", rows), max_drop=0)
    assert verdict.passed and verdict.flips == []
    assert [verdict.figures[name] for name in ("answers", "accuracy", "source_accuracy")] == [20, 0.8, 0.8]


def test_lost_answers_are_listed_and_fail_max_drop(rows, exported, checkpoint, tmp_path):
    bundle = shutil.copytree(exported(), tmp_path / "bundle")
    after_output("Mul", -1)(bundle)
    samples = write_rows(tmp_path / "rows.jsonl", rows[12:])
    result = cli("verify", bundle, "--model", checkpoint(), "--samples", samples, "--max-drop", 49)
    assert result.returncode == 1
    assert "FAILED accuracy: 0.0% right (source: 50.0%) of 8; 4 lost, 0 gained" in result.stdout
    assert f"lost      {rows[12]['prompt']!r} wants {rows[12]['answer']!r}" in result.stdout


def test_a_build_scores_only_what_it_did_not_calibrate_on(recipe, checkpoint, tmp_path, monkeypatch):
    secret = [{"prompt": f"Secret number {number} is", "answer": number} for number in range(200)]
    samples = write_rows(tmp_path / "rows.jsonl", secret)
    calibrated = []
    cut = calibration.cut_samples
    monkeypatch.setattr(calibration, "cut_samples", lambda texts, size: calibrated.extend(texts) or cut(texts, size))
    made = olivepress.build(recipe, model=checkpoint(), output=tmp_path / "out", samples=samples, max_drop=5)
    scored = made.manifest.figures["answers"]
    assert (
        70 < scored < 130 and scored + len({text for text in map(str, calibrated) if text.startswith("Secret")}) == 200
    )
    assert "accuracy" in [check.name for check in made.manifest.checks]
    assert not any(b"Secret" in content for content in snapshot(made.path).values())
    shuffled = write_rows(tmp_path / "shuffled.jsonl", secret[::-1])
    assert olivepress.verify(made.path, checkpoint(), shuffled).figures["answers"] == scored


@pytest.mark.slow
def test_a_build_that_drops_too_much_is_discarded(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with pytest.raises(CheckFailed, match=r"accuracy: .* lost"):
        olivepress.build("llm", model=model, output=tmp_path / "out", effort="quick", max_size=73, max_kl=9, max_drop=0)
    assert not (tmp_path / "out").exists()


def test_bench_shows_quality_beside_speed(rows, built, exported, checkpoint, tmp_path):
    samples = write_rows(tmp_path / "rows.jsonl", rows)
    exact, rounded = olivepress.bench(exported(), built.path, rounds=1, model=checkpoint(), samples=samples)
    assert exact["kl"] == 0 and rounded["kl"] == pytest.approx(built.manifest.figures["kl"], rel=0.05)
    assert exact["accuracy"] == exact["source_accuracy"] == rounded["source_accuracy"] == 0.8
    with pytest.raises(UsageError, match="--model"):
        olivepress.bench(built.path, samples=samples)


def test_the_report_opens_with_a_verdict(built, checkpoint):
    share = built.manifest.figures["megabytes"] * 1e6 / (checkpoint() / "model.safetensors").stat().st_size
    opening = (built.path / "report.html").read_text("utf-8").split('class="figures"')[0]
    assert built.manifest.figures["megabytes"] / built.manifest.figures["source_megabytes"] == pytest.approx(
        share, 0.02
    )
    assert "of the source&#39;s" in opening and "On 48 built-in questions" in opening


@pytest.mark.parametrize(("answers", "lost", "gained"), [(64, 0.15, 0.05), (20, 0.1, 0), (600, 0.02, 0.02)])
def test_the_interval_holds_the_true_change_19_times_in_20(answers, lost, gained):
    draws = np.random.default_rng(0).random((1000, answers))
    intervals = (accuracy_figures(row >= lost, row < 1 - gained)["accuracy_interval"] for row in draws)
    assert 0.93 <= np.mean([low <= gained - lost <= high for low, high in intervals]) <= 0.999


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (" 83\n12", " 83", True),
        (" 835", "83", False),
        (" 83.5", "83", False),
        (" 83.", "83", True),
        (" abc", "ABC", False),
    ],
)
def test_plain_text_must_go_on_with_the_answer(reply, answer, right):
    assert starts_with(reply, answer) is right


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("It is a **Red bus**.", "red bus", True),
        ("13", "3", False),
        ("B) a cat", "a", False),
        ("B) a cat", "b", True),
        ("首都是北京。", "北京", True),
    ],
)
def test_a_reply_must_hold_the_answer(reply, answer, right):
    assert holds(reply, answer) is right


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": " ", "answer": "x"}, "prompt is empty"),
        ({"prompt": "Q", "answer": ""}, "must be a string or a number"),
        ({"prompt": "Q", "answer": ["x"]}, "must be a string or a number"),
        ({"prompt": "Q", "choices": "ab"}, "must be a list"),
        ({"prompt": "Q", "choices": ["x", "y"], "answer": "z"}, "none of the choices"),
        ({"prompt": "Q", "choices": ["1", "2"], "answer": 1}, "may be '1' or '2'"),
        ({"messages": [{"role": "assistant", "content": "x"}], "answer": "x"}, "last message"),
        ({"answer": "x"}, "needs either"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(row, problem, tmp_path):
    with pytest.raises(OlivepressError, match=f"line 2: .*{problem}"):
        read_samples(write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "answer": 1}, row]))


@pytest.mark.parametrize("answer", ["Pear", " pear", "b", 1])
def test_a_choice_is_named_by_text_letter_or_place(answer):
    assert parse_question({"prompt": "Q", "choices": ["Fig", "Pear"], "answer": answer}).answer == "Pear"


def test_requests_that_cannot_be_scored(built, checkpoint, tmp_path):
    with pytest.raises(OlivepressError, match="the model has 512"):
        olivepress.verify(
            built.path, checkpoint(), write_rows(tmp_path / "a.jsonl", [{"prompt": "é" * 600, "answer": 1}])
        )
    with pytest.raises(UsageError, match="--max-drop"):
        olivepress.verify(built.path, checkpoint(), max_drop=float("nan"))
