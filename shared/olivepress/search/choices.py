"""What may happen to each unit of a graph: lowered, spared, or lowered more finely where sparing costs too much."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from olivepress.graph import lowering
from olivepress.graph.lowering import Scheme, Unit


@dataclass
class Choices:
    """A choice is a list of spared units. Unit n in its finer form has the number n + len(units), as its switch has."""

    scheme: Scheme
    units: list[Unit]
    finer: Scheme | None = None
    refined: dict[int, int] = field(default_factory=dict)
    """The units that take their finer form when spared, and the bytes that this adds."""

    def refine(self, finer: Scheme, alike: Sequence[Unit], room: float) -> None:
        """`alike` are the finer scheme's units. Those that cost more than `room` to spare are refined."""
        costs = {tuple(unit.names): unit.cost for unit in alike}
        self.finer = finer
        self.refined = {
            index: unit.cost - costs[tuple(unit.names)]
            for index, unit in enumerate(self.units)
            if unit.cost > room and tuple(unit.names) in costs
        }

    def priced(self) -> list[Unit]:
        return [replace(unit, cost=self.refined.get(index, unit.cost)) for index, unit in enumerate(self.units)]

    def numbered(self, spared: Sequence[int]) -> list[int]:
        return [unit + len(self.units) if unit in self.refined else unit for unit in spared]

    def switches(self, choice: Sequence[int]) -> list[int]:
        """Those that are on."""
        count = len(self.units)
        lowered = set(range(count)) - {unit % count for unit in choice}
        return sorted(lowered) + [unit for unit in choice if unit >= count]

    def switch_of(self, prefix: str = "") -> list[tuple[Scheme, dict[str, int]]]:
        """For each scheme, the finer first, by the names of the nodes that have the prefix, without it."""

        def named(units: Iterable[int], first: int) -> dict[str, int]:
            return {name: first + unit for unit in units for name in self.names([unit], prefix)}

        finer = [(self.finer, named(self.refined, len(self.units)))] if self.finer else []
        return [*finer, (self.scheme, named(range(len(self.units)), 0))]

    def apply(self, model: ir.Model, choice: Sequence[int], prefix: str = "") -> None:
        on = set(self.switches(choice))
        for scheme, switch_of in self.switch_of(prefix):
            lowering.lower(model, scheme, {name for name, switch in switch_of.items() if switch in on})

    def names(self, choice: Sequence[int], prefix: str = "", finer: bool = False) -> list[str]:
        units = [self.units[number % len(self.units)] for number in choice if (number >= len(self.units)) == finer]
        return [name.removeprefix(prefix) for unit in units for name in unit.names if name.startswith(prefix)]
