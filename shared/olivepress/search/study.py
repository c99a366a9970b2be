"""A whole search on a user's graphs and samples: choose the nodes, then compare float32, full int8 and the result."""

import contextlib
import pickle
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from olivepress.basics.devices import Device
from olivepress.basics.errors import OlivepressError, UsageError, nearest
from olivepress.basics.files import empty_folder
from olivepress.basics.progress import say
from olivepress.basics.samples import Example
from olivepress.graph import io, lowering
from olivepress.graph.int8 import BlockInt8
from olivepress.graph.lowering import Scheme, Unit
from olivepress.graph.tree import load_graph, load_with_files
from olivepress.search import trials
from olivepress.search.choices import Choices
from olivepress.search.inputs import SINGLE, Subject, inputs_for, teacher_forced
from olivepress.search.loss import measure_for
from olivepress.search.metrics import Scores
from olivepress.search.options import Limits, Metric, SearchConfig
from olivepress.search.smooth import allow_blocks, mean_losses, search_smoothly
from olivepress.search.two_stage import TwoStage
from olivepress.search.workers import Workers, opened

_HELD_OUT_SHARE = 4
_MOST_SEARCHED = 64


class Study:
    """`work` is for its files alone. Units are numbered across the parts, and named `part:node`."""

    def __init__(
        self,
        config: SearchConfig,
        graphs: Mapping[str, Path],
        checkpoint: Path | None,
        examples: Sequence[Example],
        device: Device,
        work: Path,
    ) -> None:
        self.config = config
        self.graphs = graphs
        self.work = work
        self.parts = {part: load_graph(path) for part, path in graphs.items()}
        scheme = config.scheme()
        self.units = self._units(scheme)
        self.choices = Choices(scheme, self.units)
        self._require_something_to_search()
        first_graph = next(iter(self.parts.values())).graph
        self.inputs = inputs_for(first_graph, checkpoint, config.max_generation_length, config.task)
        sources = self.inputs.feeds(examples)
        # Files are often sorted by topic or speaker.
        order = np.random.default_rng(0).permutation(len(examples)).tolist()
        self.examples = [examples[index] for index in order]
        writer = None if SINGLE in graphs else self.inputs.writer
        has_references = any(example.reference is not None for example in examples)
        gives_vectors = not (writer or has_references or _ends_in_classes(first_graph))
        default: Metric = self.inputs.decoded_metric if writer else "cosine" if gives_vectors else "accuracy"
        self.metrics = list(dict.fromkeys([config.primary_metric or (config.metrics or [default])[0], *config.metrics]))
        if "cosine" in self.metrics and (writer or has_references or len(self.metrics) > 1):
            raise UsageError("The metric cosine goes alone, and is for one graph whose samples have no references.")
        ordered = [sources[index] for index in order]
        self.subject = Subject(ordered, writer, config.with_past, device, "cosine" in self.metrics)
        held_out = 0 if config.is_two_stage else max(len(examples) // _HELD_OUT_SHARE, len(examples) - _MOST_SEARCHED)
        self.searched = range(len(examples) - held_out)
        self.held_out = range(len(self.searched), len(examples))
        self._runs: dict[frozenset[int], dict[str, Any]] = {}

        say("Running the float32 model")
        model = self.subject.open(list(graphs.values()))
        self._wiring = getattr(model, "wiring", None)
        self.fp32: dict[str, Any] = self._run(model) | {"bytes": _bytes_of(graphs.values())}
        self.set_source_texts(self.fp32["texts"])

    def _units(self, scheme: Scheme) -> list[Unit]:
        return [
            replace(unit, names=[f"{part}:{name}" for name in unit.names])
            for part, model in self.parts.items()
            for unit in lowering.find_units(model.graph, scheme, self.config.enable_subgraph)
        ]

    def allow_blocks(self, limits: Limits) -> None:
        allow_blocks(self.choices, self._units(BlockInt8()), self.real([])["bytes"], limits)

    def set_source_texts(self, texts: list[str]) -> None:
        """They stand in where a sample has no reference."""
        self.fp32["texts"] = texts
        self.wanted = list(texts)
        for row, example in enumerate(self.examples):
            if example.reference is not None:
                self.wanted[row] = self.inputs.comparable(example.reference, self.subject.writer is not None)

    def _require_something_to_search(self) -> None:
        present = {node.op_type for model in self.parts.values() for node in model.graph.all_nodes()}
        known = present | {schema.name for schema in onnx.defs.get_all_schemas()}
        for kind in self.config.candidate_op_types:
            if kind not in known:
                raise UsageError(f"candidate_op_types: there is no operator {kind!r}. {nearest(kind, known)}"[:300])
        if not self.units:
            raise OlivepressError("Nothing would be quantized: no MatMul, Gemm or Gather has a float32 weight.")

    def free(self) -> dict[str, list[int]]:
        """The units that may be spared, by part."""
        targets = [part for part in self.parts if self.config.search_target in (part, "both") or part == SINGLE]
        types = set(self.config.candidate_op_types)
        candidates = {index: unit.names[0] for index, unit in enumerate(self.units) if types & set(unit.op_types)}
        return {part: [unit for unit, name in candidates.items() if name.startswith(f"{part}:")] for part in targets}

    def _run(self, model: Any) -> dict[str, Any]:
        start = time.perf_counter()
        answers = self.subject.answers(model, self.searched) + self.subject.answers(model, self.held_out)
        return {"answers": answers, "seconds": time.perf_counter() - start, "texts": self.texts(answers)}

    def texts(self, answers: Sequence[Any]) -> list[Any]:
        """Vectors stay as they are."""
        if self.subject.gives_vectors:
            return list(answers)
        return [self.inputs.text(answer, self.subject.writer is not None) for answer in answers]

    def real(self, spared: Sequence[int]) -> dict[str, Any]:
        """Write the graphs as they would ship, and run them."""
        if (key := frozenset(spared)) not in self._runs:
            folder = empty_folder(self.work / f"candidate{len(self._runs)}")
            paths = []
            for part, path in self.graphs.items():
                model = self.parts[part].clone()
                self.choices.apply(model, spared, f"{part}:")
                paths.append(folder / f"{path.stem}.{self.config.quant_type}_dynamic_final.onnx")
                io.save_as_it_is(model, paths[-1], in_one_file=True)
            self._runs[key] = self._run(self.subject.open(paths)) | {"bytes": _bytes_of(paths), "folder": folder}
        return self._runs[key]

    def scores(self, texts: Sequence[str], rows: Sequence[int], metric: Metric | None = None) -> Scores:
        return Scores(metric or self.metrics[0], [self.wanted[row] for row in rows], [texts[row] for row in rows])

    @contextlib.contextmanager
    def _workers(self, folder: Path, state: Path) -> Iterator[Workers]:
        count = self.config.workers if self.config.multiprocessing else 1
        with contextlib.closing(Workers(folder, state, count, self.config.scheduler)) as workers:
            if workers.resumed:
                say(f"Resuming after {workers.resumed} trials")
            yield workers

    def search(self, state: Path) -> tuple[list[int], dict[str, Any]]:
        """The units to spare, and notes on how they were found."""
        strategy = self._in_two_stages if self.config.is_two_stage else self._smoothly
        return strategy(empty_folder(self.work / "trials"), state)

    def _smoothly(self, folder: Path, state: Path) -> tuple[list[int], dict[str, Any]]:
        limits = self.config.limits()
        joined, cases = teacher_forced(self.parts, self.subject, self.fp32["answers"], self._wiring)
        self.allow_blocks(limits)
        measure = measure_for(str(output.name) for output in joined.graph.outputs)
        trials.lay_out(joined, self.choices, cases[: 2 * _MOST_SEARCHED], self.subject.device, folder)
        size = self.real([])["bytes"]
        free = [unit for units in self.free().values() for unit in units]
        with self._workers(folder, state) as workers:
            ranking, notes_on = search_smoothly(workers, self.choices, free, size, len(self.searched), limits, measure)
            finalists = [[], ranking.curve[len(ranking.curve) // 2][0], ranking.spared]
            lowered = [self.choices.switches(finalist) for finalist in finalists]
            unseen = mean_losses(workers, self.held_out[:_MOST_SEARCHED] or self.searched, lowered)
        say("Confirming the finalists")
        scores = [self.scores(self.real(finalist)["texts"], self.held_out or self.searched) for finalist in finalists]
        spared = ranking.spared
        # The task metric overrules KL only where its difference is no noise.
        for finalist, score in reversed(list(zip(finalists, scores, strict=True))):
            if len(finalist) < len(ranking.spared) and score.against(scores[-1])["verdict"] == "better":
                spared = finalist
        kl = {"quantized": unseen[0], "final": unseen[finalists.index(spared)]}
        return spared, notes_on(spared) | {
            "strategy": "kl",
            "held_out_kl": kl,
            "trials": workers.trials + workers.resumed,
        }

    def _in_two_stages(self, folder: Path, state: Path) -> tuple[list[int], dict[str, Any]]:
        for index, (part, whole) in enumerate(self.parts.items()):
            model = whole.clone()
            lowering.add_switches(model, *self.choices.switch_of(f"{part}:")[-1])
            io.save_as_it_is(model, folder / f"part{index}.onnx")
        (folder / "subject.pickle").write_bytes(pickle.dumps((self.subject, len(self.units))))
        first = self.config.strategy_stage1 or "first"
        second = self.config.strategy_stage2 or "relaxed"
        with self._workers(folder, state) as workers:

            def score(choices: Sequence[Sequence[int]]) -> list[float]:
                runs = workers.ask(_answers, [{"lowered": self.choices.switches(choice)} for choice in choices])
                scored = [self.scores(self.texts(answers), self.searched) for answers in runs]
                return [scores.sign * scores.value for scores in scored]

            limits = self.config.candidate_op_types, self.config.max_nodes_to_exclude
            strategy = TwoStage(self.units, score, first, self.config.target, second, *limits, workers.count)
            spared, alone, broad = strategy.search(self.free())
        return spared, {
            **{f"{part}_nodes_against_fp32_partner": self.choices.names(alone[part], f"{part}:") for part in alone},
            "strategy": f"{first}, {second}",
            "stage1": self.summary(self.real(broad)) | {"nodes": sum(len(self.units[unit].names) for unit in broad)},
            "trials": workers.trials + workers.resumed,
        }

    def summary(self, run: dict[str, Any]) -> dict[str, Any]:
        metrics = {metric: self.scores(run["texts"], range(len(self.wanted)), metric).value for metric in self.metrics}
        return {"metrics": metrics, "seconds": round(run["seconds"], 3), "megabytes": round(run["bytes"] / 1e6, 3)}

    def compare(self, spared: Sequence[int]) -> dict[str, Any]:
        runs = {"fp32": self.fp32, "quantized": self.real([]), "final": self.real(spared)}
        rows = self.held_out or self.searched
        fp32, quantized, final = (self.scores(run["texts"], rows) for run in runs.values())
        return {name: self.summary(run) for name, run in runs.items()} | {
            "primary_metric": self.metrics[0],
            "confirmation": {
                "samples": len(rows),
                "held_out": bool(self.held_out),
                "final_against_quantized": final.against(quantized),
                "final_against_fp32": final.against(fp32),
            },
        }


def _ends_in_classes(graph: ir.Graph) -> bool:
    """Otherwise the largest number of its output means nothing, as in an embedding."""
    output = graph.outputs[0]
    last = output.producer()
    is_named = re.search("logit|prob|class|label|score", str(output.name), re.IGNORECASE)
    return bool(is_named) or (last is not None and last.op_type in ("Softmax", "LogSoftmax", "ArgMax"))


def _bytes_of(graphs: Iterable[Path]) -> int:
    """Two graphs may read one weight file."""
    return sum(file.stat().st_size for file in {file for path in graphs for file in load_with_files(path)[1]})


def _switchable(folder: Path) -> tuple[Subject, int, Any]:
    subject, units = pickle.loads((folder / "subject.pickle").read_bytes())
    return subject, units, subject.open(sorted(folder.glob("part*.onnx")), threads=1)


def _answers(folder: Path, lowered: list[int]) -> list[list[int]]:
    subject, units, model = opened(_switchable, folder)
    return list(subject.answers(model, range(len(subject.sources)), switches=np.isin(np.arange(units), lowered)))
