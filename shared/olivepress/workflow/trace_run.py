"""From a bundle to its trace. The float source is made by the bundle's own recipe, less the passes that round."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from olivepress.basics.cache import scratch_folder
from olivepress.basics.devices import device_named
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import key_of
from olivepress.basics.layouts import readable
from olivepress.basics.progress import track
from olivepress.basics.source import Source
from olivepress.basics.toolchain import toolchain_key
from olivepress.bundle import genai_config, plain
from olivepress.bundle.manifest import Manifest
from olivepress.graph import io
from olivepress.methods.any_graph.tree import load_graph
from olivepress.methods.search.inputs import checkpoint_beside, feeds_for_file
from olivepress.methods.trace.measure import GraphTrace
from olivepress.workflow.config import TAKE_SAMPLES
from olivepress.workflow.plan import apply_flags, read_plan

_ROUNDING = (*TAKE_SAMPLES, "Float16", "QuantizeGraph")


def trace_file(quantized: Path, source: Path, samples: Path | None, count: int) -> list[dict[str, Any]]:
    with scratch_folder() as folder:
        for name, path in (("source", source), ("quantized", quantized)):
            io.save_as_it_is(load_graph(path), folder / f"{name}.onnx")
        traced = GraphTrace(folder / "source.onnx", folder / "quantized.onnx")
        for case in track(
            feeds_for_file(folder / "source.onnx", checkpoint_beside(source), samples, count)[0], "Tracing"
        ):
            traced.add(case, case)
        return _required(traced.rows())


def trace_bundle(
    bundle: Path, made: Manifest, configs: list[Path], source: Source, samples: Path | None, count: int
) -> list[dict[str, Any]]:
    from olivepress.methods.trace import feeds

    checkpoint = readable(source.fetch())
    cases, names = (
        feeds.first_values(bundle, checkpoint, samples, count),
        feeds.in_running_order(plain.graph_names(bundle)),
    )
    head_size = 0 if plain.is_plain(bundle) else genai_config.read(bundle)["model"]["decoder"].get("head_size", 0)
    with _float_twin(made, configs, source, checkpoint) as twin:
        traces = {name: GraphTrace(twin / name, bundle / name) for name in names}
        for case in track(cases, "Tracing"):
            theirs, ours = dict(case), dict(case)
            for own in traces.values():
                found = own.add(
                    feeds.feeds_of(own.source.graph, theirs, head_size),
                    feeds.feeds_of(own.quantized.graph, ours, head_size),
                )
                theirs, ours = theirs | found[0], ours | found[1]
        return _required([{"graph": name, **row} for name, own in traces.items() for row in own.rows()])


def _required(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not rows:
        raise OlivepressError(
            "No layer of the float model could be found again in the quantized one. Is it the source?"
        )
    return rows


@contextlib.contextmanager
def _float_twin(made: Manifest, configs: list[Path], source: Source, checkpoint: Path) -> Iterator[Path]:
    from olivepress.workflow import runner, tasks

    plan = read_plan(configs, device_named(made.device), str(checkpoint))
    apply_flags(plan, None, None, made.steps.get("QuantizeWeights", {}).get("effort"))
    for config in plan.configs:
        lossy = config.passes_of_type(*_ROUNDING)
        config.content["passes"] = {name: step for name, step in config.content["passes"].items() if step not in lossy}
        for step in config.content["passes"].values():
            step.pop("int8_cache", None)
    with scratch_folder() as twin:
        with runner.run_plan(plan, checkpoint, key_of(source.revision, toolchain_key())) as (folders, _):
            tasks.gather(plan, folders, checkpoint, twin)
        yield twin
