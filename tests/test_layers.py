import ast
import re

import pytest

from conftest import ROOT, python

PACKAGE = ROOT / "shared/olivepress"
LAYERS = [
    "basics",
    "graph",
    "bundle",
    "runtime",
    "publishing",
    "methods",
    "workflow",
    "recipes",
    "commands",
    "__init__",
    "cli",
    "__main__",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", sorted({path.stem for path in PACKAGE.iterdir()} - {"__pycache__", "py"}))
def test_imports_go_one_way(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        for name in imports(path):
            top, inner, *_ = [*name.split("."), "__init__"]
            assert top != "olivepress" or inner in allowed, f"{path} imports {name}"
            assert top != "olive" or layer == "workflow", f"{path} imports Olive"


@pytest.mark.parametrize("command", ["--help", "list"])
def test_quick_commands_import_nothing_heavy(command):
    result = python("-X", "importtime", "-m", "olivepress", command)
    assert result.returncode == 0
    assert not re.search(r"\| +(numpy|torch|olive|onnx\w*|huggingface_hub|pydantic)$", result.stderr, re.MULTILINE)
    assert re.search(r"\| +argparse$", result.stderr, re.MULTILINE)
