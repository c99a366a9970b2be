"""Ministral-3-3B at full size, with random weights: the build's time and memory, and the bundle's speed."""

import argparse
import sys
import time
from pathlib import Path

import torch
import transformers

import olivepress
from olivepress.tasks.vision.pictures import picture

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cost import first_build_cost
from random_weights import save_random

from tiny_ministral import FULL, ministral_config, save_processors

WORK = Path(__file__).parent / "work" / "ministral"


def build(checkpoint: Path, bundle: Path) -> None:
    if not checkpoint.exists():
        config = ministral_config(FULL)
        with torch.device("meta"):
            model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        print(f"{model.num_parameters():,} parameters")
        save_random(model, checkpoint)
        save_processors(checkpoint, config)
        del model
    print(first_build_cost(bundle, "ministral", "--model", checkpoint, "--effort", "quick"))


def time_replies(bundle: Path, size: tuple[int, int]) -> None:
    picture(0, size).save(path := WORK / "picture.png")
    chat = olivepress.chat(bundle, max_new_tokens=33, temperature=0)
    start, moments = time.perf_counter(), []
    for _ in chat.stream("Describe this image.", [path]):
        moments.append(time.perf_counter())
    rate = (chat.last["new_tokens"] - 1) / (moments[-1] - moments[0])
    print(
        f"{size}: {chat.last['prompt_tokens']} tokens, first after {moments[0] - start:.1f} s, then {rate:.1f} a second"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-build", action="store_true")
    if not parser.parse_args().skip_build:
        build(WORK / "random-3b", WORK / "bundle")
    for size in ((512, 512), (1024, 768)):
        time_replies(WORK / "bundle", size)
