"""Reading, hashing, writing and copying files."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from olivepress.basics.errors import DiskFull, OlivepressError

_DEEPEST_JSON = 100
_NEARLY_FULL = 1_000_000


def cache_root() -> Path:
    return Path(os.environ.get("OLIVEPRESS_CACHE") or platformdirs.user_cache_dir("olivepress")).expanduser().absolute()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise OlivepressError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def parse_json(text: str, **options: Any) -> Any:
    """Also raises ValueError for JSON that parses, and would then break whatever reads it."""
    too_deep = ValueError(f"the JSON is nested more than {_DEEPEST_JSON} levels deep.")
    try:
        content = json.loads(text, **options)
    except RecursionError:
        raise too_deep from None
    if text.count("[") + text.count("{") > _DEEPEST_JSON:
        level = [content] if isinstance(content, list | dict) else []
        for _ in range(_DEEPEST_JSON):
            members = (member for parent in level for member in (parent.values() if type(parent) is dict else parent))
            level = [member for member in members if isinstance(member, list | dict)]
        if level:
            raise too_deep
    if "\\ud" in text or "\\uD" in text:
        require_whole_characters(json.dumps(content, ensure_ascii=False))
    return content


def require_whole_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{text[error.start]!a} is half a character, such as a cut emoji. Remove it.") from None


def read_json(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise OlivepressError(f"{path} gives the key {key!r} twice in one object.")
            found[key] = value
        return found

    try:
        content = parse_json(read_text(path), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise OlivepressError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except ValueError as error:
        raise OlivepressError(f"{path}: {error}") from None
    if not isinstance(content, dict):
        raise OlivepressError(f"{path} must hold a JSON object.")
    return content


def write_text(path: Path, text: str) -> None:
    """With the same bytes on every system."""
    path.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.with_name(f".olivepress-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield new
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_digest(path: Path) -> str:
    """The digest of a large file, read again only when the file system says that it was touched."""
    stat = path.stat()
    signature = key_of(str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    note = cache_root() / "digests" / signature
    if note.exists() and len(digest := note.read_text()) == 2 * hashlib.sha256().digest_size:
        return digest
    digest = file_digest(path)
    with writing_to(cache_root()):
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
    with atomic_file(target) as new:
        shutil.copyfile(source, new)


def empty_folder(folder: Path) -> Path:
    """For folders in our own cache and staging area only."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    return folder


def overlap(first: Path, second: Path) -> bool:
    return first.resolve().is_relative_to(second.resolve()) or second.resolve().is_relative_to(first.resolve())


def raise_if_disk_is_full(error: BaseException, folder: Path) -> None:
    """Libraries report a full disk in many ways, so ask the disk as well."""
    if isinstance(error, DiskFull):
        raise error
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    is_reported = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    is_reported |= os.strerror(errno.ENOSPC) in str(error)
    if is_reported or shutil.disk_usage(existing).free < _NEARLY_FULL:
        if folder.is_relative_to(cache_root()):
            advice = "Free some space, run `olivepress clean`, or set OLIVEPRESS_CACHE to a folder on another disk."
            raise DiskFull(f"The disk that holds the cache, {cache_root()}, is full. {advice}") from error
        raise DiskFull(f"The disk that holds {folder} is full. Free some space and run this again.") from error


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_disk_is_full(error, folder)
        raise
