"""What a recipe is, and where recipes are found. Built-in and copied ones load the same way, by path."""

import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olivepress.basics.devices import DEVICES, Device
from olivepress.basics.errors import UsageError, first_line, nearest
from olivepress.interfaces import registry

DRIVER = "optimize.py"


@dataclass(frozen=True)
class Recipe:
    """Declared as `RECIPE` in a recipe's optimize.py."""

    summary: str
    config: str = "text.json"
    """The Olive config in each device folder."""
    model_types: tuple[str, ...] = ()
    """The checkpoints that the recipe is for; empty for any."""
    max_kl: float = 0.25
    """The limit that a bundle must meet, in nats, on text that it was not calibrated on."""
    max_kl_uncalibrated: float = 0.5
    """The same for `--effort quick`."""
    earlier_configs: tuple[str, ...] = ()
    """Those that run before `config`, for a bundle's other graphs."""


@dataclass(frozen=True)
class RecipeFolder:
    name: str
    path: Path
    recipe: Recipe

    @property
    def devices(self) -> list[Device]:
        return [device for device in DEVICES if (self.path / device.name / self.recipe.config).is_file()]

    def config_path(self, device: Device) -> Path:
        if device not in self.devices:
            raise UsageError(f"The recipe {self.name} has no {device.name}/{self.recipe.config}.")
        return self.path / device.name / self.recipe.config

    def config_paths(self, folder: Path) -> list[Path]:
        """In the order in which they run."""
        return [folder / name for name in (*self.recipe.earlier_configs, self.recipe.config)]

    def require_model(self, config: dict[str, Any]) -> None:
        """By a checkpoint's config.json."""
        wanted = self.recipe.model_types
        kind = config.get("model_type")
        if wanted and kind not in wanted:
            with registry.recipe_in_use(None):
                hint = f"Try {recipe_for(config)}."
            raise UsageError(f"The recipe {self.name} builds {' and '.join(wanted)} models, not {kind}. {hint}")


def recipe_for(config: dict[str, Any]) -> str:
    """The built-in recipe for a checkpoint's config.json."""
    return registry.family_for(config).recipe_for(config)


def recipe_paths() -> dict[str, Path]:
    """By name. One under ./recipes hides a built-in one."""
    package = Path(__file__).parent
    built_in = package / "built_in" if (package / "built_in").is_dir() else package.parents[1]
    folders = (built_in, built_in / "recipes", Path.cwd() / "recipes")
    return {driver.parent.name: driver.parent for folder in folders for driver in sorted(folder.glob(f"*/{DRIVER}"))}


def load_recipe(name_or_folder: str | Path) -> RecipeFolder:
    path = Path(name_or_folder).expanduser()
    known = recipe_paths()
    if not (path / DRIVER).is_file():
        if str(name_or_folder) not in known:
            hint = nearest(str(name_or_folder), known)
            raise UsageError(f"{str(name_or_folder)!r} is neither a recipe nor a folder with an {DRIVER}. {hint}")
        path = known[str(name_or_folder)]
    path = path.resolve()
    try:
        recipe = runpy.run_path(str(path / DRIVER)).get("RECIPE")
    except Exception as error:
        raise UsageError(f"{path / DRIVER} does not load: {first_line(error)}") from error
    if not isinstance(recipe, Recipe):
        raise UsageError(f"{path / DRIVER} must set RECIPE = olivepress.Recipe(...).")
    return RecipeFolder(path.name, path, recipe)
