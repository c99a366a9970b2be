"""Copy a recipe for another model."""

import json
import re
import shutil
from pathlib import Path

from olivepress.basics import ownership, staging
from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.files import read_json, read_text, write_json
from olivepress.basics.progress import logged
from olivepress.recipes import DRIVER, load_recipe, recipe_for, recipe_paths
from olivepress.workflow.given_models import source_of
from olivepress.workflow.plan import read_plan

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
    with logged("new"):
        from olivepress.workflow.exports import EXPORTERS

        source = source_of(str(model))
        config = read_json((description := source.describe()) / "config.json")
        original = original or load_recipe(recipe_for(config))
        original.require_model(config)
        device = next(iter(original.devices), None)
        try:
            if device is not None:
                EXPORTERS[read_plan(original.config_paths(original.path / device.name), device, None).exporter].require(
                    description
                )
        except OlivepressError as error:
            raise UsageError(
                f"{'No recipe fits' if from_recipe is None else f'{original.name} does not fit'}: {error}"
            ) from error
        with staging.claim(folder.absolute()) as destination, destination.staged() as stage:
            ignored = shutil.ignore_patterns("__pycache__", "bundles")
            shutil.copytree(original.path, stage, ignore=ignored, copy_function=shutil.copyfile, dirs_exist_ok=True)
            _retarget(stage, name, original.name, str(source.folder or source.name), source.name)
            ownership.require_replaceable(folder.absolute(), {}, "name")
    return folder


def _retarget(folder: Path, name: str, original: str, model: str, shown: str) -> None:
    for path in folder.glob("*/*.json"):
        content = read_json(path)
        is_first = content.get("input_model", {}).get(
            "type", ""
        ).lower() != "onnxmodel" or "ExportClassifier" in read_text(path)
        if "input_model" in content and is_first:
            content["input_model"] = {
                "type": "ONNXModel" if model.lower().endswith(".onnx") else "HfModel",
                "model_path": model,
            }
            write_json(path, content)
    driver = re.sub(
        r'summary="[^"\\]*"', lambda _: f"summary={json.dumps(shown, ensure_ascii=False)}", read_text(folder / DRIVER)
    )
    (folder / DRIVER).write_text(driver, encoding="utf-8")
    readme = f"# {name}\n\nThe recipe {original}, for this model:\n\n    {shown}\n"
    (folder / "README.md").write_text(readme, encoding="utf-8")
