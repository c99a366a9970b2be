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
from olivepress.interfaces import registry


def measure(bundle: Path, provider: str, threads: int) -> dict[str, float]:
    """The peak is watched from outside: the system's own figure would include the memory of this process."""
    command = [sys.executable, "-m", __name__, str(bundle), provider, str(threads), str(registry.RECIPE.get() or "")]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            time.sleep(0.01)
            with contextlib.suppress(psutil.Error):
                peak = max(peak, child.memory_info().rss)
        if child.returncode:
            raise OlivepressError(f"{bundle} does not run in a process of its own (exit status {child.returncode}).")
        return dict(json.loads(child.stdout.read().splitlines()[-1])) | {"peak_megabytes": round(peak / 1e6)}


def _use(bundle: Path, provider: str, threads: int) -> dict[str, float]:
    # Loading the runtime is no part of loading a bundle.
    importlib.import_module("olivepress.runtime.sessions" if plain.is_plain(bundle) else "olivepress.runtime.providers")
    family = registry.family_of_bundle(bundle)
    before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    model = family.open(bundle, provider, threads)
    seconds = time.perf_counter() - start
    loaded = psutil.Process().memory_info().rss - before
    family.task.exercise(model)
    return {"load_seconds": round(seconds, 2), "loaded_megabytes": round(loaded / 1e6)}


if __name__ == "__main__":
    with registry.recipe_in_use(Path(sys.argv[4]) if sys.argv[4] else None):
        print(json.dumps(_use(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))))
