"""Prove a text bundle against its source."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.progress import say, track
from olivepress.basics.samples import Sample
from olivepress.checks import fidelity, reference
from olivepress.checks.proof import REPLIES_SHOWN, Proof, shown_replies
from olivepress.tasks.text import logits
from olivepress.tasks.text.model import TextModel
from olivepress.tasks.text.samples import BEGINNINGS, QUESTIONS
from olivepress.tasks.text.tokens import token_check

_FLOAT16_TOKENS = 32
_PHRASE = 4
REPLY_TOKENS = 48


class TextProof(Proof):
    def record_source(self) -> None:
        self.record_text(self.samples)

    def record_text(self, samples: Sequence[Sample] | None) -> None:
        say("Running the source model")
        self.tokenizer = reference.load_tokenizer(self.checkpoint)
        self.stops = reference.stop_ids(self.checkpoint, self.tokenizer)
        self.expected = logits.record_logits(self.checkpoint, samples)
        self.prompts = QUESTIONS if self.tokenizer.chat_template else BEGINNINGS
        self.prompt_ids = [reference.encode_prompt(self.tokenizer, prompt) for prompt in self.prompts]
        self.source_replies = record_replies(self.checkpoint, self.prompt_ids, self.stops)

    def check_float16(self, model: TextModel) -> list[Check]:
        distance = logits.distance(model, self.expected.early, "Checking float16", _FLOAT16_TOKENS)
        return [fidelity.kl_check("float16 arithmetic", distance, self.max_kl, model.provider)]

    def compare(self, model: TextModel) -> Verdict:
        checks = [token_check(model, self.tokenizer), stop_token_check(model, self.stops, self.tokenizer)]
        early = logits.distance(model, self.expected.early, "Comparing logits")
        late = logits.distance(model, [self.expected.late], "Comparing logits after a long prompt")
        for place, distance in ((" at short positions", early), (f" at position {len(self.expected.late.ids)}", late)):
            checks.append(fidelity.parity_or_kl_check(distance, self.kl_limit, model.provider, place))
        checks += logits.key_checks(model, self.expected)
        replies = [
            list(model.continuation(model.greedy(len(ids) + REPLY_TOKENS + 1), ids, REPLY_TOKENS))
            for ids in track(self.prompt_ids, "Comparing replies")
        ]
        checks.append(reply_check(replies, self.source_replies, self.stops, model.provider))
        ours = self.tokenizer.batch_decode(replies[:REPLIES_SHOWN], skip_special_tokens=True)
        theirs = self.tokenizer.batch_decode(self.source_replies[:REPLIES_SHOWN], skip_special_tokens=True)
        return Verdict(checks, early.figures() | self.rates(model), shown_replies(self.prompts, ours, theirs))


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
    slack = max(3, len(ours) // 3)
    detail = (
        f"{ended} of {len(ours)} replies end within {REPLY_TOKENS} tokens (source: {source_ended}), "
        f"{looping} loop (source: {source_looping})"
    )
    return Check("stopping", ended >= source_ended - slack and looping <= source_looping + slack, detail, provider)


def _loops(reply: list[int]) -> bool:
    phrases = [tuple(reply[start : start + _PHRASE]) for start in range(len(reply) - _PHRASE + 1)]
    return len(set(phrases)) < len(phrases) / 2


def record_replies(checkpoint: Path, prompts: list[list[int]], stops: list[int]) -> list[list[int]]:
    """Greedy replies, each with its stop token if it has one."""
    model = reference.load_model(checkpoint, "auto")
    longest = max(map(len, prompts))
    pad = stops[0]
    with torch.inference_mode():
        written = model.generate(
            input_ids=torch.tensor([[pad] * (longest - len(ids)) + ids for ids in prompts]),
            attention_mask=torch.tensor([[0] * (longest - len(ids)) + [1] * len(ids) for ids in prompts]),
            max_new_tokens=REPLY_TOKENS,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=stops,
            pad_token_id=pad,
        )
    replies = written[:, longest:].tolist()
    return [reply[: next((end for end, token in enumerate(reply, 1) if token in stops), None)] for reply in replies]
