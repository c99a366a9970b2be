"""Every workaround for a fault in Olive, GenAI's builder or mobius.

Each has a test in tests/test_upstream.py that reproduces the fault, and so fails once the workaround can go.
"""

import contextlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from olivepress.basics.files import copy_plain, files_in
from olivepress.basics.source import safetensors_files
from olivepress.bundle import genai_config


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

    logger, collector = logging.getLogger("olive"), Collector()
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
        if "config" not in model:
            shutil.rmtree(run)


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


def export_with_genai_builder(checkpoint: Path, folder: Path) -> None:
    """Olive's ModelBuilder pass fails on current GenAI, so the builder is called directly."""
    from onnxruntime_genai.models import builder

    with tempfile.TemporaryDirectory() as scratch:
        arguments = (str(checkpoint), str(checkpoint), str(folder), "fp32", "cpu", os.path.join(scratch, "cache"))
        # A window-sized cache is not available on WebGPU, and one export serves every device.
        options = builder.parse_extra_options(*arguments, ["hf_token=false", "windowed_kv_cache=false"])
        _flatten_gemma3_rope(options["hf_details"]["hf_config"])
        builder.create_model(*arguments, **options)


def _flatten_gemma3_rope(config: Any) -> None:
    """The builder expects Gemma 3's RoPE settings as they were before transformers 5 nested them."""
    if config.model_type == "gemma3_text":
        nested = config.rope_parameters
        config.rope_local_base_freq = nested["sliding_attention"]["rope_theta"]
        config.rope_parameters = nested["full_attention"]


def export_vision_with_mobius(checkpoint: Path, weights: Mapping[str, Callable[[], Any]]) -> Iterator[tuple[str, Any]]:
    """Olive's MobiusBuilder pass also writes a float decoder, whatever it is asked for, and loads every weight."""
    import mobius
    import torch
    from mobius._weight_loading import apply_weights

    package = mobius.build(str(checkpoint), dtype="f32", execution_provider="cpu", load_weights=False)
    for name, component in (("vision", "vision_encoder"), ("embedding", "embedding")):
        model = package.pop(component)
        empty = [key for key, value in model.graph.initializers.items() if value.const_value is None]
        known = {key: short for key in empty if (short := key.removeprefix(f"{component}.")) in weights}
        apply_weights(model, {key: torch.from_numpy(weights[short]()) for key, short in known.items()})
        yield name, model


def export_with_mobius(checkpoint: Path, folder: Path, context_length: int) -> None:
    """Olive's MobiusBuilder pass fails on a local folder, so mobius is called directly."""
    import mobius
    from mobius.integrations.ort_genai import write_ort_genai_config

    # mobius refuses symbolic links, which is what the Hub's cache is made of.
    weights = list(map(str, safetensors_files(checkpoint)))
    with mock.patch("mobius._weight_loading._local_weight_paths", return_value=weights):
        package = mobius.build(str(checkpoint), dtype="f32", execution_provider="cpu")
    package.save(str(folder), progress_bar=False)
    write_ort_genai_config(package, str(folder), local_config_dir=str(checkpoint))
    config = genai_config.read(folder)
    # mobius names model types that GenAI lacks or runs differently, and claims 4096 positions for shorter models.
    config["model"].update(type="decoder", context_length=context_length)
    genai_config.write(folder, config)
