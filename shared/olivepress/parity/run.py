"""Run every experiment on one graph."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from olivepress.basics.cache import scratch_folder
from olivepress.basics.devices import CPU, CUDA, Device
from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.files import empty_folder
from olivepress.basics.ownership import copy_outputs, write_output
from olivepress.basics.progress import say
from olivepress.graph import float16, io
from olivepress.graph.feeds import Feeds
from olivepress.graph.float16 import FULL
from olivepress.graph.tree import load_graph
from olivepress.interfaces import registry
from olivepress.interfaces.sources import exported, source_of
from olivepress.parity import experiments, repair, table
from olivepress.parity.experiments import Experiment, record_reference, run_experiment
from olivepress.runtime.ranges import value_types
from olivepress.runtime.sessions import best_device
from olivepress.search.inputs import checkpoint_beside, feeds_for_file
from olivepress.search.workers import Workers

RECOMMENDED = "recommended: range scan and search"


@dataclass
class Sweep:
    runs: int
    device: Device
    everything: bool
    max_kl: float
    workers: int | None
    scheduler: str | None
    verbose: bool

    def run(self, folder: Path, cases: Sequence[Feeds]) -> tuple[dict[str, Any], Experiment]:
        """`folder` is ours, and holds the graph. Returns the findings, and the experiment to ship."""
        graph = folder / io.GRAPH_FILE
        found = repair.scan(graph, cases)
        if not (nodes := float16.convertible(io.load(graph).graph, found.peaks)):
            raise OlivepressError("The graph has no float32 node that could be float16.")
        say("Searching for the fewest nodes to keep in float32")
        search = repair.fewest_to_keep(graph, found, [], self.max_kl, workers=self.workers, scheduler=self.scheduler)
        fewest = search["nodes_to_exclude"]
        recommended = Experiment(RECOMMENDED, list(dict.fromkeys(found.kept + fewest)), "all")
        todo = [
            *experiments.default_experiments(nodes),
            Experiment("searched: fewest nodes in fp32", fewest, "all"),
            recommended,
        ]
        record_reference(folder, cases)
        # On a GPU, experiments side by side would spoil each other's latency.
        count = self.workers if self.device is CPU else 1
        with contextlib.closing(Workers(folder, None, count, self.scheduler)) as pool:
            rows = self._rows(pool, todo + experiments.sweeps(nodes) * self.everything, 0)
            if self.everything:
                known = {
                    own.name: own for own in todo[5:-2] + experiments.on_top(Experiment("mixed", todo[5].kept), nodes)
                }
                best = next(row for row in table.ranked(rows, table.pairwise(rows)) if row["experiment"] in known)
                more = experiments.on_top(known[best["experiment"]], nodes)
                rows += self._rows(pool, [own for own in more if own.name not in known], len(rows))
        return {"rows": rows, "tensors": found.tensors(), "fewest_nodes_in_fp32": fewest, "search": search}, recommended

    def _rows(self, pool: Workers, todo: Sequence[Experiment], before: int) -> list[table.Row]:
        rows: list[table.Row] = []
        # Names are left out of the questions, so that equal experiments run once.
        questions = [
            {"experiment": asdict(own) | {"name": ""}, "runs": self.runs, "provider": self.device.provider}
            for own in todo
        ]
        for own, answer in zip(todo, pool.ask(run_experiment, questions, "Running the experiments"), strict=True):
            kept = None if own.weights_only else len(own.kept)
            rows.append({"run_id": before + len(rows) + 1, "experiment": own.name, "nodes_in_fp32": kept, **answer})
            if self.verbose:
                say(f"{rows[-1]}, keeping {own.kept}")
        return rows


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
