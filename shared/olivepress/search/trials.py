"""Teacher-forced trials: lay out their files once, then answer each from open sessions."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.basics.devices import Device
from olivepress.basics.errors import OlivepressError
from olivepress.graph import io, stages
from olivepress.graph.edit import label
from olivepress.graph.feeds import Feeds
from olivepress.graph.lowering import SWITCHES, add_switches
from olivepress.runtime.ranges import value_types
from olivepress.runtime.sessions import Session
from olivepress.search.choices import Choices
from olivepress.search.loss import Reference
from olivepress.search.workers import opened

SCREENED = 8
"""Groups are tested on this many cases, whose float values at the start of each stage are kept."""
_STAGES, _FEWEST_UNITS = 4, 8


@dataclass
class _Layout:
    cases: list[Feeds]
    outputs: list[str]
    stage_of: list[int]
    """For each switch, the first stage that holds it."""
    stages: int
    device: Device


def lay_out(model: ir.Model, choices: Choices, cases: list[Feeds], device: Device, folder: Path) -> None:
    """Uses the model up."""
    outputs = [value for value in model.graph.outputs if "logits" in str(value.name)][:1] or list(model.graph.outputs)
    model.graph.outputs[:] = outputs
    io.remove_unused(model, inputs_too=True)
    switch_of, nodes = choices.switch_of()[-1][1], list(model.graph)
    types, places = value_types(model), [at for at, node in enumerate(nodes) if label(node) in switch_of]
    step = max(_FEWEST_UNITS, -(-len(places) // _STAGES))
    # Sequences and maps cannot be handed from one stage to the next.
    starts = [0, *places[step::step]] if all(o.name in types for node in nodes for o in node.outputs if o.name) else [0]
    stage_of: dict[int, int] = {}
    for at, stage in enumerate(stages.cut(model, starts, types)):
        stage_of = {switch_of[label(n)]: at for n in stage.graph.all_nodes() if label(n) in switch_of} | stage_of
        for scheme, own in choices.switch_of():
            add_switches(stage, scheme, own)
        io.save_as_it_is(stage, folder / f"stage{at}.onnx")
    first = [stage_of.get(at, len(starts) - 1) for at in range(len(choices.units))] * 2
    layout = _Layout(cases, [str(value.name) for value in outputs], first, len(starts), device)
    (folder / "layout.pickle").write_bytes(pickle.dumps(layout))


class _Bench:
    def __init__(self, folder: Path) -> None:
        self.layout: _Layout = pickle.loads((folder / "layout.pickle").read_bytes())
        # One thread, so that no answer depends on how the cores are shared out.
        self.sessions = [Session(folder / f"stage{at}.onnx", self.layout.device, 1) for at in range(self.layout.stages)]
        self.kept, outputs = list[Feeds](), []
        for case in self.layout.cases:
            values = self.run(case, [], 0)
            self.kept += [values][: SCREENED - len(self.kept)]
            outputs.append({name: values[name] for name in self.layout.outputs})
        if any(np.isnan(x).any() for own in outputs for x in own.values() if x.dtype.kind == "f"):
            raise OlivepressError("The float32 model gives NaN on these samples, so there is nothing to compare with.")
        self.reference = Reference(outputs)

    def run(self, known: Feeds, lowered: list[int], first: int) -> Feeds:
        values = known | {SWITCHES: np.isin(np.arange(len(self.layout.stage_of)), lowered)}
        for session in self.sessions[first:]:
            values |= session.run(values) if session.outputs else {}
        return values


def losses(folder: Path, lowered: list[int], cases: list[int]) -> list[float]:
    """One for each case. The stages before the first lowered unit are not run again."""
    bench: Any = opened(_Bench, folder)
    first, found = min((bench.layout.stage_of[unit] for unit in lowered), default=0), []
    for case in cases:
        known, start = (bench.kept[case], first) if case < SCREENED else (bench.layout.cases[case], 0)
        found.append(bench.reference.loss(case, bench.run(known, lowered, start)))
    return found
