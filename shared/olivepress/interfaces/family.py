"""All that the library asks about one architecture."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olivepress.basics.checks import Check
from olivepress.basics.devices import Device
from olivepress.basics.errors import UsageError
from olivepress.basics.source import Source
from olivepress.interfaces.task import Task

if TYPE_CHECKING:
    import onnx_ir as ir

    from olivepress.search.inputs import Inputs
    from olivepress.search.passes import ExclusionSearch


class Family:
    """A subclass sets `task`, and writes `require`, `export` and `open`. Its methods import what is heavy."""

    task: Task
    recipe = ""
    """The built-in one that `new` copies."""
    model_types: tuple[str, ...] = ()
    """In a checkpoint's config.json."""
    genai_types: tuple[str, ...] = ()
    """In a bundle's genai_config.json. A family with none has plain ONNX bundles."""
    is_fallback = False
    """It gets the checkpoints and GenAI bundles that no other family takes."""
    ownerless_ids: tuple[str, ...] = ()
    """Those that the Hub still serves from before every model had an owner."""
    source_class = "AutoModel"
    """The class in transformers that loads a checkpoint."""
    settings_files: tuple[str, ...] = ()
    """What a bundle takes from the last pass, besides its graphs, their settings and the tokenizer."""
    searched_graphs: tuple[str, ...] = ()
    """Those that `split_for_search` leaves beside the export. With none, `search` needs the user's own."""
    card_note = ""

    @property
    def name(self) -> str:
        return type(self).__module__.split(".")[-1]

    def takes(self, config: Mapping[str, Any]) -> bool:
        """For checkpoints that their model type does not tell."""
        return False

    def recipe_for(self, config: Mapping[str, Any]) -> str:
        return self.recipe

    def as_source(self, model: str | dict[str, Any]) -> Source | None:
        """For a model that is no checkpoint: a file's path, or a config's `input_model`."""
        return None

    def require(self, checkpoint: Path) -> None:
        """Refuse a model that cannot work. Only its settings are there yet, not its weights."""
        raise NotImplementedError

    def source_facts(self, config: Mapping[str, Any]) -> dict[str, str]:
        """For the manifest's `source`. The card shows `note`."""
        return {}

    def readable(self, checkpoint: Path) -> Path:
        """The checkpoint in a layout that transformers reads."""
        return checkpoint

    def export(self, checkpoint: Path, folder: Path) -> list[Check]:
        """Write model.onnx in float32 with its settings, and prove it against the source."""
        raise NotImplementedError

    def adopt(self, graph: Path, checkpoint: Path, folder: Path, device: Device) -> list[Check]:
        """As `export`, from a graph that one of Olive's own passes exported."""
        raise UsageError(f"A {self.name} bundle needs the graph of its own export pass, not that of one of Olive's.")

    def side_streams(self, graph: ir.Graph) -> list[ir.Value]:
        """A value in each residual stream other than the tokens' that can be rotated. LayerNorm must read them."""
        return []

    def reserved_bytes(self, graph: Path) -> int:
        """What its passes after the quantizer add to a bundle."""
        return 0

    def search_int8(self, graph: Path, folder: Path, options: ExclusionSearch.Options) -> dict[str, Any] | None:
        """The notes of ExclusionSearch, if the family has its own kind of int8."""
        return None

    def split_for_search(self, folder: Path) -> None:
        """`folder` holds the export."""

    def search_inputs(
        self, graph: ir.Graph, checkpoint: Path | None, most_tokens: int, task: str | None
    ) -> Inputs | None:
        """How samples reach a user's own graphs, if the general way does not do."""
        return None

    def gather(self, outputs: Mapping[str, Path], checkpoint: Path, bundle: Path) -> None:
        """Fill the bundle from each config's output. The main one is the last."""

        from olivepress.bundle import contents

        contents.copy_needed(list(outputs.values())[-1], bundle, self.settings_files)

    def reconfigure(self, old: Path, checkpoint: Path, bundle: Path, device: Device, max_length: int | None) -> None:
        """For --skip-export: the graphs of `old`, with every other file written afresh."""
        raise UsageError(f"--skip-export does not work for a {self.name} bundle.")

    def open(self, bundle: Path, provider: str | None, threads: int | None = None, **options: Any) -> Any:
        """The bundle as its task's kind of model. It has a `provider`."""
        raise NotImplementedError

    def is_exact(self, bundle: Path) -> bool:
        """Whether the bundle should match its source to within float32 rounding."""
        from olivepress.bundle import contents

        return contents.is_float32(bundle)

    def summary(self, steps: Mapping[str, Any]) -> dict[str, str]:
        """Lines for the end of a build, by their labels, from the passes' notes."""
        return {}
