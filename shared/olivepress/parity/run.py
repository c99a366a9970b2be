"""From a model to its table of float16 experiments, their statistics and the report."""

from pathlib import Path
from typing import Any

from olivepress.basics.cache import scratch_folder
from olivepress.basics.devices import CPU, CUDA, Device
from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.files import empty_folder
from olivepress.basics.ownership import copy_outputs, write_output
from olivepress.graph import io
from olivepress.graph.float16 import FULL
from olivepress.graph.tree import load_graph
from olivepress.interfaces import registry
from olivepress.interfaces.sources import exported, source_of
from olivepress.parity import table
from olivepress.parity.sweep import Sweep
from olivepress.runtime.ranges import value_types
from olivepress.runtime.sessions import best_device
from olivepress.search.inputs import checkpoint_beside, feeds_for_file


def gpu() -> Device:
    if (device := best_device(CUDA)) is CPU:
        raise OlivepressError("--use_gpu needs CUDA or WebGPU, and neither is here. Without it, float16 is emulated.")
    return device


def measure(
    model: str, sweep: Sweep, test_cases: int | None, samples: Path | None, export: Path | None, external: bool
) -> dict[str, Any]:
    path, name = Path(model).expanduser(), model
    with scratch_folder() as folder:
        if path.suffix.lower() == ".onnx":
            if not path.is_file():
                raise UsageError(f"There is no graph {path}.")
            io.save_as_it_is(load_graph(path), graph := folder / io.GRAPH_FILE)
            count, name = sweep.runs * (test_cases or 16), path.name
            cases, inputs = feeds_for_file(graph, checkpoint_beside(path), samples, count)
        else:
            source = source_of(model)
            home, checkpoint = exported(source)
            task = registry.family_of(checkpoint).task
            io.save_as_it_is(io.load(home / io.GRAPH_FILE), folder / io.GRAPH_FILE)
            count = sweep.runs * (test_cases or task.parity_cases)
            cases = task.sample_feeds(home / io.GRAPH_FILE, checkpoint, count, samples)
            name = source.name
            inputs = "samples" if samples else "built-in"
        if len(cases) < sweep.runs:
            raise UsageError(f"There are {len(cases)} samples, too few for {sweep.runs} runs. Lower --runs.")
        found, recommended = sweep.run(folder, cases)
        if export:
            repaired = io.load(folder / io.GRAPH_FILE)
            recommended.apply(repaired.graph, {name for name, dtype in value_types(repaired).items() if dtype == FULL})
            io.tidy(repaired)
            io.save_as_it_is(repaired, empty_folder(folder / "export") / export.name, in_one_file=not external)
            copy_outputs(folder / "export", export.parent)
    shared = {"model_name": name, "inputs": inputs, "test_cases": len(cases) // sweep.runs, "runs": sweep.runs}
    return found | {"rows": [row | shared for row in found["rows"]], "model": name, "inputs": inputs}


def conclude(found: dict[str, Any], csv: Path, write_table: bool) -> dict[str, Any]:
    from olivepress.bundle import report

    pairs = table.pairwise(found["rows"])
    if write_table:
        write_output(csv, table.as_csv(found["rows"], table.COLUMNS))
    write_output(stats := csv.with_suffix(".stats.csv"), table.as_csv(pairs, table.STATS_COLUMNS))
    found = found | {"rows": table.ranked(found["rows"], pairs), "csv": str(csv), "stats": str(stats)}
    # The table alone does not hold the range scan, so ranking it again leaves an earlier report as it is.
    if write_table or not csv.with_suffix(".report.html").exists():
        report.write_parity(csv.with_suffix(".report.html"), found)
    return found | {"report": str(csv.with_suffix(".report.html"))}
