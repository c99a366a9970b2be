"""Replace a folder whole or not at all."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock

from olivepress.basics.files import cache_root, empty_folder, key_of
from olivepress.basics.progress import say

_CURRENT_DIRECTORY, _EXCHANGE = -100, 2


@contextlib.contextmanager
def exclusive(resource: Path, wait: bool = True) -> Iterator[None]:
    """One process at a time. The system drops the lock when its holder dies."""
    locks = cache_root() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(locks / key_of(str(resource.resolve())))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if not wait:
            raise
        say(f"Waiting for another build that uses {resource}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _sibling(target: Path, role: str) -> Path:
    return target.with_name(f".{target.name}.olivepress-{role}")


def recover(target: Path) -> None:
    """Clear up after a killed process. Call this while holding `exclusive(target)`."""
    previous = _sibling(target, "previous")
    if previous.exists() and not target.exists():
        previous.rename(target)
    for leftover in (previous, _sibling(target, "staging")):
        shutil.rmtree(leftover, ignore_errors=True)


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """An empty folder that takes the target's place if the block succeeds."""
    stage = empty_folder(_sibling(target, "staging"))
    try:
        yield stage
        for path in filter(Path.is_file, stage.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if not target.exists():
            stage.rename(target)
        elif not _exchange(stage, target):
            target.rename(_sibling(target, "previous"))
            stage.rename(target)
    finally:
        recover(target)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    library = ctypes.CDLL(None) if os.name == "posix" else None
    first, second = os.fsencode(a), os.fsencode(b)
    if library is not None and sys.platform == "darwin":
        return bool(library.renamex_np(first, second, _EXCHANGE) == 0)
    if library is not None and hasattr(library, "renameat2"):
        return bool(library.renameat2(_CURRENT_DIRECTORY, first, _CURRENT_DIRECTORY, second, _EXCHANGE) == 0)
    return False
