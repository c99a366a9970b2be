"""Run every experiment on one graph."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from olivepress.basics.devices import CPU, Device
from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import say
from olivepress.graph import float16, io
from olivepress.graph.feeds import Feeds
from olivepress.parity import experiments, repair, table, trial
from olivepress.parity.experiments import Experiment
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
        trial.record_reference(folder, cases)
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
        for own, answer in zip(todo, pool.ask(trial.run_experiment, questions, "Running the experiments"), strict=True):
            kept = None if own.weights_only else len(own.kept)
            rows.append({"run_id": before + len(rows) + 1, "experiment": own.name, "nodes_in_fp32": kept, **answer})
            if self.verbose:
                say(f"{rows[-1]}, keeping {own.kept}")
        return rows
