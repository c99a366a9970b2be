"""The time and memory that a bundle takes, measured in a fresh process."""

import contextlib
import importlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from olivepress.basics.errors import OlivepressError
from olivepress.bundle import plain
from olivepress.runtime.any_bundle import open_bundle

_CLIP_SECONDS, _CLIP_TOKENS = 10, 8


def measure(bundle: Path, provider: str, threads: int) -> dict[str, float]:
    """The peak is watched from outside: the system's own figure would include the memory of this process."""
    command, peak = [sys.executable, "-m", __name__, str(bundle), provider, str(threads)], 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            time.sleep(0.01)
            with contextlib.suppress(psutil.Error):
                peak = max(peak, child.memory_info().rss)
        if child.returncode:
            raise OlivepressError(f"{bundle} does not run in a process of its own (exit status {child.returncode}).")
        return dict(json.loads(child.stdout.read().splitlines()[-1])) | {"peak_megabytes": round(peak / 1e6)}


def _use(bundle: Path, provider: str, threads: int) -> dict[str, float]:
    import numpy as np

    # Loading the runtime is no part of loading a bundle.
    importlib.import_module("olivepress.runtime.sessions" if plain.is_plain(bundle) else "olivepress.runtime.providers")
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    model = open_bundle(bundle, provider, threads)
    seconds, loaded = time.perf_counter() - start, psutil.Process().memory_info().rss - before
    if (task := plain.task_of(bundle)) == "speech":
        next(
            steps := model.steps(
                [np.random.default_rng(0).uniform(-0.1, 0.1, _CLIP_SECONDS * 16000).astype(np.float32)]
            )
        )
        for _ in range(_CLIP_TOKENS):
            steps.send([100])
    else:
        model.rate() if task == "image" else model.token_rates()
    return {"load_seconds": round(seconds, 2), "loaded_megabytes": round(loaded / 1e6)}


if __name__ == "__main__":
    print(json.dumps(_use(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))))
