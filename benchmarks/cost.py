"""What a build takes of time, memory and disk, watched from outside. Its arguments go to `olivepress build`."""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil


def bytes_in(*folders: Path) -> int:
    """A file with two names counts once."""
    sizes = {}
    for path in (path for folder in folders for path in folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            stat = path.lstat()
            sizes[stat.st_ino] = stat.st_size
    return sum(sizes.values())


def build_cost(cache: Path, output: Path, *arguments: object) -> dict[str, float]:
    """Memory counts mapped files and child processes. Disk is the cache and the bundle, without the download."""
    command = [sys.executable, "-m", "olivepress", "build", *map(str, arguments), "--output", str(output)]
    output.parent.mkdir(parents=True, exist_ok=True)
    unrelated = bytes_in(cache, output.parent) - bytes_in(cache, output)
    start = measured = time.perf_counter()
    memory = disk = 0
    with psutil.Popen(command, env=os.environ | {"OLIVEPRESS_CACHE": str(cache)}) as build:
        while build.poll() is None:
            with contextlib.suppress(psutil.Error):
                memory = max(memory, sum(process.memory_info().rss for process in [build, *build.children()]))
            if time.perf_counter() > measured + 2:
                disk = max(disk, bytes_in(cache, output.parent) - unrelated)
                measured = time.perf_counter()
            time.sleep(0.25)
    if build.returncode:
        sys.exit(build.returncode)
    sizes = {"peak GB": memory, "disk GB": disk, "cache GB": bytes_in(cache)}
    return {"build s": round(time.perf_counter() - start)} | {
        name: round(size / 1e9, 1) for name, size in sizes.items()
    }


def first_build_cost(output: Path, *arguments: object) -> dict[str, float]:
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as cache:
        return build_cost(Path(cache), output, *arguments)


if __name__ == "__main__":
    print(first_build_cost(Path(__file__).parent / "work" / "cost" / "bundle", *sys.argv[1:]))
