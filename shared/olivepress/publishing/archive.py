"""An archive that has the same bytes whenever the bundle has."""

import contextlib
import gzip
import io
import shutil
import tarfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from olivepress.basics.errors import UsageError
from olivepress.basics.files import overlap
from olivepress.basics.ownership import output_file
from olivepress.bundle import manifest

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
Files = Mapping[str, Path | bytes]


def require_target(target: Path, bundle: Path) -> None:
    if not target.name.lower().endswith(SUFFIXES):
        raise UsageError(f"The archive's name must end in {', '.join(SUFFIXES)}.")
    if overlap(target, bundle):
        raise UsageError(f"The archive {target} cannot lie inside the bundle.")
    if target.exists() and manifest.FILE not in _names(target):
        raise UsageError(f"{target} exists, and is no earlier archive of a bundle. Choose another name.")


def _names(path: Path) -> list[str]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as zipped:
            return zipped.namelist()
    with contextlib.suppress(tarfile.TarError, OSError, EOFError), tarfile.open(path) as tar:
        return tar.getnames()
    return []


def size_of(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _open(content: Path | bytes) -> IO[bytes]:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def write(files: Files, target: Path) -> None:
    with output_file(target) as new, new.open("wb") as file:
        if target.suffix.lower() == ".zip":
            _zip(files, file)
        elif target.suffix.lower() == ".tar":
            _tar(files, file)
        else:
            # Quantized weights barely compress, so more effort would only cost time.
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed:
                _tar(files, packed)


def _zip(files: Files, file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w") as zipped:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system = 3  # Unix, so that the permissions count.
            entry.external_attr = 0o100644 << 16
            entry.file_size = size_of(content)
            entry.compress_type = zipfile.ZIP_STORED if name.endswith(".data") else zipfile.ZIP_DEFLATED
            with _open(content) as source, zipped.open(entry, "w") as stored:
                shutil.copyfileobj(source, stored)


def _tar(files: Files, file: IO[bytes] | gzip.GzipFile) -> None:
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = size_of(content)
            with _open(content) as source:
                tar.addfile(entry, source)
