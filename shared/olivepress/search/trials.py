"""Teacher-forced trials: lay out their files once, then answer each from open sessions."""

import math
import pickle
from dataclasses import dataclass
from pathlib import Path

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
_STAGES = 4
_FEWEST_UNITS = 8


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
    _, switch_of = choices.switch_of()[-1]
    types = value_types(model)
    places = [place for place, node in enumerate(model.graph) if label(node) in switch_of]
    step = max(_FEWEST_UNITS, math.ceil(len(places) / _STAGES))
    # Sequences and maps cannot be handed from one stage to the next.
    all_tensors = all(value.name in types for node in model.graph for value in node.outputs if value.name)
    starts = [0, *places[step::step]] if all_tensors else [0]
    stage_of: dict[int, int] = {}
    for index, stage in enumerate(stages.cut(model, starts, types)):
        for name in switch_of.keys() & map(label, stage.graph.all_nodes()):
            stage_of.setdefault(switch_of[name], index)
        for scheme, switches in choices.switch_of():
            add_switches(stage, scheme, switches)
        io.save_as_it_is(stage, folder / f"stage{index}.onnx")
    # A unit's finer form has a switch too, in the same stage.
    first = [stage_of.get(unit, len(starts) - 1) for unit in range(len(choices.units))] * 2
    layout = _Layout(cases, [str(value.name) for value in outputs], first, len(starts), device)
    (folder / "layout.pickle").write_bytes(pickle.dumps(layout))


class _Bench:
    def __init__(self, folder: Path) -> None:
        self.layout: _Layout = pickle.loads((folder / "layout.pickle").read_bytes())
        paths = [folder / f"stage{index}.onnx" for index in range(self.layout.stages)]
        # One thread, so that no answer depends on how the cores are shared out.
        self.sessions = [Session(path, self.layout.device, 1) for path in paths]
        self.kept: list[Feeds] = []
        outputs = []
        for case in self.layout.cases:
            values = self.run(case, [], 0)
            if len(self.kept) < SCREENED:
                self.kept.append(values)
            outputs.append({name: values[name] for name in self.layout.outputs})
        if any(np.isnan(array).any() for case in outputs for array in case.values() if array.dtype.kind == "f"):
            raise OlivepressError("The float32 model gives NaN on these samples, so there is nothing to compare with.")
        self.reference = Reference(outputs)

    def run(self, known: Feeds, lowered: list[int], first: int) -> Feeds:
        values = known | {SWITCHES: np.isin(np.arange(len(self.layout.stage_of)), lowered)}
        for session in self.sessions[first:]:
            values |= session.run(values) if session.outputs else {}
        return values

    def loss(self, case: int, lowered: list[int]) -> float:
        """The stages before the first lowered unit are not run again."""
        if case >= SCREENED:
            return self.reference.loss(case, self.run(self.layout.cases[case], lowered, 0))
        first = min((self.layout.stage_of[unit] for unit in lowered), default=0)
        return self.reference.loss(case, self.run(self.kept[case], lowered, first))


def losses(folder: Path, lowered: list[int], cases: list[int]) -> list[float]:
    bench = opened(_Bench, folder)
    return [bench.loss(case, lowered) for case in cases]
