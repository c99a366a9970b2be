"""Classify images with a bundle."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError
from olivepress.basics.progress import logged
from olivepress.bundle import plain
from olivepress.publishing.fetch import local_bundle


def classify(
    bundle: str | Path, *images: str | Path, top: int = 5, provider: str | None = None, threads: int | None = None
) -> Iterator[dict[str, Any]]:
    """Yields each `image` with its top `classes`, in the order given."""
    from olivepress.runtime.any_bundle import open_bundle

    folder = local_bundle(bundle, provider)
    if plain.task_of(folder) != "image" or top < 1:
        raise UsageError(f"{bundle} is no image classifier." if top > 0 else "top must be at least 1.")
    with logged("run"):
        model = open_bundle(folder, provider, threads)
    return ({"image": str(path), "classes": model.classify(Path(path), top)} for path in images)
