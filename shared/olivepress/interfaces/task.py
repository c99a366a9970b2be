"""All that the library asks about one kind of input and output."""

import argparse
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from olivepress.basics.errors import UsageError

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch import Tensor

    from olivepress.basics.samples import Example
    from olivepress.checks.proof import Proof
    from olivepress.graph.feeds import Feeds
    from olivepress.interfaces.family import Family

Figures = Mapping[str, Any]
_RANGE_CASES = 4


class Calibration(Protocol):
    description: str
    identity: str
    """Changes whenever the windows would."""

    def windows(self, count: int, seed: int) -> list[dict[str, Tensor]]:
        """Up to `count` batches of one, in an order that makes any first few a fair sample."""


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """The type of a flag."""

    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return positive_number


class _Lazy:
    def __init__(self, target: str) -> None:
        self.target = target

    def __set_name__(self, owner: type, name: str) -> None:
        self.package = owner.__module__

    def __get__(self, instance: object, owner: type) -> Any:
        return pkgutil.resolve_name(f"{self.package}.{self.target}")


def lazy(target: str) -> Any:
    """In place of a method: "module:name" in the same folder, imported on first use. It gets no `self`."""
    return _Lazy(target)


class Task:
    """Its methods import what is heavy."""

    purpose: str
    """Ends the sentence "This bundle ...", with what `run` needs."""
    other_names: tuple[str, ...] = ()
    """What Optimum calls it, as the config of a search may."""
    api: tuple[str, ...] = ()
    """The functions in its api.py that `olivepress` offers."""
    run_flags: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """By name, the keywords of argparse's `add_argument`."""
    rate_names: tuple[str, ...]
    """The figures that `rates` measures."""
    parity_cases = 3
    max_kl = 0.5
    """For another tool's bundle. Plain int4 rounding of a small language model reaches 0.35."""
    takes_prompts = False
    scores_answers = False
    """Whether its proof heeds `max_drop`."""

    # For the card and the report.
    pipeline_tag: str
    checked_on: str
    exercised_by: str
    """What `exercise` does."""
    figure_titles: ClassVar[Mapping[str, str]]
    """The card's rows, by their keys in the figures."""
    reply_labels = ("prompt", "reply")

    @property
    def name(self) -> str:
        return type(self).__module__.split(".")[-1]

    def require_readable(self, checkpoint: Path) -> None:
        """Refuse a model whose input a bundle would read wrongly. Only its settings are there yet."""

    def require_scoring(self, max_drop: float | None) -> None:
        if max_drop is not None and not (self.scores_answers and 0 <= max_drop <= 100):
            raise UsageError("--max-drop takes 0 to 100 percentage points, and a model that answers questions.")

    def read_samples(self, path: Path) -> Sequence[Any]:
        """A row's fields that are paths count as part of the samples."""
        raise NotImplementedError

    def held_out(self, samples: Sequence[Any]) -> Sequence[Any]:
        """Those with an answer that calibration never uses."""
        return []

    def calibration(self, graph: Path, checkpoint: Path, samples: Path | None) -> Calibration:
        raise UsageError(f"QuantizeWeights cannot calibrate a model for the task {self.name}. Use effort quick.")

    def sample_feeds(self, graph: Path, checkpoint: Path, count: int, samples: Path | None) -> list[Feeds]:
        """Up to `count` for the export: from the user's samples, or from built-in ones that no check uses."""
        from olivepress.runtime.ranges import feeds_of_windows

        return feeds_of_windows(graph, self.calibration(graph, checkpoint, samples).windows(count, seed=0))

    def range_feeds(self, graph: Path, checkpoint: Path) -> list[Feeds]:
        """A few that drive the export's values high."""
        return self.sample_feeds(graph, checkpoint, _RANGE_CASES, None)

    def trace_inputs(self, bundle: Path, checkpoint: Path, count: int, samples: Path | None) -> Sequence[Feeds]:
        """What the first graphs of a finished bundle take."""
        raise NotImplementedError

    def example_feeds(self, example: Example, graph: ir.Graph, checkpoint: Path | None) -> dict[str, Any] | None:
        """For a user's own graph, if the example's file is of this task's kind."""
        return None

    def built_in_text(self) -> str:
        """Prose that its samples hold, and that no check uses."""
        return ""

    def proof(self, family: Family, bundle: Path, checkpoint: Path, max_kl: float, samples: Any = None) -> Proof:
        raise NotImplementedError

    def run(self, bundle: Path, as_json: bool, **options: Any) -> None:
        """Print what `olivepress run` shows. The options are its flags, `provider`, `threads` and `recipe`."""
        raise NotImplementedError

    def rates(self, model: Any) -> Sequence[float]:
        """One timing."""
        raise NotImplementedError

    def exercise(self, model: Any) -> None:
        """Use the model enough to show its memory."""
        self.rates(model)

    def summary(self, figures: Figures) -> dict[str, str]:
        """The lines that `build` and `verify` print, by their labels. One is `speed`."""
        raise NotImplementedError

    def headlines(self, figures: Figures) -> list[tuple[str, str]]:
        """Numbers for the top of the report, with their captions."""
        raise NotImplementedError

    def in_practice(self, figures: Figures) -> str:
        """A sentence for the report, on what a user would notice."""
        return ""

    def measured_over(self, figures: Figures) -> str:
        raise NotImplementedError
