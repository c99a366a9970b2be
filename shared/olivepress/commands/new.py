"""Copy a recipe for another model."""

import json
import re
import shutil
from pathlib import Path

from olivepress.basics import ownership, staging
from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.files import read_json, read_text, write_json
from olivepress.basics.progress import logged
from olivepress.basics.source import Source
from olivepress.interfaces import registry
from olivepress.interfaces.sources import source_of
from olivepress.recipes import DRIVER, RecipeFolder, load_recipe, recipe_for, recipe_paths

# These end a Make target, or are one.
_RESERVED = (
    r"(.*-)?(cpu_and_mobile|cpu|cuda|gpu|webgpu|parity)|all|help|setup|requirements|lint|new|publish|(test|bench)(-.*)?"
)


def new(name: str, model: str | Path, from_recipe: str | Path | None = None) -> Path:
    """Makes recipes/NAME under the working directory, and returns it."""
    folder = Path("recipes", name)
    if not re.fullmatch(r"\w[\w.-]*", name) or re.fullmatch(_RESERVED, name):
        raise UsageError(
            f"{name!r} cannot be a recipe's name, as it would not work in Make. Use letters, digits, - and _."
        )
    if folder.exists() or name in recipe_paths():
        raise UsageError(f"There is already a recipe called {name}. Choose another name.")
    original = None if from_recipe is None else load_recipe(from_recipe)
    with logged("new"), registry.recipe_in_use(original.path if original else None):
        source = source_of(str(model))
        original = original or load_recipe(recipe_for(source.config()))
        original.require_model(source.config())
        try:
            _require_fit(original, source)
        except OlivepressError as error:
            verdict = "No recipe fits" if from_recipe is None else f"{original.name} does not fit"
            raise UsageError(f"{verdict}: {error}") from error
        with staging.claim(folder.absolute()) as destination, destination.staged() as stage:
            ignored = shutil.ignore_patterns("__pycache__", "bundles")
            shutil.copytree(original.path, stage, ignore=ignored, copy_function=shutil.copyfile, dirs_exist_ok=True)
            _retarget(stage, name, original, str(source.folder or source.name), source.name)
            ownership.require_replaceable(folder.absolute(), {}, "name")
    return folder


def _require_fit(recipe: RecipeFolder, source: Source) -> None:
    from olivepress.workflow.plan import read_plan

    for device in recipe.devices[:1]:
        with registry.recipe_in_use(recipe.path):
            plan = read_plan(recipe.config_paths(recipe.path / device.name), device, None)
            plan.family(source).require(source.describe())


def _retarget(folder: Path, name: str, original: RecipeFolder, model: str, shown: str) -> None:
    earlier = [Path(config).stem for config in original.recipe.earlier_configs]
    for path in folder.glob("*/*.json"):
        content = read_json(path)
        given = content.get("input_model")
        if given and Path(given.get("model_path") or "").parent.name not in earlier:
            kind = "ONNXModel" if model.lower().endswith(".onnx") else "HfModel"
            kept = {key: given[key] for key in ("task", "io_config") if key in given and given.get("type") == kind}
            write_json(path, content | {"input_model": {"type": kind, "model_path": model, **kept}})
    driver = re.sub(
        r'summary="[^"\\]*"', lambda _: f"summary={json.dumps(shown, ensure_ascii=False)}", read_text(folder / DRIVER)
    )
    (folder / DRIVER).write_text(driver, encoding="utf-8")
    readme = f"# {name}\n\nThe recipe {original.name}, for this model:\n\n    {shown}\n"
    (folder / "README.md").write_text(readme, encoding="utf-8")
