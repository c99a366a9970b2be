"""Prove a text bundle against its source."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.progress import doing, track
from olivepress.basics.samples import Sample
from olivepress.bundle import genai_config
from olivepress.bundle.generation import generation_settings
from olivepress.checks import fidelity, reference
from olivepress.checks.accuracy import drop_check
from olivepress.checks.proof import Proof, shown_replies
from olivepress.checks.settings import differences, generator_faults, settings_check
from olivepress.tasks.text import layers, logits
from olivepress.tasks.text.answers import Asked, Quiz, encode_question
from olivepress.tasks.text.drills import drills
from olivepress.tasks.text.model import TextModel
from olivepress.tasks.text.questions import Question
from olivepress.tasks.text.samples import BEGINNINGS, QUESTIONS
from olivepress.tasks.text.tokens import token_check

_FLOAT16_TOKENS = 32
_PHRASE = 4
REPLY_TOKENS = 32


class TextProof(Proof):
    @functools.cached_property
    def source(self) -> Any:
        return reference.load_exact(self.checkpoint)

    def record_source(self) -> None:
        self.record_all()
        # It was loaded only if something was not remembered.
        vars(self).pop("source", None)

    def record_all(self) -> None:
        rows = self.samples or []
        questions = [row for row in rows if isinstance(row, Question)]
        self.record_text([row for row in rows if not isinstance(row, Question)] or None)
        self.record_answers(questions)

    def record_text(self, samples: Sequence[Sample] | None) -> None:
        doing("Running the source model")
        self.tokenizer = reference.load_tokenizer(self.checkpoint)
        self.stops = reference.stop_ids(self.checkpoint, self.tokenizer)
        settings = reference.load_config(self.checkpoint).get_text_config()
        self.context: int | None = getattr(settings, "max_position_embeddings", None)
        self.prompts = QUESTIONS if self.tokenizer.chat_template else BEGINNINGS
        self.prompt_ids = [reference.encode_prompt(self.tokenizer, prompt) for prompt in self.prompts]

        def record() -> tuple[logits.Expectations, layers.Keys, list[list[int]]]:
            expected = logits.record_logits(self.checkpoint, samples, model=self.source)
            replies = reference.greedy_replies(self.source, self.prompt_ids, REPLY_TOKENS, self.stops)
            return expected, layers.record_keys(self.source, expected.early[0].ids), replies

        self.expected, self.keys, self.source_replies = record() if samples else self.remembered("text", record)

    def record_answers(self, questions: Sequence[Question]) -> None:
        self.quiz = Quiz(questions or drills(), self.tokenizer, self.stops)
        self.answered = "samples" if questions else "built-in"

        def record() -> list[str]:
            asked = map(self.encode, self.quiz.questions)
            return self.quiz.ask_source(
                self.source, (self.quiz.require_fit(row, self.context or sys.maxsize) for row in asked)
            )

        self.source_answers = record() if questions else self.remembered("answers", record)

    def encode(self, question: Question, model: TextModel | None = None) -> Asked:
        """For the source, or for this bundle."""
        return encode_question(question, self.tokenizer)

    def check_float16(self, model: TextModel) -> list[Check]:
        distance = logits.distance(model, self.expected.early, "Checking float16", _FLOAT16_TOKENS)
        return [fidelity.kl_check("float16 arithmetic", distance, self.max_kl, model.provider)]

    def compare(self, model: TextModel) -> Verdict:
        checks = [
            self._settings_check(model),
            token_check(model, self.tokenizer),
            stop_token_check(model, self.stops, self.tokenizer),
        ]
        early = logits.distance(model, self.expected.early, "Comparing logits")
        late = logits.distance(model, [self.expected.late], "Comparing logits after a long prompt")
        for place, distance in ((" at short positions", early), (f" at position {len(self.expected.late.ids)}", late)):
            checks.append(fidelity.parity_or_kl_check(distance, self.kl_limit, model.provider, place))
        checks += layers.key_checks(model, self.keys)
        replies = [
            list(model.continuation(model.greedy(len(ids) + REPLY_TOKENS + 1), ids, REPLY_TOKENS))
            for ids in track(self.prompt_ids, "Comparing replies")
        ]
        checks.append(reply_check(replies, self.source_replies, self.stops, model.provider))
        ours = self.tokenizer.batch_decode(replies, skip_special_tokens=True)
        theirs = self.tokenizer.batch_decode(self.source_replies, skip_special_tokens=True)
        verdict = Verdict(checks, early.figures() | self.rates(model), shown_replies(self.prompts, ours, theirs))
        self.score(verdict, model)
        return verdict

    def score(self, verdict: Verdict, model: TextModel) -> list[str]:
        """Returns the bundle's answers."""
        answers = self.quiz.ask_bundle(model, (self.encode(question, model) for question in self.quiz.questions))
        figures, verdict.flips = self.quiz.outcome(answers, self.source_answers)
        if figures:
            verdict.figures |= figures | {"answered": self.answered}
            if self.max_drop is not None:
                verdict.checks.append(drop_check(figures, self.max_drop, model.provider))
        return answers

    def _settings_check(self, model: TextModel) -> Check:
        faults = list(generator_faults(model.config, self.context))
        stated = generation_settings(self.checkpoint, [*genai_config.SAMPLING_DEFAULTS, "min_length"])
        neutral = {"do_sample": False, "min_length": 0, "repetition_penalty": 1.0, "num_beams": 1}
        faults += differences(neutral | model.config["search"], neutral | stated)
        pad = model.config["model"].get("pad_token_id")
        if pad not in (None, *self.stops, *self.tokenizer.added_tokens_decoder) and 0 <= pad < len(self.tokenizer):
            faults.append(f"pad_token_id {pad} is an ordinary token in the source, and GenAI would mask it")
        return settings_check("lengths, sampling and padding", faults)


