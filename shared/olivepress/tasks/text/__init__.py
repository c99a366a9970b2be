"""Text in, text out: chat and continuation."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from olivepress.interfaces.task import Calibration, Figures, Task, positive

if TYPE_CHECKING:
    from olivepress.checks.proof import Proof
    from olivepress.graph.feeds import Feeds


class Text(Task):
    purpose = "writes text"
    other_names: tuple[str, ...] = ("text-generation",)
    api: tuple[str, ...] = ("chat", "run")
    run_flags: ClassVar = {
        "prompt": {"metavar": "TEXT"},
        "system": {"metavar": "TEXT", "help": "a system prompt"},
        "max_new_tokens": {"type": positive(int), "metavar": "N", "help": "default: 256"},
        "temperature": {"type": float, "help": "0 is greedy; default: the checkpoint's setting"},
        "seed": {"type": int},
    }
    rate_names = ("prefill_tokens_per_second", "decode_tokens_per_second")
    parity_cases = 16
    takes_prompts = True
    pipeline_tag = "text-generation"
    checked_on = "prose, code and chat"
    exercised_by = "writes a reply"
    figure_titles: ClassVar = {
        "same_top_token": "Same top token",
        "prefill_tokens_per_second": "Prompt tokens a second",
        "decode_tokens_per_second": "New tokens a second",
    }

    def read_samples(self, path: Path) -> Sequence[Any]:
        from olivepress.tasks.text.samples import read_samples

        return read_samples(path)

    def calibration(self, graph: Path, checkpoint: Path, samples: Path | None) -> Calibration:
        from olivepress.tasks.text.calibration import TextCalibration

        return TextCalibration.for_graph(graph, checkpoint, samples)

    def sample_feeds(self, graph: Path, checkpoint: Path, count: int, samples: Path | None) -> list[Feeds]:
        from olivepress.tasks.text import feeds

        return feeds.sample_feeds(graph, checkpoint, count, samples)

    def range_feeds(self, graph: Path, checkpoint: Path) -> list[Feeds]:
        from olivepress.tasks.text import feeds

        return feeds.range_feeds(graph, checkpoint)

    def trace_inputs(self, bundle: Path, checkpoint: Path, count: int, samples: Path | None) -> Sequence[Feeds]:
        from olivepress.tasks.text import feeds

        return feeds.trace_inputs(checkpoint, count, samples)

    def proof(self) -> type[Proof]:
        from olivepress.tasks.text.proof import TextProof

        return TextProof

    def conversation(self, model: Any, system: str | None, max_new_tokens: int, search: dict[str, Any]) -> Any:
        """What `chat` returns. `search` has GenAI's options."""
        from olivepress.tasks.text.conversation import Conversation

        return Conversation(model, system, max_new_tokens, **search)

    def run(self, bundle: Path, as_json: bool, **options: Any) -> None:
        from olivepress.tasks.text.api import print_replies

        print_replies(bundle, as_json, **options)

    def rates(self, model: Any) -> Sequence[float]:
        return model.token_rates()

    def summary(self, figures: Figures) -> dict[str, str]:
        return {
            "fidelity": "KL {kl}, same top token {same_top_token:.0%}".format(**figures),
            "speed": "{:.0f} tokens/s prefill, {:.0f} decode".format(*(figures[name] for name in self.rate_names)),
        }

    def headlines(self, figures: Figures) -> list[tuple[str, str]]:
        return [
            (f"{figures['same_top_token']:.0%}", "same top token"),
            (f"{figures['prefill_tokens_per_second']:.0f}", "tokens/s prefill"),
            (f"{figures['decode_tokens_per_second']:.0f}", "tokens/s decode"),
        ]

    def measured_over(self, figures: Figures) -> str:
        return f"{figures['tokens_compared']} tokens of built-in text"


TASK = Text()
