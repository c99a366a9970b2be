"""Turn a Hugging Face model into a small, fast ONNX Runtime GenAI bundle that is proven against its source."""

# ruff: noqa: E402
import importlib
from typing import Any

# Four packages are named like functions below. Python binds a package's name when it first loads it, so do that first.
for _package in ("parity", "quantize", "search", "trace"):
    importlib.import_module(f"olivepress.{_package}")

from olivepress.basics.errors import CheckFailed, OlivepressError, UsageError
from olivepress.basics.toolchain import silence_runtimes, tune_pytorch
from olivepress.commands.bench import bench
from olivepress.commands.build import build
from olivepress.commands.build_all import build_all
from olivepress.commands.clean import clean
from olivepress.commands.listing import list_recipes, package_config
from olivepress.commands.new import new
from olivepress.commands.parity import parity
from olivepress.commands.publish import publish
from olivepress.commands.quantize import quantize
from olivepress.commands.search import search
from olivepress.commands.trace import trace
from olivepress.commands.verify import verify
from olivepress.interfaces.registry import tasks as _tasks
from olivepress.recipes import Recipe

silence_runtimes()
tune_pytorch()

_TASK_FUNCTIONS = {function: task.name for task in _tasks() for function in task.api}
__all__ = [
    "CheckFailed",
    "OlivepressError",
    "Recipe",
    "UsageError",
    "bench",
    "build",
    "build_all",
    "clean",
    "list_recipes",
    "new",
    "package_config",
    "parity",
    "publish",
    "quantize",
    "search",
    "trace",
    "verify",
]
__all__.extend(_TASK_FUNCTIONS)


def __getattr__(name: str) -> Any:
    """The functions that run a bundle come from its task."""
    if name not in _TASK_FUNCTIONS:
        raise AttributeError(f"module 'olivepress' has no attribute {name!r}")
    return getattr(importlib.import_module(f"olivepress.tasks.{_TASK_FUNCTIONS[name]}.api"), name)


def __dir__() -> list[str]:
    return __all__
