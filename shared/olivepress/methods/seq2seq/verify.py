"""Prove a text-to-text bundle against its source."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.examples import Example
from olivepress.basics.progress import track
from olivepress.bundle import contents
from olivepress.methods import fidelity, probes, reference
from olivepress.methods.half_checks import load_checked
from olivepress.methods.search.metrics import Scores
from olivepress.methods.seq2seq import source
from olivepress.runtime import sessions
from olivepress.runtime.seq2seq import Seq2SeqBundle, source_of

_MOST_PROMPTS, _TOKENS_IN_SOFTWARE, _SHOWN = 64, 8, 3


def distance(bundle: Seq2SeqBundle, expected: Sequence[source.Written], limit: int | None = None) -> fidelity.Distance:
    """A token at a time through the cache, as an app runs it."""

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for own in track(expected, "Comparing logits"):
            steps = bundle.model.steps(source_of(own.prompt), own.reply[0])
            for at, want in enumerate(own.logits[:limit]):
                yield want, (steps.send(own.reply[at : at + 1]) if at else next(steps))[0]

    return fidelity.distance_of(pairs())


def verify_seq2seq(
    folder: Path, checkpoint: Path, max_kl: float, samples: Sequence[Example] | None = None, provider: str | None = None
) -> Verdict:
    examples = source.require_text(samples or source.held_out(checkpoint))
    examples = examples[:: -(-len(examples) // _MOST_PROMPTS)]
    tokenizer = reference.load_tokenizer(checkpoint)
    expected = source.record(
        reference.load_model(checkpoint, torch.float32), tokenizer, examples, source.CHECKED_TOKENS
    )

    def load(own: Path, provider: str | None) -> Seq2SeqBundle:
        return Seq2SeqBundle(own, sessions.device_for(own, provider), max_new_tokens=source.CHECKED_TOKENS)

    def briefly(slow: Seq2SeqBundle) -> list[Check]:
        found = distance(slow, expected[:1], _TOKENS_IN_SOFTWARE)
        return [fidelity.kl_check("float16 arithmetic", found, max_kl, slow.provider)]

    bundle, checks = load_checked(folder, provider, load, briefly)
    odd = [text for text in probes.AWKWARD_TEXTS if bundle.encode(text) != tokenizer(text).input_ids]
    checks.append(Check("token ids", not odd, f"differ on {odd[0]!r}" if odd else "equal to transformers'"))
    found = distance(bundle, expected)
    checks.append(fidelity.parity_or_kl_check(found, None if contents.is_exact(folder) else max_kl, bundle.provider))
    if not np.isfinite(found.kl).all():
        return Verdict(checks)

    rows = [bundle.rules.write(bundle.model, source_of(own.prompt))[0] for own in expected]
    ours, theirs = (
        sum(len(row) <= bundle.rules.most_tokens for row in side) for side in (rows, [e.reply for e in expected])
    )
    detail = f"{ours} of {len(rows)} replies end by themselves; the source has {theirs}"
    checks.append(Check("stopping", ours >= theirs - 1 - len(rows) // 5, detail, bundle.provider))
    texts = [bundle.decode(row[1:]) for row in rows]
    prefill, decode = np.median([bundle.token_rates() for _ in range(3)], axis=0)
    figures = {
        "megabytes": round(contents.megabytes(folder), 2),
        **found.figures(),
        "same_reply": round(float(np.mean([row == own.reply for row, own in zip(rows, expected, strict=True)])), 4),
        "prefill_tokens_per_second": round(float(prefill), 1),
        "decode_tokens_per_second": round(float(decode), 1),
        "provider": bundle.provider,
        "threads": sessions.default_threads(),
    }
    if known := [at for at, example in enumerate(examples) if example.reference is not None]:
        for key, side in (("bleu", texts), ("source_bleu", [own.text for own in expected])):
            figures[key] = Scores(
                "bleu", [str(examples[at].reference) for at in known], [side[at] for at in known]
            ).value
    shown = zip(examples[:_SHOWN], texts, expected, strict=False)
    return Verdict(checks, figures, [{"prompt": e.input, "bundle": text, "source": own.text} for e, text, own in shown])
