"""The folders under `work` in the cache: making them, keeping them while they are used, and removing them.

An entry's lock file is the record that we made it. Whatever else lies in the cache's folder is left alone.
"""

import atexit
import contextlib
import functools
import math
import os
import pickle
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from olivepress.basics import locks
from olivepress.basics.errors import UsageError
from olivepress.basics.files import cache_root, key_of, writing_to

_DAYS_KEPT = 14
_GIGABYTES_KEPT = 20
_LIMIT_VARIABLE = "OLIVEPRESS_CACHE_GB"
_ENTRY_NAME = re.compile(r"([a-z-]+-)?[0-9a-f]{24}")
_THIS_PROCESS = uuid.uuid4().hex


def _folder_of(kind: str, key: str) -> Path:
    return cache_root() / "work" / f"{kind}-{key}"


def _lock_file(folder: Path) -> Path:
    return cache_root() / "locks" / key_of(str(folder.resolve()))


@functools.cache
def _keep_until_exit(lock_file: Path) -> None:
    """A command goes on reading an entry after it has let others in."""
    pin = filelock.FileLock(lock_file.with_suffix(f".{_THIS_PROCESS}"), thread_local=False)
    pin.acquire()
    atexit.register(Path(pin.lock_file).unlink, missing_ok=True)
    atexit.register(pin.release)


@contextlib.contextmanager
def entry(kind: str, key: str) -> Iterator[Path]:
    """A folder for this process alone while the block lasts. Other users cannot read it."""
    folder = _folder_of(kind, key)
    with locks.exclusive(_lock_file(folder), folder):
        if kind != "scratch":
            _keep_until_exit(_lock_file(folder))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.utime(folder)
        yield folder


def made_once(kind: str, key: str, make: Callable[[Path], object]) -> Path:
    """The folder that `make` filled, now or in an earlier command."""
    with entry(kind, key) as folder, writing_to(folder):
        if not (folder / "whole").exists():
            shutil.rmtree(folder / "partial", ignore_errors=True)
            (folder / "partial").mkdir()
            make(folder / "partial")
            (folder / "partial").rename(folder / "whole")
    return folder / "whole"


def remembered[Result](kind: str, key: str, compute: Callable[[], Result]) -> Result:
    """`key` must cover our code, since the result is pickled."""

    def write(folder: Path) -> None:
        (folder / "result").write_bytes(pickle.dumps(compute()))

    result: Result = pickle.loads((made_once(kind, key, write) / "result").read_bytes())
    return result


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """In the cache, since the system's folder for such files may be held in memory."""
    with entry("scratch", key_of(uuid.uuid4().hex)) as folder:
        try:
            with writing_to(folder):
                yield folder
        finally:
            remove(folder)


def remove(folder: Path) -> None:
    """An entry whose lock the caller holds."""
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        with contextlib.suppress(OSError):
            _lock_file(folder).unlink()


def _size(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        # Another command may be at work in it.
        with contextlib.suppress(FileNotFoundError):
            size += 0 if path.is_dir() else path.lstat().st_size
    return size


def size_of_entry(kind: str, key: str) -> int:
    return _size(_folder_of(kind, key))


def size_limit() -> float:
    given = os.environ.get(_LIMIT_VARIABLE) or str(_GIGABYTES_KEPT)
    if not re.fullmatch(r"\s*\d+(\.\d*)?\s*", given):
        raise UsageError(f"{_LIMIT_VARIABLE} is {given!r}. It takes a number of gigabytes, such as 20 or 2.5.")
    return float(given) * 1e9


def trim() -> None:
    """To the cache's limit. Only between jobs, since it may remove what this process has used."""
    remove_unused(limit=size_limit())


def remove_unused(days: float = _DAYS_KEPT, limit: float = math.inf) -> int:
    """Those unused for so long, and then those used longest ago until the rest fit. Returns the bytes freed.

    What another command uses now stays.
    """
    last_used = {}
    for folder in (cache_root() / "work").glob("*/"):
        if not folder.is_symlink() and _ENTRY_NAME.fullmatch(folder.name) and _lock_file(folder).exists():
            with contextlib.suppress(FileNotFoundError):
                last_used[folder] = folder.stat().st_mtime
    sizes = {folder: _size(folder) for folder in last_used}
    freed = 0
    for folder in sorted(last_used, key=last_used.__getitem__):
        lock_file = _lock_file(folder)
        # Scratch that nobody holds was left by a killed command, and may hold samples.
        is_old = folder.name.startswith("scratch-") or time.time() - last_used[folder] >= days * 86400
        if not is_old and sum(sizes.values()) - freed <= limit:
            continue
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(lock_file, blocking=False):
            pins = [pin for pin in lock_file.parent.glob(f"{lock_file.name}.*") if pin.suffix != f".{_THIS_PROCESS}"]
            if not any(map(locks.is_held, pins)):
                freed += sizes[folder]
                for pin in pins:
                    pin.unlink(missing_ok=True)
                remove(folder)
    return freed
