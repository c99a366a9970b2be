"""What a build says of its needs, and what it leaves in the cache."""

import io as streams
import os
import re
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch

import olivepress
from conftest import copy_recipe, editing
from olivepress import OlivepressError, UsageError
from olivepress.basics import cache, memory, progress
from olivepress.basics.course import Course
from olivepress.basics.files import key_of
from olivepress.checks import reference
from olivepress.commands import forecast
from olivepress.quantize.program import Program
from olivepress.runtime import processors
from olivepress.workflow import upstream
from tiny import save_checkpoint


@pytest.mark.parametrize("lacking", ["memory", "disk"])
def test_a_build_without_room_is_refused_before_the_export(lacking, checkpoint, empty_cache, tmp_path, monkeypatch):
    if lacking == "memory":
        monkeypatch.setattr(memory, "limit", lambda: 0.5e9)
        monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0.5e9))
        monkeypatch.setattr(forecast, "count_weights", lambda _: 0.2e9)
    with pytest.raises(OlivepressError, match=rf"needs about [\d.]+ GB of {lacking}.* (is|has) 0.5"):
        olivepress.build("llm", model=checkpoint(), output=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert not list(empty_cache.rglob("*.onnx"))


def test_a_deep_model_leaves_no_large_copy_and_its_statistics_are_found_again(
    empty_cache, tmp_path, monkeypatch, capfd
):
    monkeypatch.setattr(upstream, "LARGEST_KEPT", 1000)
    model = save_checkpoint(tmp_path / "model", num_hidden_layers=6)
    recipe = copy_recipe(tmp_path / "recipe", headroom=0.4)
    made = olivepress.build(recipe, model=model, output=tmp_path / "out")
    assert re.search(r"about \d+ min, [\d.]+ GB of memory and [\d.]+ GB of disk", capfd.readouterr().err)
    assert sum("in the first 4 of 6 layers" in check.detail for check in made.manifest.checks) == 2
    assert not list(empty_cache.rglob("*.onnx.data"))

    monkeypatch.setattr(Program, "backward", None)
    monkeypatch.setattr(reference, "greedy_replies", None)
    size = 1.2 * made.manifest.figures["megabytes"]
    larger = olivepress.build(recipe, model=model, output=tmp_path / "larger", max_size=size)
    assert larger.manifest.figures["kl"] < made.manifest.figures["kl"]


def test_weights_are_not_halved_where_nothing_rounds_them(tmp_path):
    recipe = copy_recipe(tmp_path / "recipe")
    with editing(recipe / "cpu_and_mobile/text.json") as config:
        del config["passes"]["quantize"]
    model = save_checkpoint(tmp_path / "model", num_hidden_layers=6)
    checks = olivepress.build(recipe, model=model, output=tmp_path / "out").manifest.checks
    gaps = [float(gap) for check in checks for gap in re.findall(r"up to (\S+) of their spread", check.detail)]
    assert len(gaps) == 4
    # float16 weights would be off by 1e-3.
    assert max(gaps) < 1e-4
    assert not any("in the first" in check.detail for check in checks)


def test_calibration_goes_on_with_the_cpu_where_the_gpu_fails(
    recipe, checkpoint, built, empty_cache, tmp_path, monkeypatch, capfd
):
    """PyTorch's meta device lacks every operator that needs data."""
    monkeypatch.setattr(processors, "heavy_device", lambda: torch.device("meta"))
    made = olivepress.build(recipe, model=checkpoint(), output=tmp_path / "out")
    assert "Going on with the CPU, because meta failed" in capfd.readouterr().err.partition("Preparing the graph")[2]
    assert made.manifest.files["model.onnx.data"] == built.manifest.files["model.onnx.data"]


def test_the_cache_drops_what_was_used_longest_ago(empty_cache, monkeypatch):
    def use(number):
        return cache.made_once("export", key_of(number), lambda folder: (folder / "graph").write_bytes(bytes(10**6)))

    entries = [use(number).parent for number in range(4)]
    for age, entry in zip((400, 300, 200, 100), entries, strict=True):
        os.utime(entry, (entry.stat().st_mtime - age,) * 2)
    use(0)
    cache.trim()
    assert all(entry.exists() for entry in entries)
    monkeypatch.setenv("OLIVEPRESS_CACHE_GB", "0.0025")
    cache.trim()
    assert [entry.exists() for entry in entries] == [True, False, False, True]


@pytest.mark.parametrize("limit", ["20GB", "-1", "2,5", "nan"])
def test_an_unclear_limit_is_refused_before_the_build(limit, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("OLIVEPRESS_CACHE_GB", limit)
    with pytest.raises(UsageError, match="OLIVEPRESS_CACHE_GB"):
        olivepress.build("llm", model=checkpoint(), output=tmp_path / "out")


def test_the_time_left_follows_the_pace_and_leaves_out_cached_phases():
    clock = SimpleNamespace(now=0)
    course = Course([("export", 60), ("measure", 600), ("round", 100), ("check", 50)], lambda: clock.now)
    course.begin("export")
    assert course.seconds_left() == 810
    clock.now = 180
    assert course.seconds_left() == 750
    course.begin("round")
    assert course.seconds_left() == 300
    course.title = "Rounding"
    assert str(course) == " 37% [03:00, 05:00 left] Rounding"


def test_a_terminal_gets_one_line_for_all_steps(monkeypatch):
    class Terminal(streams.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "_consoles", [terminal := Terminal()])
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_FRAMES", 0.001)
    with progress.following(Course([("all", 60)])):
        for title in ("Measuring", "Rounding"):
            for _ in progress.track([0], title):
                while f"left] {title}" not in terminal.getvalue():
                    pass
        progress.say("A warning")
    assert terminal.getvalue().count("\n") == 1
    assert "\rA warning\n" in terminal.getvalue()
