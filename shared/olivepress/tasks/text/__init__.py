"""Text in, text out: chat and continuation."""

from collections.abc import Sequence
from typing import Any, ClassVar

from olivepress.interfaces.task import Figures, Task, lazy, positive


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
    scores_answers = True
    pipeline_tag = "text-generation"
    checked_on = "prose, code and chat"
    exercised_by = "writes a reply"
    figure_titles: ClassVar = {
        "same_top_token": "Same top token",
        "accuracy": "Answers right",
        "source_accuracy": "The source's answers right",
        "prefill_tokens_per_second": "Prompt tokens a second",
        "decode_tokens_per_second": "New tokens a second",
    }

    require_readable = lazy("tokens:require_same_tokens")
    read_samples = lazy("samples:read_samples")
    held_out = lazy("samples:held_out_questions")
    calibration = lazy("calibration:TextCalibration.for_graph")
    sample_feeds = lazy("calibration:sample_feeds")
    range_feeds = lazy("calibration:range_feeds")
    trace_inputs = lazy("calibration:trace_inputs")
    proof = lazy("proof:TextProof")
    conversation = lazy("conversation:Conversation")
    run = lazy("api:print_replies")

    def rates(self, model: Any) -> Sequence[float]:
        return model.token_rates()

    def summary(self, figures: Figures) -> dict[str, str]:
        from olivepress.checks.accuracy import in_words

        prefill, decode = (figures[name] for name in self.rate_names)
        answers = {} if figures.get("accuracy") is None else {"answers": in_words(figures)}
        return {
            "fidelity": f"KL {figures['kl']}, same top token {figures['same_top_token']:.0%}",
            **answers,
            "speed": f"{prefill:.0f} tokens/s prefill, {decode:.0f} decode",
        }

    def headlines(self, figures: Figures) -> list[tuple[str, str]]:
        return [
            (f"{figures['same_top_token']:.0%}", "same top token"),
            (f"{figures['prefill_tokens_per_second']:.0f}", "tokens/s prefill"),
            (f"{figures['decode_tokens_per_second']:.0f}", "tokens/s decode"),
        ]

    def in_practice(self, figures: Figures) -> str:
        if figures["same_top_token"] == 1:
            return "Its first choice was the source's for every token."
        every = round(1 / (1 - figures["same_top_token"]))
        return f"Its first choice differs for one token in {every}, so expect longer replies to be worded differently."

    def measured_over(self, figures: Figures) -> str:
        return f"{figures['tokens_compared']} tokens of built-in text"


TASK = Text()
