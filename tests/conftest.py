import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

import olivepress  # Before the runtimes, so that their telemetry is off.
from mock_hub import TOKEN, Hub

ROOT = Path(__file__).parents[1]


def pytest_configure(config):
    """Each worker gets its own cores: the runtimes' threads spin, and would starve one another."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), config.workerinput["workercount"]
        own = cores[int(config.workerinput["workerid"].removeprefix("gw")) :: count] or cores
        os.sched_setaffinity(0, own)
        os.environ["OMP_NUM_THREADS"] = str(len(own))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["OLIVEPRESS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OLIVEPRESS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session", autouse=True)
def one_footprint_for_each_task():
    """Each takes a fresh process, and one tiny model's is like another's."""
    from olivepress.checks import footprint
    from olivepress.interfaces.registry import family_of_bundle

    measure, known = footprint.measure, {}

    def once(bundle, provider, threads):
        if (key := (family_of_bundle(bundle).name, provider)) not in known:
            known[key] = measure(bundle, provider, threads)
        return known[key]

    with mock.patch.object(footprint, "measure", once):
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint("qwen3") is a folder that tests share and must not change."""
    from tiny import save_checkpoint

    return functools.cache(lambda kind="llama": save_checkpoint(tmp_path_factory.mktemp("models") / kind, kind))


@pytest.fixture(scope="session")
def exported(checkpoint, tmp_path_factory):
    """exported("qwen3") is its float32 GenAI bundle."""
    from olivepress.families.decoder.export import export_decoder

    @functools.cache
    def export(kind="llama"):
        folder = tmp_path_factory.mktemp("export")
        export_decoder(checkpoint(kind), folder, ["genai_builder", "mobius"])
        return folder

    return export


def copy_recipe(folder, original="recipes/llm", **quantize):
    """With little calibration."""
    shutil.copytree(ROOT / original, folder)
    for path in folder.glob("*/*.json"):
        with editing(path) as config:
            config["passes"].get("quantize", {}).update({"calibration_windows": 4, **quantize})
    return folder


@contextlib.contextmanager
def editing(path):
    content = json.loads(path.read_text(encoding="utf-8"))
    yield content
    path.write_text(json.dumps(content), encoding="utf-8")


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    return copy_recipe(tmp_path_factory.mktemp("recipes") / "small")


@pytest.fixture(scope="session")
def built(recipe, checkpoint, tmp_path_factory):
    return olivepress.build(recipe, model=checkpoint(), output=tmp_path_factory.mktemp("built") / "bundle")


@pytest.fixture
def bundle(built, tmp_path):
    """A copy that a test may damage."""
    return Path(shutil.copytree(built.path, tmp_path / "bundle"))


@pytest.fixture(scope="session")
def speech_recipe(tmp_path_factory):
    return copy_recipe(tmp_path_factory.mktemp("recipes") / "speech", "whisper", calibration_windows=2)


@pytest.fixture(scope="session")
def random_whisper(tmp_path_factory):
    from tiny import save_whisper

    return save_whisper(tmp_path_factory.mktemp("models") / "whisper")


@pytest.fixture(scope="session")
def vision_recipe(tmp_path_factory):
    return copy_recipe(tmp_path_factory.mktemp("recipes") / "vision", "ministral", calibration_windows=3)


@pytest.fixture(scope="session")
def random_ministral(tmp_path_factory):
    from tiny_ministral import save_ministral

    return save_ministral(tmp_path_factory.mktemp("models") / "ministral")


@pytest.fixture
def hub(tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        server.python = lambda *words, token=TOKEN: python(
            *words, env=os.environ | environment | {"HF_TOKEN": token}, cwd=tmp_path
        )
        server.cli = functools.partial(server.python, "-m", "olivepress")
        yield server
        server.shutdown()


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def with_mount(mount, *arguments, **options):
    """Python, with a mount that no other process sees."""
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    command = [*private, "sh", "-c", f'mount {mount} && exec "$@"', "sh", sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def cli(*arguments, **options):
    return python("-m", "olivepress", *arguments, **options)


def run_card(bundle, folder):
    """What the code in a bundle's model card prints."""
    from olivepress.tasks.image.samples import scene
    from sounds import CLIPS, samples_of, write_audio

    copy = shutil.copytree(bundle, folder / "card")
    scene(0).resize((84, 56)).save(copy / "photo.jpg")
    write_audio(copy / "speech.wav", samples_of(CLIPS[1].audio))
    return python(
        "-c", re.search(r"```python\n(.*?)```", (copy / "README.md").read_text("utf-8"), re.S)[1], cwd=copy, check=True
    ).stdout