def stop_token_check(model: TextModel, stops: list[int], tokenizer: Any) -> Check:
    """Force each of the source's stop tokens, and see that GenAI ends there."""
    for token in stops:
        generator = model.greedy(8)
        vocab_size = len(next(model.logits_from(generator, reference.encode(tokenizer, "Hello")[:4], 3)))
        generator.set_logits(np.where(np.arange(vocab_size) == token, 100, 0).astype(np.float32).reshape(1, 1, -1))
        generator.generate_next_token()
        if not generator.is_done():
            detail = f"generation runs past the source's EOS id {token}; eos_token_id is {model.stop_ids}"
            return Check("stop tokens", False, detail, model.provider)
    if ordinary := set(model.stop_ids) - set(stops) - set(tokenizer.added_tokens_decoder):
        return Check("stop tokens", False, f"EOS id {min(ordinary)} is an ordinary token in the source", model.provider)
    return Check("stop tokens", True, f"generation ends at EOS id {', '.join(map(str, stops))}", model.provider)


def reply_check(ours: list[list[int]], theirs: list[list[int]], stops: list[int], provider: str) -> Check:
    """Greedy replies part ways after one different token, so only gross differences count."""
    ended, source_ended = (sum(reply[-1] in stops for reply in replies) for replies in (ours, theirs))
    looping, source_looping = (sum(map(_loops, replies)) for replies in (ours, theirs))
    slack = len(ours) // 3
    detail = (
        f"{ended} of {len(ours)} replies end within {REPLY_TOKENS} tokens (source: {source_ended}), "
        f"{looping} loop (source: {source_looping})"
    )
    return Check("stopping", abs(ended - source_ended) <= slack and looping <= source_looping + slack, detail, provider)


def _loops(reply: list[int]) -> bool:
    phrases = [tuple(reply[start : start + _PHRASE]) for start in range(len(reply) - _PHRASE + 1)]
    return len(set(phrases)) < len(phrases) / 2
