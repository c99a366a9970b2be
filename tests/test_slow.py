"""Real models at default effort."""

import pytest

import olivepress

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("recipe", "megabytes", "kl"), [("llm", 86.5, 0.085), ("gpt2", 100, 0.05), ("whisper", 44, 0.01)]
)
def test_the_default_builds(recipe, megabytes, kl, tmp_path):
    figures = olivepress.build(recipe, output=tmp_path / "out").manifest.figures
    assert figures["megabytes"] <= megabytes
    assert figures["kl"] <= kl


@pytest.mark.parametrize("size", ["base", "small"])
def test_larger_whispers_need_no_retuning(size, tmp_path):
    made = olivepress.build("whisper", model=f"openai/whisper-{size}", output=tmp_path / "out").manifest
    assert made.figures["kl"] <= 0.01 and made.steps["ThinPadding"]["applied"]
