"""A pass reads a folder with a graph and its settings, and writes another. Olive runs it through an adapter."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel, ConfigDict

from olivepress.basics.devices import Device
from olivepress.interfaces import registry
from olivepress.interfaces.family import Family

if TYPE_CHECKING:
    import onnx_ir as ir

Notes = dict[str, Any]
"""For the manifest. Those under `checks` join the bundle's checks."""


class NoOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")


@dataclass
class Step:
    """One run of a pass."""

    graph: Path
    """The input, with its settings beside it. An exporter has none."""
    checkpoint: Path
    output: Path
    device: Device
    halve: bool = False
    """The output's weights will be rounded before anything runs them, so `io.save` may halve them."""

    @property
    def family(self) -> Family:
        return registry.family_of(self.checkpoint)


class Pass:
    """Its name in a config is that of its class. Settings files that it does not write are carried along.

    A pass with the option `samples`, `effort` or `max_size` takes the flag of that name.
    """

    Options: ClassVar[type[BaseModel]] = NoOptions
    graphs: ClassVar[tuple[str, ...]] = ("model",)
    """The stems of those that it writes."""
    depends_on_device: ClassVar[bool] = False
    """If not, all devices share its cached output."""
    cpu_only: ClassVar[bool] = False
    cpu_only_options: ClassVar[tuple[str, ...]] = ()
    lossy: ClassVar[bool] = False
    """It rounds, so `trace` leaves it out of the float model."""
    lossy_options: ClassVar[tuple[str, ...]] = ()
    takes_halved: ClassVar[bool] = False
    """It reads its graph through `io.load` alone."""

    @classmethod
    def adjust(cls, options: dict[str, Any], effort: str | None) -> None:
        """Fit a config's options to the flags, which are already in them, and to that config's effort."""

    def run(self, step: Step, options: Any) -> Notes | None:
        raise NotImplementedError


class GraphPass(Pass):
    """Edits one graph."""

    def run(self, step: Step, options: Any) -> Notes | None:
        from olivepress.graph import io

        model = io.load(step.graph)
        notes = self.edit(model.graph, step, options)
        io.save(model, step.output / io.GRAPH_FILE, step.halve)
        return notes

    def edit(self, graph: ir.Graph, step: Step, options: Any) -> Notes | None:
        raise NotImplementedError


class ExportPass(Pass):
    """Starts from the checkpoint."""

    family: ClassVar[Family]
    input_types: ClassVar[tuple[str, ...]] = ("HfModel",)

    def run(self, step: Step, options: Any) -> Notes:
        return {"checks": list(map(asdict, self.family.export(step.checkpoint, step.output)))}
