"""The set-up script, and installs outside the checkout."""

import runpy
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

import olivepress
from conftest import ROOT

INSTALL = runpy.run_path(str(ROOT / "tools/install.py"))
PINS = (ROOT / "requirements.txt").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def versions(pins):
    lines = (line for line in pins.splitlines() if not line.startswith("#"))
    return {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in map(Requirement, lines)}


def test_pins_and_python_lie_within_the_declared_ranges():
    for wanted in map(Requirement, PROJECT["dependencies"]):
        assert versions(PINS)[canonicalize_name(wanted.name)] in wanted.specifier
    assert (ROOT / ".python-version").read_text().strip() in SpecifierSet(PROJECT["requires-python"])


def test_a_gpu_gets_the_cuda_runtimes_in_place_of_the_others():
    cpu, gpu = (versions(INSTALL["requirements_for"](PINS, cuda)) for cuda in (False, True))
    assert cpu.keys() - gpu.keys() == {"onnxruntime", "onnxruntime-genai"}
    assert (gpu["onnxruntime-gpu"], gpu["onnxruntime-genai-cuda"]) == (cpu["onnxruntime"], cpu["onnxruntime-genai"])
    assert not [name for name in cpu if name.startswith("nvidia")]


@pytest.mark.parametrize(
    ("system", "cuda", "backend"),
    [
        ("linux", False, ["cpu"]),
        ("linux", True, []),
        ("win32", False, []),
        ("win32", True, ["cu130"]),
        ("darwin", False, []),
    ],
)
def test_pytorch_comes_with_cuda_only_beside_a_gpu(system, cuda, backend):
    with mock.patch("sys.platform", system), mock.patch("urllib.request.urlopen") as index:
        assert INSTALL["torch_flags"](cuda)[1:] == backend
        index.side_effect = OSError
        assert INSTALL["torch_flags"](cuda) == []


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_outside_the_checkout_builds(origin, checkpoint, tmp_path):
    def run(*command):
        subprocess.run(command, check=True, cwd=tmp_path)

    uv = Path(sys.executable).with_name("uv")
    target = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
        target = next(tmp_path.glob("*.whl"))
    # The same builds as here, so that they all come from uv's cache.
    same = ["--constraints", ROOT / "requirements.txt"]
    if build := metadata.version("torch").partition("+")[2]:
        same += ["--torch-backend", build]
    run(uv, "venv", "--quiet", "--python", sys.executable, "env")
    run(uv, "pip", "install", "--quiet", "--python", "env", *same, target)
    run("env/bin/olivepress", "build", "llm", "--model", checkpoint(), "--effort", "quick")
    assert olivepress.verify(tmp_path / "bundles/llm/cpu_and_mobile", checkpoint()).passed
