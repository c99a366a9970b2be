"""Check a float16 bundle where no real GPU can run all of its checks."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from olivepress.basics.cache import scratch_folder
from olivepress.basics.checks import Check
from olivepress.basics.devices import CPU
from olivepress.basics.files import copy_plain, files_in
from olivepress.bundle import contents, plain
from olivepress.graph import io
from olivepress.graph.emulation import emulate
from olivepress.graph.float16 import HALF
from olivepress.methods.ranges import value_types
from olivepress.runtime.sessions import is_software


def load_checked[Model: Any](
    bundle: Path,
    provider: str | None,
    load: Callable[[Path, str | None], Model],
    briefly: Callable[[Model], list[Check]],
) -> tuple[Model, list[Check]]:
    """The model for all other checks, and those of float16 arithmetic if that model does not show it.

    A software adapter writes about a token a second, so it runs only `briefly`. Without one, the CPU emulates.
    """
    model = load(bundle, provider)
    if is_software(model.provider) and provider is None:
        checks = briefly(model)
    elif model.provider == CPU.provider and _computes_in_half(bundle):
        del model
        with scratch_folder() as folder:
            _write_emulated(bundle, folder)
            checks = [replace(check, name=f"emulated {check.name}") for check in briefly(load(folder, CPU.provider))]
    else:
        return model, []
    return load(bundle, CPU.provider), checks


def _computes_in_half(bundle: Path) -> bool:
    graphs = [io.load(bundle / name).graph for name in plain.graph_names(bundle)]
    casts = [node.attributes.get_int("to") for graph in graphs for node in graph if node.op_type == "Cast"]
    return HALF in casts or any(value.dtype == HALF for graph in graphs for value in (*graph.inputs, *graph.outputs))


def _write_emulated(bundle: Path, folder: Path) -> None:
    heavy = contents.model_files(bundle)
    for name, path in files_in(bundle).items():
        if name not in heavy:
            copy_plain(path, folder / name)
    for name in plain.graph_names(bundle):
        model = io.load(bundle / name)
        emulate(model.graph, value_types(model))
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        io.save(model, folder / name)
