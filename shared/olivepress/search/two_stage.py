"""The two-stage strategies: spare whole op types, then drop nodes from that list. They go by the task metric."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from olivepress.basics.progress import say, track
from olivepress.graph.lowering import Unit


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
        broad, alone = list[int](), {}
        for part, own in parts.items():
            say(f"Searching the {part} against a float32 partner")
            partner = [unit for unit in range(len(self.units)) if unit not in own]
            broad += (found := self._spare_types(own, partner))
            alone[part] = self._prune(found, partner)
        say("Pruning against the quantized partner")
        spared = self._prune([unit for own in alone.values() for unit in own], [])
        ours, theirs = self.score([spared, broad])
        return self._capped(spared if ours >= theirs else self._prune(broad, [])), alone, broad

    def _spare_types(self, own: list[int], partner: list[int]) -> list[int]:
        lowered, whole = self.score([partner, partner + own])
        types = [found for kind in self.op_types if (found := [u for u in own if kind in self.units[u].op_types])]
        if lowered >= whole:
            return []
        goal = lowered + self.target * (whole - lowered) if self.first_stage == "percent" else whole
        best, top, tried = list[int](), lowered, list[int]()
        for found in types:
            tried = found if self.first_stage == "best" else sorted({*tried, *found})
            if (score := self.score([partner + tried])[0]) > top:
                best, top = tried, score
            if top >= min(goal, whole) or (best and self.first_stage == "first"):
                break
        return best

    def _prune(self, spared: list[int], fixed: list[int]) -> list[int]:
        (top,), waiting = self.score([fixed + spared]), list(spared)

        def without(unit: int) -> list[int]:
            return [other for other in spared if other != unit]

        for at, unit in enumerate(track(waiting, "Dropping nodes")):
            # Between drops, the trials that ran ahead are still the right ones.
            ahead = waiting[at : at + self.at_once - at % self.at_once]
            score = self.score([fixed + without(own) for own in ahead])[0]
            if score > top or (score == top and self.second_stage == "relaxed"):
                spared, top = without(unit), score
        return spared

    def _capped(self, spared: list[int]) -> list[int]:
        """Keeps those that are missed most."""
        if self.max_nodes is None or sum(len(self.units[unit].names) for unit in spared) <= self.max_nodes:
            return spared
        missed = self.score([[other for other in spared if other != unit] for unit in spared])
        kept, room = list[int](), self.max_nodes
        for _, unit in sorted(zip(missed, spared, strict=True)):
            if len(self.units[unit].names) <= room:
                kept, room = [*kept, unit], room - len(self.units[unit].names)
        return sorted(kept)
