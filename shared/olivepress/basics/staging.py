"""Replace a folder whole or not at all.

The new folder is written beside the old one, and the two are swapped. A mount point cannot be swapped, nor can a folder
whose parent is read-only. There the new files are written inside it, and moved up once the old ones are gone.
"""

import contextlib
import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from olivepress.basics import locks
from olivepress.basics.files import empty_folder, files_in, flush_to_disk, writing_to

_CURRENT_DIRECTORY = -100
_EXCHANGE = 2
_ROLES = ("lock", "staging", "incoming", "previous")


def is_staging(name: str) -> bool:
    return name in (f".olivepress-{role}" for role in _ROLES)


@dataclass
class Destination:
    folder: Path
    is_in_place: bool

    def _path(self, role: str) -> Path:
        if self.is_in_place:
            return self.folder / f".olivepress-{role}"
        return self.folder.with_name(f".{self.folder.name}.olivepress-{role}")

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """An empty folder that takes the destination's place if the block succeeds."""
        try:
            with writing_to(self.folder):
                stage = empty_folder(self._path("staging"))
            if self.folder.exists():
                _copy_access(self.folder, stage)
            yield stage
            with writing_to(self.folder):
                for path in files_in(stage).values():
                    flush_to_disk(path)
            self._commit(stage)
        finally:
            self._recover()

    def _commit(self, stage: Path) -> None:
        if self.is_in_place:
            _move_contents(self.folder, empty_folder(self._path("previous")), graphs_first=True)
            stage.rename(self._path("incoming"))
        elif not self.folder.exists():
            stage.rename(self.folder)
        elif not _exchange(stage, self.folder):
            self.folder.rename(self._path("previous"))
            stage.rename(self.folder)

    def _recover(self) -> None:
        """Finish a commit or undo it, also that of a killed process."""
        incoming = self._path("incoming")
        previous = self._path("previous")
        if incoming.exists():
            _move_contents(incoming, self.folder, graphs_first=False)
        elif previous.exists() and self.is_in_place:
            _move_contents(previous, self.folder, graphs_first=False)
        elif previous.exists() and not self.folder.exists():
            previous.rename(self.folder)
        for leftover in (previous, incoming, self._path("staging")):
            shutil.rmtree(leftover, ignore_errors=True)


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Destination]:
    """One process at a time. The lock lies with the folder, so it holds between users, caches and containers."""
    destination = Destination(folder, folder.is_dir() and not _can_swap(folder))
    lock_file = destination._path("lock")
    with locks.exclusive(lock_file, folder):
        try:
            destination._recover()
            yield destination
        finally:
            with contextlib.suppress(OSError):
                lock_file.unlink()


def _can_swap(folder: Path) -> bool:
    """Only a rename shows a bind mount, which may be of its parent's own file system."""
    name = f".olivepress-{uuid.uuid4().hex}"
    try:
        # Linux compares the mounts before it looks for the file.
        (folder.parent / name).rename(folder / name)
    except FileNotFoundError:
        return os.access(folder.parent, os.W_OK) and not folder.is_mount()
    except OSError:
        pass
    return False


def _copy_access(old: Path, new: Path) -> None:
    if hasattr(os, "chown"):
        for owner in (-1, old.stat().st_uid):
            with contextlib.suppress(PermissionError):
                os.chown(new, owner, old.stat().st_gid)
    shutil.copystat(old, new)


def _move_contents(source: Path, target: Path, graphs_first: bool) -> None:
    """Graphs leave first and arrive last, so that a folder which lacks a file does not load."""
    paths = [path for path in source.iterdir() if not is_staging(path.name)]
    for path in sorted(paths, key=lambda path: path.is_dir() or path.suffix == ".onnx", reverse=graphs_first):
        path.rename(target / path.name)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    if os.name != "posix":
        return False
    library = ctypes.CDLL(None)
    names = os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        return bool(library.renamex_np(*names, _EXCHANGE) == 0)
    if not hasattr(library, "renameat2"):
        return False
    return bool(library.renameat2(_CURRENT_DIRECTORY, names[0], _CURRENT_DIRECTORY, names[1], _EXCHANGE) == 0)
