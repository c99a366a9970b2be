"""How much memory there is, and giving it back between the phases of a build."""

import ctypes
import gc
import sys
from pathlib import Path

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def limit() -> int:
    """The machine's bytes, or a container's share of them."""
    import psutil

    stated = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(psutil.virtual_memory().total, int(stated) if stated.isdigit() else sys.maxsize)


def release() -> None:
    """Models have reference cycles, and glibc keeps gigabytes of freed blocks for itself."""
    gc.collect()
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
