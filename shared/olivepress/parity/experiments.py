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
PERCENTILES = (50, 90, 95, 99)
_POSITIONS = 16


@dataclass
class Experiment:
    name: str
    kept: list[str] = field(default_factory=list)
    """The nodes that stay in float32."""
    ends: Literal["none", "logits", "all"] = "logits"
    """The inputs and outputs that stay in float32."""
    weights_only: bool = False

    def apply(self, graph: ir.Graph, floats: set[str]) -> None:
        ends = {"none": [], "logits": graph.outputs[:1], "all": [*graph.inputs, *graph.outputs]}[self.ends]
        if self.weights_only:
            for weight in [value for value in graph.initializers.values() if value.name in floats and value.uses()]:
                if len(edit.shape_of(weight)) > 1:
                    store_as_float16(graph, weight)
        else:
            convert_to_float16(graph, floats, set(self.kept), {str(value.name) for value in ends})


def _of_types(nodes: Sequence[ir.Node], types: Sequence[str]) -> list[str]:
    return [label(node) for node in nodes if node.op_type in types]


def _types(nodes: Sequence[ir.Node], parts: Sequence[str] = ("",)) -> list[str]:
    return sorted({node.op_type for node in nodes if any(part in node.op_type for part in parts)})


def _mixed(nodes: Sequence[ir.Node]) -> list[str]:
    return _of_types(nodes, _PRODUCTS)[-1:]


def default_experiments(nodes: Sequence[ir.Node]) -> list[Experiment]:
    """`nodes` are those that could be float16."""
    mixed = _mixed(nodes)
    families = {name: own for name, parts in _FAMILIES.items() if (own := _of_types(nodes, _types(nodes, parts)))}
    if len(families) > 1:
        families[", ".join(families)] = [name for own in families.values() for name in own]
    return [
        Experiment("fp32", list(map(label, nodes)), "all"),
        Experiment("fp16", ends="none"),
        Experiment("fp16, logits in fp32"),
        Experiment("fp16, inputs and outputs in fp32", ends="all"),
        Experiment("fp16 weights, fp32 compute", weights_only=True),
        Experiment("mixed: last MatMul in fp32", mixed),
        *(Experiment(f"mixed, {name} in fp32", mixed + own) for name, own in families.items()),
    ]


def sweeps(nodes: Sequence[ir.Node]) -> list[Experiment]:
    """Each op type alone in float16, and each fused one in float32."""
    alone = {kind: [label(node) for node in nodes if node.op_type != kind] for kind in _types(nodes)}
    return [Experiment(f"only {kind} in fp16", kept, "all") for kind, kept in alone.items()] + on_top(
        Experiment("mixed", _mixed(nodes)), nodes
    )


def on_top(base: Experiment, nodes: Sequence[ir.Node]) -> list[Experiment]:
    """One more fused op type in float32."""
    more = {kind: _of_types(nodes, [kind]) for kind in _types(nodes, _FUSED)}
    return [
        Experiment(f"{base.name} + {kind}", base.kept + own) for kind, own in more.items() if set(own) - set(base.kept)
    ]


def _run(session: Session, feeds: Feeds) -> Feeds:
    """Logits are cut to their last positions, since a vocabulary's worth for each would not fit in memory."""
    logits = [name for name in session.outputs if "logits" in name][:1]
    outputs = session.run(feeds, logits or None)
    return {
        name: np.array(x[:, -_POSITIONS:] if logits and x.ndim == 3 else x, np.float32) for name, x in outputs.items()
    }


def record_reference(folder: Path, cases: Sequence[Feeds]) -> None:
    session = Session(folder / io.GRAPH_FILE)
    outputs = [_run(session, case) for case in cases]
    if any(np.isnan(x).any() for own in outputs for x in own.values()):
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
    (cases, wanted, reference), device = opened(_shared, folder), device_named(provider)
    model = io.load(folder / io.GRAPH_FILE)
    experiment.apply(model.graph, {name for name, dtype in value_types(model).items() if dtype == FULL})
    io.tidy(model)
    size = io.constant_bytes(model.graph) + (folder / io.GRAPH_FILE).stat().st_size
    if device is CPU:
        emulate(model.graph, value_types(model))
    same, gaps, losses, seconds, broken = [], [], [], [], []
    with scratch_folder() as scratch:
        io.save(model, scratch / io.GRAPH_FILE)
        session = Session(scratch / io.GRAPH_FILE, device, threads=1)
        _run(session, cases[0])
        for at, (case, outputs) in enumerate(zip(cases, wanted, strict=True)):
            start, found = time.perf_counter(), _run(session, case)
            seconds.append(time.perf_counter() - start)
            want, got = (np.atleast_1d(own[reference.names[0]]) for own in (outputs, found))
            broken.append(any((np.isfinite(outputs[name]) & ~np.isfinite(x)).any() for name, x in found.items()))
            same.append((want.argmax(-1) == got.argmax(-1)).ravel() & (not broken[-1]))
            if not broken[-1]:
                gaps.append(np.abs(want - got)[np.isfinite(want)].max(initial=0))
                losses.append(reference.loss(at, found))
        del session
    by_run = [float(np.concatenate(same[run::runs]).mean()) for run in range(runs)]
    return {
        "status": "ok",
        "top1_match_rate": round(float(np.concatenate(same).mean()), 6),
        "top1_match_rate_per_run": [round(rate, 6) for rate in by_run],
        **{f"diff_{at}_percentile": float(f"{np.percentile(gaps, at):.4g}") if gaps else None for at in PERCENTILES},
        "kl": float(f"{np.mean(losses):.4g}") if losses else None,
        "nan_rate": round(float(np.mean(broken)), 6),
        "latency_ms": round(1000 * float(np.mean(seconds)), 3),
        "onnx_size_in_MB": round(size / 1e6, 3),
        "ran_on": "cpu, emulated" if device is CPU else f"{provider}{', software' * is_software(provider)}",
    }
