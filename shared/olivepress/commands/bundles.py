"""What the commands on a finished bundle share: finding it, its family and its source."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError
from olivepress.basics.progress import say
from olivepress.basics.source import Source
from olivepress.bundle import manifest
from olivepress.interfaces import registry
from olivepress.interfaces.family import Family
from olivepress.interfaces.sources import source_of
from olivepress.interfaces.task import Task
from olivepress.publishing.fetch import local_bundle
from olivepress.recipes import load_recipe, recipe_paths
from olivepress.workflow.config import device_in, read_config

CALIBRATED_ON_QUESTIONS = "calibrated_on_questions"
"""Among a manifest's figures."""


@contextlib.contextmanager
def found_bundle(
    bundle: str | Path, provider: str | None = None, recipe: str | Path | None = None
) -> Iterator[tuple[Path, Family]]:
    """Its folder and its family. A family that a recipe brought is known within the block."""
    folder = local_bundle(bundle, provider)
    origin = manifest.origin(folder)
    if origin.get("family") == registry.RECIPE_FAMILY:
        if recipe is None and origin["recipe"] not in recipe_paths():
            raise UsageError(f"{bundle} needs the family in its recipe, {origin['recipe']}. Name that with --recipe.")
        recipe = recipe or recipe_paths()[origin["recipe"]]
    with registry.recipe_in_use(None if recipe is None else load_recipe(recipe).path):
        if origin.get("family") == registry.RECIPE_FAMILY and registry.recipe_family() is None:
            raise UsageError(f"The recipe {recipe} has no {registry.RECIPE_FAMILY} folder, which {bundle} needs.")
        yield folder, registry.family_of_bundle(folder)


def source_of_bundle(folder: Path, model: str | Path | None) -> Source:
    """`model` may also be a config that names it."""
    if model is not None:
        path = Path(model)
        is_config = path.suffix.lower() == ".json" and path.is_file()
        return source_of(read_config(path, device_in(path)).source if is_config else str(model))
    recorded = manifest.read(folder)
    if recorded is None:
        raise UsageError(f"{folder} has no {manifest.FILE}, so name its source with --model.")
    name = recorded.source["model"]
    if recorded.source["revision"].startswith("local-"):
        raise UsageError(f"{folder} was built from {name}, which is not on the Hub. Give its path with --model.")
    return Source(name, recorded.source["revision"])


def unseen_samples(folders: Sequence[Path], task: Task, samples: str | Path | None) -> Sequence[Any] | None:
    """Without the questions that one of these bundles may have been calibrated on."""
    if samples is None:
        return None
    rows = task.read_samples(Path(samples).expanduser())
    manifests = filter(None, map(manifest.read, folders))
    if not any(made.figures.get(CALIBRATED_ON_QUESTIONS) for made in manifests):
        return rows
    held_out = set(map(id, task.held_out(rows)))
    unseen = [row for row in rows if id(row) in held_out or not getattr(row, "is_scored", False)]
    if not unseen:
        raise UsageError("The bundle may have been calibrated on every one of these questions. Give more of them.")
    say(f"The bundle was calibrated on questions, so only the {len(held_out)} that it cannot have seen are scored")
    return unseen
