"""The mixed-precision recipes that are compared."""

import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from olivepress.basics.cache import scratch_folder
from olivepress.basics.devices import CPU, device_named
from olivepress.basics.errors import OlivepressError, first_line
from olivepress.graph import edit, io
from olivepress.graph.edit import label
from olivepress.graph.feeds import Feeds
from olivepress.graph.float16 import FULL, convert_to_float16, emulate, store_as_float16
from olivepress.runtime.ranges import value_types
from olivepress.runtime.sessions import Session, is_software
from olivepress.search.loss import Reference
from olivepress.search.workers import opened

_PRODUCTS = ("MatMul", "Gemm", "MatMulNBits")
_FAMILIES = {"Add": ("Add",), "layer norms": ("LayerNorm", "RMSNorm"), "Gelu": ("Gelu",)}
_FUSED = ("Norm", "Gelu", "Attention", "Softmax", "Rotary")
_PERCENTILES = (50, 90, 95, 99)
_POSITIONS = 16


@dataclass
class Experiment:
    name: str
    kept: list[str] = field(default_factory=list)
    """The nodes that stay in float32."""
    ends: Literal["none", "logits", "all"] = "logits"
    """The inputs and outputs that stay in float32."""
    weights_only: bool = False

    def convert(self, path: Path) -> ir.Model:
        model = io.load(path)
        graph = model.graph
        floats = {name for name, dtype in value_types(model).items() if dtype == FULL}
        ends = {"none": [], "logits": graph.outputs[:1], "all": [*graph.inputs, *graph.outputs]}[self.ends]
        if self.weights_only:
            for weight in [value for value in graph.initializers.values() if value.name in floats and value.uses()]:
                if len(edit.shape_of(weight)) > 1:
                    store_as_float16(graph, weight)
        else:
            convert_to_float16(graph, floats, set(self.kept), {str(value.name) for value in ends})
        io.tidy(model)
        return model


def _of_types(nodes: Sequence[ir.Node], types: Sequence[str]) -> list[str]:
    return [label(node) for node in nodes if node.op_type in types]


def _types(nodes: Sequence[ir.Node], parts: Sequence[str] = ("",)) -> list[str]:
    return sorted({node.op_type for node in nodes if any(part in node.op_type for part in parts)})


def _last_product(nodes: Sequence[ir.Node]) -> list[str]:
    return _of_types(nodes, _PRODUCTS)[-1:]


def default_experiments(nodes: Sequence[ir.Node]) -> list[Experiment]:
    """`nodes` are those that could be float16."""
    mixed = _last_product(nodes)
    families = {name: _of_types(nodes, kinds) for name, parts in _FAMILIES.items() if (kinds := _types(nodes, parts))}
    if len(families) > 1:
        families[", ".join(families)] = [name for members in families.values() for name in members]
    return [
        Experiment("fp32", list(map(label, nodes)), "all"),
        Experiment("fp16", ends="none"),
        Experiment("fp16, logits in fp32"),
        Experiment("fp16, inputs and outputs in fp32", ends="all"),
        Experiment("fp16 weights, fp32 compute", weights_only=True),
        Experiment("mixed: last MatMul in fp32", mixed),
        *(Experiment(f"mixed, {name} in fp32", mixed + members) for name, members in families.items()),
    ]


def sweeps(nodes: Sequence[ir.Node]) -> list[Experiment]:
    """Each op type alone in float16, and each fused one in float32."""
    others = {kind: [label(node) for node in nodes if node.op_type != kind] for kind in _types(nodes)}
    alone = [Experiment(f"only {kind} in fp16", kept, "all") for kind, kept in others.items()]
    return alone + on_top(Experiment("mixed", _last_product(nodes)), nodes)


def on_top(base: Experiment, nodes: Sequence[ir.Node]) -> list[Experiment]:
    """One more fused op type in float32."""
    more = [Experiment(f"{base.name} + {kind}", base.kept + _of_types(nodes, [kind])) for kind in _types(nodes, _FUSED)]
    return [experiment for experiment in more if set(experiment.kept) > set(base.kept)]


