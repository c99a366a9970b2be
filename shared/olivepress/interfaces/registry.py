"""Families, tasks and passes are found by scanning folders: the library's, and that of the recipe in use."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from olivepress.basics.errors import OlivepressError, UsageError, first_line
from olivepress.basics.files import file_digest, files_in, key_of, read_json
from olivepress.bundle import genai_config, plain
from olivepress.interfaces.family import Family
from olivepress.interfaces.task import Task

if TYPE_CHECKING:
    from olivepress.interfaces.passes import Pass

RECIPE_FAMILY = "family"
"""The folder, and so the name, of a family that a recipe brings."""
RECIPE: ContextVar[Path | None] = ContextVar("recipe", default=None)
_LIBRARY = Path(__file__).parents[1]


@contextlib.contextmanager
def recipe_in_use(folder: Path | None) -> Iterator[None]:
    """Within the block, the recipe's passes are known, and its family takes every checkpoint and bundle."""
    was_off = sys.dont_write_bytecode
    # Python would take a file that was edited twice in one second for the first of the two.
    sys.dont_write_bytecode = was_off or (folder is not None and bool(code_files(folder)))
    try:
        with RECIPE.set(folder):
            yield
    finally:
        sys.dont_write_bytecode = was_off


def code_files(recipe: Path) -> list[Path]:
    """Empty for a recipe whose only code is its driver."""
    family = files_in(recipe / RECIPE_FAMILY).values()
    found = {*recipe.glob("*.py"), *recipe.glob("*/*.py"), *(path for path in family if path.suffix != ".pyc")}
    return sorted(found) if len(found) > 1 else []


def code_key(recipe: Path) -> str:
    return key_of([(path.relative_to(recipe).as_posix(), file_digest(path)) for path in code_files(recipe)])


def _recipe_module(name: str) -> ModuleType | None:
    """The recipe is a package whose name changes with its code, so one process can load many."""
    recipe = RECIPE.get()
    path = recipe and recipe.joinpath(*name.split("."))
    if recipe is None or path is None or not (path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()):
        return None
    package = f"olivepress_recipe_{key_of(str(recipe), code_key(recipe))}"
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(ModuleSpec(package, None, is_package=True))
        sys.modules[package].__path__.append(str(recipe))
        importlib.invalidate_caches()
    try:
        return importlib.import_module(f"{package}.{name}")
    except Exception as error:  # The user's own code runs here.
        raise UsageError(f"{path} does not load: {type(error).__name__}: {first_line(error)}") from error


@functools.cache
def _library_modules(pattern: str) -> list[ModuleType]:
    paths = (path.relative_to(_LIBRARY.parent).with_suffix("") for path in sorted(_LIBRARY.glob(pattern)))
    return [importlib.import_module(".".join(path.parts).removesuffix(".__init__")) for path in paths]


def recipe_family() -> Family | None:
    module = _recipe_module(RECIPE_FAMILY)
    if module is not None and not isinstance(getattr(module, "FAMILY", None), Family):
        raise UsageError(f"{module.__file__} must set FAMILY to an instance of a Family.")
    return None if module is None else module.FAMILY


def families() -> list[Family]:
    family = recipe_family()
    return [family] if family else [module.FAMILY for module in _library_modules("families/*/__init__.py")]


def tasks() -> list[Task]:
    return [module.TASK for module in _library_modules("tasks/*/__init__.py")]


def family_for(config: Mapping[str, Any]) -> Family:
    """By a checkpoint's config.json."""
    return max(
        families(),
        key=lambda family: (config.get("model_type") in family.model_types, family.takes(config), family.is_fallback),
    )


def family_of(checkpoint: Path) -> Family:
    return family_for(read_json(checkpoint / "config.json"))


def family_of_bundle(bundle: Path) -> Family:
    if not plain.is_plain(bundle):
        model_type = genai_config.model_type(bundle)
        return max(families(), key=lambda family: (model_type in family.genai_types, family.is_fallback))
    settings = plain.read(bundle)
    for family in families():
        if family.task.name == settings.get("task"):
            return family
    raise OlivepressError(f"{bundle} is for the task {settings.get('task')!r}. Upgrade olivepress to run it.")


def passes() -> dict[str, type[Pass]]:
    """By name in lower case, as Olive matches them. A recipe's hides a built-in one."""
    from olivepress.interfaces.passes import Pass

    modules = [*_library_modules("*/passes.py"), *_library_modules("families/*/passes.py")]
    modules += filter(None, map(_recipe_module, (f"{RECIPE_FAMILY}.passes", "passes")))
    return {
        name.lower(): found
        for module in modules
        if module.__name__ != Pass.__module__
        for name, found in vars(module).items()
        if isinstance(found, type) and issubclass(found, Pass) and found.__module__ == module.__name__
    }
