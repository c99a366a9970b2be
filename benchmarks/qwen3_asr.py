"""Qwen3-ASR-0.6B at full size, with random weights: the build's time and memory, and the bundle's speed."""

import argparse
import sys
import time
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cost import first_build_cost
from random_weights import save_random

from olivepress.families.qwen3_asr.model import QwenModel
from olivepress.runtime import providers
from olivepress.tasks.speech import audio
from tiny_qwen3_asr import FULL, qwen_config, save_tokenizer

WORK = Path(__file__).parent / "work" / "qwen3_asr"
# Random weights never stop, so they are made to write what English speech would: 160 words a minute.
TOKENS_PER_SECOND, LANGUAGE_TOKENS = 3.5, 3


def build(checkpoint: Path, bundle: Path, effort: str) -> None:
    if not checkpoint.exists():
        with torch.device("meta"):
            model = transformers.Qwen3ASRForConditionalGeneration._from_config(qwen_config(FULL), dtype=torch.bfloat16)
        save_random(model, checkpoint)
        save_tokenizer(checkpoint, FULL)
    print(first_build_cost(bundle, "qwen3_asr", "--model", checkpoint, "--effort", effort))


def rate(model: QwenModel, seconds: int) -> float:
    start, steps = time.perf_counter(), model.steps([torch.randn(seconds * audio.RATE).numpy() / 10])
    next(steps)
    for _ in range(LANGUAGE_TOKENS + round(TOKENS_PER_SECOND * seconds)):
        steps.send([100])
    return seconds / (time.perf_counter() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-build", action="store_true")
    parser.add_argument("--effort", default="standard")
    if not (arguments := parser.parse_args()).skip_build:
        build(WORK / "random", WORK / "bundle", arguments.effort)
    listener = QwenModel(WORK / "bundle", providers.load_best(WORK / "bundle", "cpu", None))
    for length in (3, 10, 30):
        print(f"{length} s: {sorted(rate(listener, length) for _ in range(3))[1]:.1f} s of audio a second")
