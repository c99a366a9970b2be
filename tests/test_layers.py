"""The library's structure."""

import annotationlib
import ast
import inspect
import re

import pytest

from conftest import ROOT, python
from olivepress.interfaces import registry
from olivepress.interfaces.task import lazy

PACKAGE = ROOT / "shared/olivepress"
LAYERS = [
    *("basics", "graph", "bundle", "runtime", "interfaces", "publishing", "workflow", "recipes", "checks"),
    *("quantize", "search", "parity", "trace", "commands", "tasks", "families", "__init__", "cli", "__main__"),
]
SCANNED = ("families", "tasks")
# The rest of the library needs these in their ordinary sense.
ORDINARY_WORDS = {"decoder", "image", "text"}


def imports(tree):
    """Those that run."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imports(node)


@pytest.mark.parametrize("layer", sorted({path.stem for path in PACKAGE.iterdir()} - {"__pycache__", "py"}))
def test_imports_go_one_way(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        for name in imports(ast.parse(path.read_bytes())):
            top, inner, *_ = [*name.split("."), "__init__"]
            assert top != "olivepress" or inner in allowed, f"{path} imports {name}"
            assert top != "olive" or layer == "workflow", f"{path} imports Olive"


def knowledge_in(source):
    """The names of families and tasks in some code, and its branches on them."""
    parts = [*registry.families(), *registry.tasks()]
    names = {part.name for part in parts}
    for family in registry.families():
        names |= {*family.model_types, *family.genai_types, *family.ownerless_ids}
    names |= {found.__name__ for found in registry.passes().values() if ".families." in found.__module__}
    words = "|".join(map(re.escape, names - ORDINARY_WORDS))
    found = re.findall(rf"(?i)(?<![a-z0-9])(?:{words}|qwen|classifier)(?![a-z])", source)
    found += re.findall(r"olivepress\.(?:families|tasks)\.\w+", source)
    return found + re.findall(r"""(?:task|family|model_type)\b[^=,\n]*(?:==|!=| in) \(?["'][\w-]+""", source)


def test_only_their_own_folders_know_a_family_or_a_task():
    for planted in ('if task.name == "text":', "# As Whisper does.", "from olivepress.families.decoder import FAMILY"):
        assert knowledge_in(planted)
    paths = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".jinja")]
    outside = [path for path in paths if path.relative_to(PACKAGE).parts[0] not in SCANNED]
    found = {path.name: knowledge_in(path.read_text(encoding="utf-8")) for path in outside}
    assert {name: words for name, words in found.items() if words} == {}


@pytest.mark.parametrize("command", ["--help", "list"])
def test_quick_commands_import_nothing_heavy(command):
    result = python("-X", "importtime", "-m", "olivepress", command)
    assert result.returncode == 0
    assert not re.search(r"\| +(numpy|torch|olive|onnx\w*|huggingface_hub|pydantic)$", result.stderr, re.MULTILINE)
    assert re.search(r"\| +argparse$", result.stderr, re.MULTILINE)


def test_functions_that_share_a_name_with_a_package_stay_functions():
    script = "import olivepress, olivepress.search.options, olivepress.trace.layers; from olivepress import *"
    assert (
        python("-c", f"{script}; assert all(map(callable, (search, trace, olivepress.search, chat)))").returncode == 0
    )


@pytest.mark.parametrize("part", [*registry.families(), *registry.tasks()], ids=lambda part: type(part).__module__)
def test_what_a_lazy_name_points_at_takes_the_interfaces_arguments(part):
    for name in (name for name, member in vars(type(part)).items() if isinstance(member, type(lazy("")))):
        target = getattr(part, name)
        declared = (vars(base).get(name) for base in reversed(type(part).__mro__))
        if method := next(filter(inspect.isfunction, declared), None):
            positional = method.__code__.co_varnames[1 : method.__code__.co_argcount]
            inspect.signature(target, annotation_format=annotationlib.Format.STRING).bind(*positional)
