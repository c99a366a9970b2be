"""Reading, hashing and copying files."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from olivepress.basics.errors import OlivepressError


def cache_root() -> Path:
    return Path(os.environ.get("OLIVEPRESS_CACHE") or platformdirs.user_cache_dir("olivepress")).absolute()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise OlivepressError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise OlivepressError(f"{path} gives the key {key!r} twice in one object.")
            found[key] = value
        return found

    try:
        content = json.loads(read_text(path), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise OlivepressError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    if not isinstance(content, dict):
        raise OlivepressError(f"{path} must hold a JSON object.")
    return content


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_digest(path: Path) -> str:
    """The digest of a large file, read again only when the file system says that it was touched."""
    stat = path.stat()
    note = cache_root() / "digests" / key_of(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if note.exists() and len(digest := note.read_text()) == 2 * hashlib.sha256().digest_size:
        return digest
    digest = file_digest(path)
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_text(digest)
    return digest


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def files_in(folder: Path) -> dict[str, Path]:
    """By path relative to the folder."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def copy_plain(source: Path, target: Path) -> None:
    """Copy the bytes, so that the target is neither a hard link nor a symbolic one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    shutil.copyfile(source, target)


def empty_folder(folder: Path) -> Path:
    """For folders in our own cache and staging area only."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    return folder


def overlap(a: Path, b: Path) -> bool:
    a, b = a.resolve(), b.resolve()
    return a.is_relative_to(b) or b.is_relative_to(a)


def raise_if_disk_is_full(error: BaseException, folder: Path) -> None:
    """Libraries report a full disk in many ways, so ask the disk as well."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or shutil.disk_usage(existing).free < 100_000:
        raise OlivepressError(f"The disk that holds {folder} is full. Free some space and run this again.") from error


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_disk_is_full(error, folder)
        raise


def replace_file(path: Path, text: str) -> None:
    """Whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (new := path.with_name(f".{path.name}.new")).open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    new.replace(path)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """In the cache, since the system's folder for such files may be held in memory."""
    (home := cache_root() / "work").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=home, ignore_cleanup_errors=True) as folder:
        yield Path(folder)
