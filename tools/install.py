"""Make .venv: the Python of .python-version, with the packages of requirements.txt and olivepress itself.

This file runs on any Python from 3.9, with nothing installed. It fetches uv, and uv does the rest.
"""

import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
READY = VENV / "ready"
# Each pair installs the same module, so only one of the two may be there.
GPU_TWINS = {"onnxruntime": "onnxruntime-gpu[cuda,cudnn]", "onnxruntime-genai": "onnxruntime-genai-cuda"}
PYTORCH_INDEX = "https://download.pytorch.org/whl/cpu/torch/"
PIP_RELEASE = "https://pypi.org/pypi/pip/json"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, cwd=ROOT, stdout=sys.stderr)


def can_use_cuda() -> bool:
    if shutil.which("nvidia-smi") is None:
        return False
    has_gpu = subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU")
    # On Windows, GenAI's CUDA build loads its libraries from the toolkit alone.
    return has_gpu and (os.name != "nt" or "CUDA_PATH" in os.environ)


def requirements_for(pins: str, cuda: bool) -> str:
    for cpu_name, gpu_name in GPU_TWINS.items() if cuda else ():
        pins = re.sub(f"^{cpu_name}==", f"{gpu_name}==", pins, flags=re.MULTILINE)
    return pins


def torch_flags(cuda: bool) -> list[str]:
    """PyPI has one build of PyTorch for each system: with CUDA on Linux, and without it elsewhere."""
    if sys.platform == "darwin" or cuda == (sys.platform == "linux"):
        return []
    try:
        urllib.request.urlopen(urllib.request.Request(PYTORCH_INDEX, method="HEAD"), timeout=10).close()
    except OSError:
        say("PyTorch's own index is out of reach, so its build from PyPI is taken. On Linux, that is 6 GB.")
        return []
    return ["--torch-backend", "cu130" if cuda else "cpu"]


def pip_command(scratch: Path) -> list[object]:
    """Debian's Python comes without pip, which runs straight from its wheel."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    with urllib.request.urlopen(PIP_RELEASE) as response:
        address = next(file["url"] for file in json.load(response)["urls"] if file["url"].endswith(".whl"))
    urllib.request.urlretrieve(urllib.parse.urljoin(PIP_RELEASE, address), scratch / "pip.whl")
    return [sys.executable, scratch / "pip.whl" / "pip"]


def fetch_uv(pins: str, scratch: Path) -> Path:
    pin = next(line for line in pins.splitlines() if line.startswith("uv=="))
    run(*pip_command(scratch), "install", "-qq", "--disable-pip-version-check", "--target", scratch / "uv", pin)
    return next(path for path in scratch.glob("uv/*/uv*") if path.name in ("uv", "uv.exe") and path.is_file())


def make_environment(uv: Path, version: str) -> None:
    """One with another Python is moved aside, since it may be the user's."""
    if PYTHON.exists() and subprocess.check_output([PYTHON, "-V"], text=True).startswith(f"Python {version}."):
        return
    if VENV.exists():
        aside = Path(tempfile.mkdtemp(prefix=".venv-old-", dir=ROOT), VENV.name)
        VENV.rename(aside)
        say(f"{VENV} was not Python {version}, and is now {aside}. Delete it when you like.")
    run(uv, "venv", "--quiet", "--seed", "--python", version, VENV)


def main() -> None:
    pins, version, project = (
        (ROOT / name).read_text(encoding="utf-8") for name in ("requirements.txt", ".python-version", "pyproject.toml")
    )
    cuda = can_use_cuda()
    state = hashlib.sha256(json.dumps([pins, version, project, cuda, str(ROOT)]).encode()).hexdigest()
    if PYTHON.exists() and READY.exists() and READY.read_text() == state:
        return
    say(f"Installing Python {version.strip()} and the packages{' for CUDA' if cuda else ''} into {VENV}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        uv = fetch_uv(pins, scratch)
        make_environment(uv, version.strip())
        wanted = scratch / "requirements.txt"
        wanted.write_text(requirements_for(pins, cuda), encoding="utf-8")
        into_venv = ["--quiet", "--python", PYTHON]
        run(uv, "pip", "uninstall", *into_venv, *GPU_TWINS, *(name.split("[")[0] for name in GPU_TWINS.values()))
        # Where Python may not write bytecode, every command would otherwise compile PyTorch again.
        run(uv, "pip", "install", *into_venv, "--compile-bytecode", "--requirements", wanted, *torch_flags(cuda))
        run(uv, "pip", "install", *into_venv, "--no-deps", "--editable", ROOT)
    READY.write_text(state)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"olivepress: the install failed at `{' '.join(map(str, error.cmd[:4]))}`; the cause is above.")
    except OSError as error:
        sys.exit(f"olivepress: the install failed: {error}")