def _run(session: Session, feeds: Feeds) -> Feeds:
    """Logits are cut to their last positions, since a vocabulary's worth for each would not fit in memory."""
    logits = [name for name in session.outputs if "logits" in name][:1]
    outputs = session.run(feeds, logits or None)
    cut = {name: output[:, -_POSITIONS:] if logits and output.ndim == 3 else output for name, output in outputs.items()}
    return {name: np.array(output, np.float32) for name, output in cut.items()}


def record_reference(folder: Path, cases: Sequence[Feeds]) -> None:
    session = Session(folder / io.GRAPH_FILE)
    outputs = [_run(session, case) for case in cases]
    if any(np.isnan(output).any() for by_name in outputs for output in by_name.values()):
        raise OlivepressError("The float32 model gives NaN on these inputs, so there is nothing to compare with.")
    with (folder / "cases.pickle").open("wb") as file:
        pickle.dump((cases, outputs), file)


def _shared(folder: Path) -> tuple[list[Feeds], list[Feeds], Reference]:
    with (folder / "cases.pickle").open("rb") as file:
        cases, outputs = pickle.load(file)
    return cases, outputs, Reference(outputs)


def run_experiment(folder: Path, experiment: dict[str, Any], runs: int, provider: str) -> dict[str, Any]:
    """A failure is a row too."""
    try:
        return _measure(folder, Experiment(**experiment), runs, provider)
    except Exception as error:  # ONNX Runtime's own errors share no base class.
        return {"status": f"failed: {first_line(error)}"[:300]}


def _measure(folder: Path, experiment: Experiment, runs: int, provider: str) -> dict[str, Any]:
    cases, wanted, reference = opened(_shared, folder)
    device = device_named(provider)
    model = experiment.convert(folder / io.GRAPH_FILE)
    size = io.constant_bytes(model.graph) + (folder / io.GRAPH_FILE).stat().st_size
    if device is CPU:
        emulate(model.graph, value_types(model))
    same, gaps, losses, seconds, broken = [], [], [], [], []
    with scratch_folder() as scratch:
        io.save(model, scratch / io.GRAPH_FILE)
        session = Session(scratch / io.GRAPH_FILE, device, threads=1)
        _run(session, cases[0])
        for index, (case, expected) in enumerate(zip(cases, wanted, strict=True)):
            start = time.perf_counter()
            outputs = _run(session, case)
            seconds.append(time.perf_counter() - start)
            want, got = (np.atleast_1d(side[reference.names[0]]) for side in (expected, outputs))
            broken.append(any((np.isfinite(expected[name]) & ~np.isfinite(outputs[name])).any() for name in outputs))
            same.append((want.argmax(-1) == got.argmax(-1)).ravel() & (not broken[-1]))
            if not broken[-1]:
                gaps.append(np.abs(want - got)[np.isfinite(want)].max(initial=0))
                losses.append(reference.loss(index, outputs))
        del session
    percentiles = {rank: float(f"{np.percentile(gaps, rank):.4g}") for rank in _PERCENTILES if gaps}
    return {
        "status": "ok",
        "top1_match_rate": round(float(np.concatenate(same).mean()), 6),
        "top1_match_rate_per_run": [round(float(np.concatenate(same[run::runs]).mean()), 6) for run in range(runs)],
        **{f"diff_{rank}_percentile": percentiles.get(rank) for rank in _PERCENTILES},
        "kl": float(f"{np.mean(losses):.4g}") if losses else None,
        "nan_rate": round(float(np.mean(broken)), 6),
        "latency_ms": round(1000 * float(np.mean(seconds)), 3),
        "onnx_size_in_MB": round(size / 1e6, 3),
        "ran_on": "cpu, emulated" if device is CPU else f"{provider}, software" if is_software(provider) else provider,
    }
