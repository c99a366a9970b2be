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
from olivepress.graph.tree import load_graph
from olivepress.interfaces import registry
from olivepress.interfaces.sources import exported, source_of
from olivepress.parity import experiments, repair, table
from olivepress.parity.experiments import Experiment, record_reference, run_experiment
from olivepress.runtime.sessions import best_device
from olivepress.search.inputs import checkpoint_beside, feeds_for_file
from olivepress.search.workers import Workers

RECOMMENDED = "recommended: range scan and search"
_SEARCHED = "searched: fewest nodes in fp32"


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
        scan = repair.scan(graph, cases)
        if not (nodes := float16.convertible(io.load(graph).graph, scan.peaks)):
            raise OlivepressError("The graph has no float32 node that could be float16.")
        say("Searching for the fewest nodes to keep in float32")
        search = repair.fewest_to_keep(graph, scan, [], self.max_kl, workers=self.workers, scheduler=self.scheduler)
        fewest = search["nodes_to_exclude"]
        recommended = Experiment(RECOMMENDED, list(dict.fromkeys(scan.kept + fewest)), "all")
        todo = [*experiments.default_experiments(nodes), Experiment(_SEARCHED, fewest, "all"), recommended]
        if self.everything:
            todo += experiments.sweeps(nodes)
        record_reference(folder, cases)
        # On a GPU, experiments side by side would spoil each other's latency.
        count = self.workers if self.device is CPU else 1
        with contextlib.closing(Workers(folder, None, count, self.scheduler)) as pool:
            rows = self._rows(pool, todo, 0)
            if self.everything:
                mixed = {experiment.name: experiment for experiment in todo if experiment.name.startswith("mixed")}
                best = next(row for row in table.ranked(rows, table.pairwise(rows)) if row["experiment"] in mixed)
                more = experiments.on_top(mixed[best["experiment"]], nodes)
                rows += self._rows(pool, [experiment for experiment in more if experiment.name not in mixed], len(rows))
        return {"rows": rows, "tensors": scan.tensors(), "fewest_nodes_in_fp32": fewest, "search": search}, recommended

    def _rows(self, pool: Workers, todo: Sequence[Experiment], before: int) -> list[table.Row]:
        settings = {"runs": self.runs, "provider": self.device.provider}
        # Names are left out of the questions, so that equal experiments run once.
        questions = [{"experiment": asdict(experiment) | {"name": ""}, **settings} for experiment in todo]
        answers = pool.ask(run_experiment, questions, "Running the experiments")
        rows = []
        for run_id, (experiment, answer) in enumerate(zip(todo, answers, strict=True), before + 1):
            kept = None if experiment.weights_only else len(experiment.kept)
            rows.append({"run_id": run_id, "experiment": experiment.name, "nodes_in_fp32": kept, **answer})
            if self.verbose:
                say(f"{rows[-1]}, keeping {experiment.kept}")
        return rows


def gpu() -> Device:
    if (device := best_device(CUDA)) is CPU:
        raise OlivepressError("--use_gpu needs CUDA or WebGPU, and neither is here. Without it, float16 is emulated.")
    return device


def measure(
    model: str, sweep: Sweep, test_cases: int | None, samples: Path | None, export: Path | None, external: bool
) -> dict[str, Any]:
    path = Path(model).expanduser()
    with scratch_folder() as folder:
        graph = folder / io.GRAPH_FILE
        if path.suffix.lower() == ".onnx":
            if not path.is_file():
                raise UsageError(f"There is no graph {path}.")
            io.save_as_it_is(load_graph(path), graph)
            cases, inputs = feeds_for_file(graph, checkpoint_beside(path), samples, sweep.runs * (test_cases or 16))
            name = path.name
        else:
            source = source_of(model)
            home, checkpoint = exported(source)
            task = registry.family_of(checkpoint).task
            io.save_as_it_is(io.load(home / io.GRAPH_FILE), graph)
            count = sweep.runs * (test_cases or task.parity_cases)
            cases = task.sample_feeds(home / io.GRAPH_FILE, checkpoint, count, samples)
            name = source.name
            inputs = "samples" if samples else "built-in"
        if len(cases) < sweep.runs:
            raise UsageError(f"There are {len(cases)} samples, too few for {sweep.runs} runs. Lower --runs.")
        findings, recommended = sweep.run(folder, cases)
        if export:
            repaired = recommended.convert(graph)
            io.save_as_it_is(repaired, empty_folder(folder / "export") / export.name, in_one_file=not external)
            copy_outputs(folder / "export", export.parent)
    shared = {"model_name": name, "inputs": inputs, "test_cases": len(cases) // sweep.runs, "runs": sweep.runs}
    return findings | {"rows": [row | shared for row in findings["rows"]], "model": name, "inputs": inputs}


def conclude(found: dict[str, Any], csv: Path, write_table: bool) -> dict[str, Any]:
    from olivepress.bundle import report

    pairs = table.pairwise(found["rows"])
    if write_table:
        write_output(csv, table.as_csv(found["rows"], table.COLUMNS))
    stats = csv.with_suffix(".stats.csv")
    write_output(stats, table.as_csv(pairs, table.STATS_COLUMNS))
    found = found | {"rows": table.ranked(found["rows"], pairs), "csv": str(csv), "stats": str(stats)}
    page = csv.with_suffix(".report.html")
    # The table alone does not hold the range scan, so ranking it again leaves an earlier report as it is.
    if write_table or not page.exists():
        report.write_parity(page, found)
    return found | {"report": str(page)}
