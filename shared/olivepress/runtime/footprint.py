"""The time and memory that loading a bundle takes, measured in a fresh process."""

import importlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from olivepress.runtime.any_bundle import open_bundle


def measure(bundle: Path, provider: str, threads: int) -> dict[str, float]:
    command = [sys.executable, "-m", __name__, str(bundle), provider, str(threads)]
    return dict(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]))


def _load(bundle: str, provider: str, threads: str) -> dict[str, float]:
    # Loading the runtimes is no part of loading a bundle.
    importlib.import_module("olivepress.runtime.listeners")
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    _model = open_bundle(Path(bundle), provider, int(threads))
    return {
        "load_seconds": round(time.perf_counter() - start, 2),
        "loaded_megabytes": round((psutil.Process().memory_info().rss - before) / 1e6),
    }


if __name__ == "__main__":
    print(json.dumps(_load(*sys.argv[1:])))
