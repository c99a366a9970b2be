"""The two-stage strategies: spare whole op types, then drop nodes from that list. They go by the task metric."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from olivepress.basics.progress import say, track
from olivepress.graph.lowering import Unit
from olivepress.search.ranking import fitting, without


@dataclass
class TwoStage:
    units: Sequence[Unit]
    score: Callable[[Sequence[Sequence[int]]], list[float]]
    """For each set of spared units. Higher is better."""
    first_stage: str
    target: float
    second_stage: str
    op_types: Sequence[str]
    max_nodes: int | None
    at_once: int
    """How many trials to run ahead. The answer is that of one at a time."""

    def search(self, parts: Mapping[str, list[int]]) -> tuple[list[int], dict[str, list[int]], list[int]]:
        """The units to spare, each part's list against a float32 partner, and the list of stage 1."""
        broad: list[int] = []
        alone = {}
        for part, free in parts.items():
            say(f"Searching the {part} against a float32 partner")
            partner = [unit for unit in range(len(self.units)) if unit not in free]
            by_type = self._spare_types(free, partner)
            broad += by_type
            alone[part] = self._prune(by_type, partner)
        say("Pruning against the quantized partner")
        spared = self._prune([unit for units in alone.values() for unit in units], [])
        ours, theirs = self.score([spared, broad])
        return self._capped(spared if ours >= theirs else self._prune(broad, [])), alone, broad

    def _spare_types(self, free: list[int], partner: list[int]) -> list[int]:
        lowered, whole = self.score([partner, partner + free])
        if lowered >= whole:
            return []
        goal = lowered + self.target * (whole - lowered) if self.first_stage == "percent" else whole
        by_type = [[unit for unit in free if kind in self.units[unit].op_types] for kind in self.op_types]
        best, top = list[int](), lowered
        tried: list[int] = []
        for units in filter(None, by_type):
            tried = units if self.first_stage == "best" else sorted({*tried, *units})
            if (score := self.score([partner + tried])[0]) > top:
                best, top = tried, score
            if top >= min(goal, whole) or (best and self.first_stage == "first"):
                break
        return best

    def _prune(self, spared: list[int], fixed: list[int]) -> list[int]:
        (top,) = self.score([fixed + spared])
        waiting = list(spared)
        for index, unit in enumerate(track(waiting, "Dropping nodes")):
            # Between drops, the trials that ran ahead are still the right ones.
            ahead = waiting[index : index + self.at_once - index % self.at_once]
            score = self.score([fixed + without(spared, dropped) for dropped in ahead])[0]
            if score > top or (score == top and self.second_stage == "relaxed"):
                spared, top = without(spared, unit), score
        return spared

    def _capped(self, spared: list[int]) -> list[int]:
        """Keeps those that are missed most."""
        if self.max_nodes is None or sum(len(self.units[unit].names) for unit in spared) <= self.max_nodes:
            return spared
        missed = self.score([without(spared, unit) for unit in spared])
        most_missed = [unit for _, unit in sorted(zip(missed, spared, strict=True))]
        return sorted(fitting(most_missed, self.units, math.inf, self.max_nodes))
