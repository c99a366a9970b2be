"""Prove a text bundle against its source."""

from collections.abc import Sequence

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.progress import say
from olivepress.basics.samples import Sample
from olivepress.checks import fidelity, reference
from olivepress.checks.proof import REPLIES_SHOWN, Proof, shown_replies
from olivepress.tasks.text import behaviour, logits
from olivepress.tasks.text.model import TextModel

_FLOAT16_TOKENS = 32


class TextProof(Proof):
    def record_source(self) -> None:
        self.record_text(self.samples)

    def record_text(self, samples: Sequence[Sample] | None) -> None:
        say("Running the source model")
        self.tokenizer = reference.load_tokenizer(self.checkpoint)
        self.stops = reference.stop_ids(self.checkpoint, self.tokenizer)
        self.expected = logits.record_logits(self.checkpoint, samples)
        self.replies = behaviour.source_replies(self.checkpoint, self.tokenizer, self.stops)

    def check_float16(self, model: TextModel) -> list[Check]:
        distance = logits.distance(model, self.expected.early, "Checking float16", _FLOAT16_TOKENS)
        return [fidelity.kl_check("float16 arithmetic", distance, self.max_kl, model.provider)]

    def compare(self, model: TextModel) -> Verdict:
        checks = [
            behaviour.token_check(model, self.tokenizer),
            behaviour.stop_token_check(model, self.stops, self.tokenizer),
        ]
        early = logits.distance(model, self.expected.early, "Comparing logits")
        late = logits.distance(model, [self.expected.late], "Comparing logits after a long prompt")
        for place, distance in ((" at short positions", early), (f" at position {len(self.expected.late.ids)}", late)):
            checks.append(fidelity.parity_or_kl_check(distance, self.kl_limit, model.provider, place))
        checks += logits.key_checks(model, self.expected)
        written = behaviour.bundle_replies(model, self.replies)
        checks.append(behaviour.reply_check(written, self.replies.by_source, self.stops, model.provider))
        ours, theirs = (
            self.tokenizer.batch_decode(side[:REPLIES_SHOWN], skip_special_tokens=True)
            for side in (written, self.replies.by_source)
        )
        return Verdict(checks, early.figures() | self.rates(model), shown_replies(self.replies.prompts, ours, theirs))
