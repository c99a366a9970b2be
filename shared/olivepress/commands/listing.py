"""List the recipes, and the passes."""

from typing import Any

from olivepress.basics.progress import logged
from olivepress.recipes import load_recipe, recipe_paths
from olivepress.workflow.config import read_config


def list_recipes() -> list[dict[str, Any]]:
    """The built-in recipes, and those under ./recipes."""
    folders = [load_recipe(path) for _, path in sorted(recipe_paths().items())]
    return [
        {
            "recipe": folder.name,
            "model": next((read_config(folder.config_path(device), device).model for device in folder.devices), None),
            "devices": [device.name for device in folder.devices],
            "summary": folder.recipe.summary,
        }
        for folder in folders
    ]


def package_config() -> dict[str, Any]:
    """Olive's list of passes with ours added, for `olive run --package-config`."""
    with logged("package-config"):
        from olivepress.workflow import runner

        return runner.package_config()
