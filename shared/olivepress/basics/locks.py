"""Locks between processes. The system drops a lock when its holder dies."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from olivepress.basics.progress import say


@contextlib.contextmanager
def exclusive(lock_file: Path, resource: Path) -> Iterator[None]:
    """One process at a time, whichever user runs it."""
    lock = filelock.FileLock(lock_file, mode=0o666)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        say(f"Waiting for another command that uses {resource}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def is_held(lock_file: Path) -> bool:
    try:
        with filelock.FileLock(lock_file, blocking=False):
            return False
    except filelock.Timeout:
        return True
