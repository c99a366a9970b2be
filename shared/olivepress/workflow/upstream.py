"""Every workaround for a fault in Olive.

Each has a test in tests/test_upstream.py that reproduces the fault, and so fails once the workaround can go.
"""

import contextlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from olivepress.basics.files import copy_plain, files_in

LARGEST_KEPT = 600e6
_DROPPED = "dropped.onnx"


def import_olive() -> ModuleType:
    """Olive sends a heartbeat before it reads its opt-out variable. Only `CI` is read in time."""
    with mock.patch.dict(os.environ, CI="1"):
        import olive.workflows
        from olive.telemetry import Telemetry

        Telemetry().disable_telemetry()
    module: ModuleType = olive
    return module


@contextlib.contextmanager
def swallowed_errors_raised() -> Iterator[None]:
    """Olive logs the error of a failing pass and carries on as if nothing had happened."""
    errors: list[BaseException] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.exc_info and record.exc_info[1]:
                errors.append(record.exc_info[1])

    logger = logging.getLogger("olive")
    collector = Collector()
    logger.addHandler(collector)
    try:
        yield
    finally:
        logger.removeHandler(collector)
    if errors:
        raise errors[0]


def drop_unfinished_runs(olive_cache: Path) -> None:
    """Olive ships whatever a killed pass left in its folder, and remembers a failed pass for ever."""
    for run in olive_cache.glob("*/runs/*"):
        try:
            model, _ = (json.loads((run / name).read_bytes()) for name in ("model.json", "run.json"))
        except OSError, ValueError:
            model = {}
        if "config" not in model or any(run.rglob(_DROPPED)):
            shutil.rmtree(run)


def drop_large_weights(folder: Path) -> None:
    """Olive keeps every pass's output for ever. A large one is quick to make again, next to the disk that it takes."""
    for path in folder.rglob("*.onnx.data"):
        if path.stat().st_size > LARGEST_KEPT:
            path.with_name(_DROPPED).touch()
            path.unlink()


@contextlib.contextmanager
def nothing_to_mistake_for_a_path() -> Iterator[None]:
    """Olive turns any option that names a file in the working directory, such as `int4`, into a path."""
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
        yield


def break_hard_links(folder: Path) -> None:
    """Olive's passes share weight files through hard links, which ONNX's loaders refuse to read."""
    for path in files_in(folder).values():
        if path.stat().st_nlink > 1:
            copy_plain(path, path)


@contextlib.contextmanager
def model_builder_mended(scratch: Path) -> Iterator[None]:
    """Olive's ModelBuilder pass patches modules that GenAI no longer has, and skips the step that reads the config.

    When it fails, it also deletes every .bin file at the top of the Hub's cache, so it is given another folder.
    """
    from olive.passes.onnx import model_builder

    run = model_builder.ModelBuilder._run_for_config

    def run_mended(self: Any, *arguments: Any) -> Any:
        from onnxruntime_genai.models import builder

        create = builder.create_model

        def create_parsed(**given: Any) -> None:
            places = ("model_name", "input_path", "output_dir", "precision", "execution_provider", "cache_dir")
            fixed = [str(given.pop(name)) for name in places]
            create(*fixed, **builder.parse_extra_options(*fixed, list(map(_builder_option, given.items()))))

        with (
            mock.patch.object(self, "maybe_patch_quant"),
            mock.patch.object(builder, "create_model", create_parsed),
            mock.patch.object(model_builder, "HF_HUB_CACHE", str(scratch / "model-builder")),
        ):
            return run(self, *arguments)

    with mock.patch.object(model_builder.ModelBuilder, "_run_for_config", run_mended):
        yield


def _builder_option(option: tuple[str, Any]) -> str:
    """As on the builder's command line, where the names have lost their `int4_`."""
    name, value = option
    if isinstance(value, list | tuple):
        value = ("/" if name.endswith("op_types_to_quantize") else ",").join(value)
    return f"{name.removeprefix('int4_')}={str(value).lower() if isinstance(value, bool) else value}"
