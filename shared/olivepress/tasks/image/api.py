"""Classify images with a bundle."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError
from olivepress.basics.progress import logged
from olivepress.commands.bundles import found_bundle
from olivepress.tasks.image import Image


def classify(
    bundle: str | Path,
    *images: str | Path,
    top: int = 5,
    provider: str | None = None,
    threads: int | None = None,
    recipe: str | Path | None = None,
) -> Iterator[dict[str, Any]]:
    """Yields each `image` with its top `classes`, in the order given."""
    if top < 1:
        raise UsageError("top must be at least 1.")
    with found_bundle(bundle, provider, recipe) as (folder, family), logged("run"):
        if not isinstance(family.task, Image):
            raise UsageError(f"{bundle} is no image classifier.")
        model = family.open(folder, provider, threads)
    return ({"image": str(path), "classes": model.classify(Path(path), top)} for path in images)
