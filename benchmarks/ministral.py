"""Ministral-3-3B at full size, with random weights: the build's time and memory, and the bundle's speed."""

import argparse
import shutil
import sys
import time
from pathlib import Path

import psutil
import torch
import transformers

import olivepress
from olivepress.tasks.vision.pictures import picture

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from memory import save_random, timed_build

from tiny_ministral import FULL, ministral_config, save_processors

WORK = Path(__file__).parent / "work" / "ministral"
NEEDED_DISK, NEEDED_MEMORY = 50e9, 14e9


def build(checkpoint: Path, bundle: Path) -> None:
    WORK.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(WORK).free < NEEDED_DISK or psutil.virtual_memory().available < NEEDED_MEMORY:
        sys.exit(f"This needs {NEEDED_DISK / 1e9:.0f} GB of disk and {NEEDED_MEMORY / 1e9:.0f} GB of memory.")
    if not checkpoint.exists():
        config = ministral_config(FULL)
        with torch.device("meta"):
            model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        print(f"{model.num_parameters():,} parameters")
        save_random(model, checkpoint)
        save_processors(checkpoint, config)
        del model
    timed_build("ministral", "--model", checkpoint, "--effort", "quick", "--output", bundle)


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
