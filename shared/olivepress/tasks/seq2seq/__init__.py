"""Text in, text out, through an encoder and a decoder in plain ONNX."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olivepress.basics.errors import UsageError
from olivepress.basics.samples import read_examples
from olivepress.interfaces.task import Figures, Task, lazy
from olivepress.tasks.text import Text

if TYPE_CHECKING:
    from olivepress.graph.feeds import Feeds


class Seq2Seq(Text):
    other_names = ("text2text-generation", "translation", "summarization", "seq2seq-lm")
    api = ()
    parity_cases = Task.parity_cases
    checked_on = "prompts"
    scores_answers = False
    held_out = Task.held_out
    calibration = Task.calibration
    require_readable = Task.require_readable
    range_feeds = Task.range_feeds

    proof = lazy("proof:Seq2SeqProof")
    trace_inputs = lazy("proof:teacher_forced")

    def read_samples(self, path: Path) -> Sequence[Any]:
        return read_examples(path)

    def sample_feeds(self, graph: Path, checkpoint: Path, count: int, samples: Path | None) -> list[Feeds]:
        from olivepress.runtime.ranges import feeds_of_windows

        return feeds_of_windows(graph, self.trace_inputs(graph.parent, checkpoint, count, samples))

    def conversation(self, model: Any, system: str | None, max_new_tokens: int, **search: Any) -> Any:
        if system is not None or search.get("do_sample") or "random_seed" in search:
            raise UsageError("This model decodes greedily, and takes no system prompt, temperature or seed.")
        return model.limited_to(max_new_tokens)

    def summary(self, figures: Figures) -> dict[str, str]:
        lines = super().summary(figures)
        if "bleu" in figures:
            lines["BLEU"] = "{bleu:.1f} (source: {source_bleu:.1f})".format(**figures)
        return lines


TASK = Seq2Seq()
