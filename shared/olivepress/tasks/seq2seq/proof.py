"""Prove a text-to-text bundle against its source."""

from collections.abc import Sequence

import numpy as np
import torch

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.progress import track
from olivepress.checks import fidelity, reference
from olivepress.checks.proof import REPLIES_SHOWN, Proof, shown_replies
from olivepress.runtime.encoder_decoder import source_of
from olivepress.search.metrics import Scores
from olivepress.tasks.seq2seq import source
from olivepress.tasks.seq2seq.model import Seq2SeqBundle
from olivepress.tasks.text import probes

_MOST_PROMPTS = 64
_FLOAT16_TOKENS = 8


def distance(bundle: Seq2SeqBundle, expected: Sequence[source.Written], limit: int | None = None) -> fidelity.Distance:
    """A token at a time through the cache, as an app runs it."""
    return fidelity.distance_of(
        pair
        for written in track(expected, "Comparing logits")
        for pair in fidelity.teacher_forced(
            bundle.model.steps(source_of(written.prompt), written.reply[0]), written.reply[1:], written.logits[:limit]
        )
    )


class Seq2SeqProof(Proof):
    def record_source(self) -> None:
        examples = source.require_text(self.samples or source.held_out(self.checkpoint))
        self.examples = examples[:: -(-len(examples) // _MOST_PROMPTS)]
        self.tokenizer = reference.load_tokenizer(self.checkpoint)
        model = reference.load_model(self.checkpoint, torch.float32)
        self.expected = source.record(model, self.tokenizer, self.examples, source.CHECKED_TOKENS)

    def check_float16(self, model: Seq2SeqBundle) -> list[Check]:
        found = distance(model, self.expected[:1], _FLOAT16_TOKENS)
        return [fidelity.kl_check("float16 arithmetic", found, self.max_kl, model.provider)]

    def compare(self, model: Seq2SeqBundle) -> Verdict:
        rules = model.limited_to(source.CHECKED_TOKENS).rules
        odd = [text for text in probes.AWKWARD_TEXTS if model.encode(text) != self.tokenizer(text).input_ids]
        found = distance(model, self.expected)
        checks = [
            Check("token ids", not odd, f"differ on {odd[0]!r}" if odd else "equal to transformers'"),
            fidelity.parity_or_kl_check(found, self.kl_limit, model.provider),
        ]
        if not np.isfinite(found.kl).all():
            return Verdict(checks)
        replies = [rules.write(model.model, source_of(written.prompt))[0] for written in self.expected]
        source_replies = [written.reply for written in self.expected]
        ended, source_ended = (sum(len(ids) <= rules.most_tokens for ids in side) for side in (replies, source_replies))
        detail = f"{ended} of {len(replies)} replies end by themselves; the source has {source_ended}"
        checks.append(Check("stopping", ended >= source_ended - 1 - len(replies) // 5, detail, model.provider))
        same = np.mean([ours == theirs for ours, theirs in zip(replies, source_replies, strict=True)])
        figures = found.figures() | {"same_reply": round(float(same), 4)} | self.rates(model)
        texts = [model.decode(reply[1:]) for reply in replies]
        source_texts = [written.text for written in self.expected]
        known = {index: row.reference for index, row in enumerate(self.examples) if row.reference is not None}
        for key, side in (("bleu", texts), ("source_bleu", source_texts)) if known else ():
            figures[key] = Scores("bleu", list(known.values()), [side[index] for index in known]).value
        prompts = [example.input for example in self.examples[:REPLIES_SHOWN]]
        return Verdict(checks, figures, shown_replies(prompts, texts, source_texts))
