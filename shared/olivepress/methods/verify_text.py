"""Prove a text bundle against its source."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from olivepress.basics import memory
from olivepress.basics.checks import Check, Verdict
from olivepress.basics.progress import say
from olivepress.basics.samples import Sample
from olivepress.bundle import contents
from olivepress.methods import behaviour, fidelity, reference
from olivepress.methods.expectations import record_logits
from olivepress.methods.half_checks import load_checked
from olivepress.runtime import providers
from olivepress.runtime.text import TextModel, open_text

_TOKENS_IN_SOFTWARE = 32
_REPLIES_SHOWN = 3


def verify_text(
    bundle: Path, checkpoint: Path, max_kl: float, samples: Sequence[Sample] | None = None, provider: str | None = None
) -> Verdict:
    say("Running the source model")
    tokenizer = reference.load_tokenizer(checkpoint)
    stops = reference.stop_ids(checkpoint, tokenizer)
    expected, replies = record_logits(checkpoint, samples), behaviour.source_replies(checkpoint, tokenizer, stops)

    memory.release()

    def briefly(slow: TextModel) -> list[Check]:
        found = fidelity.distance(slow, expected.early, "Checking float16", _TOKENS_IN_SOFTWARE)
        return [fidelity.kl_check("float16 arithmetic", found, max_kl, slow.provider)]

    model, checks = load_checked(bundle, provider, open_text, briefly)

    checks += [behaviour.token_check(model, tokenizer), behaviour.stop_token_check(model, stops, tokenizer)]
    early = fidelity.distance(model, expected.early, "Comparing logits")
    late = fidelity.distance(model, [expected.late], "Comparing logits after a long prompt")
    for place, found in (("at short positions", early), (f"at position {len(expected.late.ids)}", late)):
        checks.append(
            fidelity.parity_check(f"export parity {place}", found, model.provider)
            if contents.is_exact(bundle)
            else fidelity.kl_check(f"fidelity {place}", found, max_kl, model.provider)
        )
    checks += fidelity.key_checks(model, expected)
    written = behaviour.bundle_replies(model, replies)
    checks.append(behaviour.reply_check(written, replies.by_source, stops, model.provider))

    prefill, decode = np.median([model.token_rates() for _ in range(3)], axis=0)
    figures = {
        "megabytes": round(contents.megabytes(bundle), 2),
        **early.figures(),
        "prefill_tokens_per_second": round(float(prefill), 1),
        "decode_tokens_per_second": round(float(decode), 1),
        "provider": model.provider,
        "threads": providers.default_threads(),
    }
    texts = [
        tokenizer.batch_decode(side[:_REPLIES_SHOWN], skip_special_tokens=True) for side in (written, replies.by_source)
    ]
    shown = [
        {"prompt": p, "bundle": ours, "source": theirs}
        for p, ours, theirs in zip(replies.prompts, *texts, strict=False)
    ]
    return Verdict(checks, figures, shown)
