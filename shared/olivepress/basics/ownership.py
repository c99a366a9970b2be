"""The one rule for users' folders and repositories: we remove or replace only what a record shows we wrote, unchanged.

A record maps names to SHA-256 digests. A bundle's is in its manifest, and that of any other output is in the cache.
"""

import contextlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from olivepress.basics import files
from olivepress.basics.errors import UsageError
from olivepress.basics.progress import say
from olivepress.basics.staging import is_staging

Record = Mapping[str, str]
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def not_ours(names: Iterable[str], record: Record, digest_of: Callable[[str], str | None]) -> dict[str, str]:
    """The reason for each."""
    return {
        name: "was changed after olivepress wrote it" if name in record else "olivepress did not make"
        for name in names
        if name not in record or digest_of(name) != record[name]
    }


def _digest(path: Path) -> str | None:
    """We never write a link."""
    return files.file_digest(path) if path.is_file(follow_symlinks=False) else None


def require_replaceable(folder: Path, record: Record, flag: str) -> None:
    """`flag` is the one that names the folder."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"The output {folder} is a file, not a folder.")
    if Path.cwd().is_relative_to(folder):
        raise UsageError(f"The output {folder} is replaced whole, so it cannot hold the working directory.")
    for parent, subfolders, names in folder.walk():
        subfolders[:] = sorted(name for name in subfolders if not is_staging(name))
        found = [
            (parent / name).relative_to(folder).as_posix()
            for name in sorted(names)
            if name not in _DESKTOP_LITTER and not is_staging(name)
        ]
        for name, reason in not_ours(found, record, lambda name: _digest(folder / name)).items():
            raise UsageError(f"{folder} holds {name}, which {reason}. Move or delete it, or choose another {flag}.")


def _record_file(path: Path) -> Path:
    return files.cache_root() / "records" / f"{files.key_of(str(path.parent.resolve()), path.name)}.json"


def recorded(path: Path) -> Record:
    """What we last wrote at this path."""
    return files.read_json(_record_file(path)) if _record_file(path).exists() else {}


def remember(path: Path, record: Record) -> None:
    with files.writing_to(files.cache_root()), files.atomic_file(_record_file(path)) as new:
        files.write_json(new, record)


@contextlib.contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """A path to write a result to. A file that is in the way, and not ours, is kept under another name."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder, so it cannot be written to.")
    with files.writing_to(path.parent), files.atomic_file(path) as new:
        yield new
        files.flush_to_disk(new)
        digest = files.file_digest(new)
        if path.exists():
            shutil.copymode(path, new)
        is_theirs = not_ours([path.name], recorded(path), lambda _: _digest(path)) and _digest(path) != digest
        if path.exists(follow_symlinks=False) and is_theirs:
            names = (path.with_stem(f"{path.stem}.kept-{number}") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists(follow_symlinks=False)))
            say(f"{path} was not as olivepress wrote it, so it is kept as {kept.name}")
    remember(path, {path.name: digest})


def write_output(path: Path, text: str) -> None:
    with output_file(path) as new:
        files.write_text(new, text)


def copy_outputs(source: Path, folder: Path) -> None:
    """Weights first, so that a graph never names a file that is not there."""
    for path in sorted(source.iterdir(), reverse=True):
        with output_file(folder / path.name) as new:
            shutil.copyfile(path, new)
