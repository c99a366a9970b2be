"""Prove a vision-language bundle against its source: as a text model, and then with images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from olivepress.basics import memory
from olivepress.basics.checks import Check, Verdict
from olivepress.basics.pictures import open_image
from olivepress.basics.progress import say, track
from olivepress.basics.questions import Question
from olivepress.bundle import contents
from olivepress.methods import reference
from olivepress.methods.half_checks import load_checked
from olivepress.methods.verify_text import verify_text
from olivepress.methods.vision import answers, fidelity, source
from olivepress.runtime.text import Conversation, TextModel, open_text

_ANSWER_TOKENS, _TOKENS_IN_SOFTWARE = 32, 2
_ACCURACY_MARGIN = 0.1


def verify_vision(
    bundle: Path,
    checkpoint: Path,
    max_kl: float,
    samples: Sequence[Question] | None = None,
    provider: str | None = None,
) -> Verdict:
    for question in samples or ():
        open_image(question.image)
    verdict, preparer = verify_text(bundle, checkpoint, max_kl, None, provider), source.Preparer(checkpoint)
    say("Showing images to the source model")
    exact = reference.load_exact(checkpoint)
    seen, small = fidelity.record(exact, preparer), fidelity.record(exact, preparer, (2, 2))
    del exact
    theirs = _source_answers(checkpoint, preparer, samples) if samples else []
    memory.release()

    def briefly(slow: TextModel) -> list[Check]:
        found = fidelity.compare(slow, small, max_kl, _TOKENS_IN_SOFTWARE)[:2]
        return [replace(check, name=f"float16 arithmetic, {check.name}") for check in found]

    model, checks = load_checked(bundle, provider, open_text, briefly)
    verdict.checks += checks
    verdict.checks += fidelity.compare(model, seen, None if contents.is_exact(bundle) else max_kl)
    verdict.checks += fidelity.app_checks(model, seen[0], preparer.cell, preparer.config.vision_config.image_size)
    if samples:
        ours = [
            "".join(Conversation(model, None, _ANSWER_TOKENS, do_sample=False).stream(own.prompt, [own.image]))
            for own in track(samples, "Asking the bundle")
        ]
        _score(verdict, samples, ours, theirs, model.provider)
    return verdict


def _source_answers(checkpoint: Path, preparer: source.Preparer, questions: Sequence[Question]) -> list[str]:
    model, stops = reference.load_model(checkpoint, "auto"), reference.stop_ids(checkpoint, preparer.tokenizer)
    replies = [
        source.reply(model, preparer.inputs([open_image(own.image)], own.prompt), _ANSWER_TOKENS, stops)
        for own in track(questions, "Asking the source model")
    ]
    return [preparer.tokenizer.decode(reply, skip_special_tokens=True) for reply in replies]


def _score(verdict: Verdict, questions: Sequence[Question], ours: list[str], theirs: list[str], provider: str) -> None:
    same = sum(a.split() == b.split() for a, b in zip(ours, theirs, strict=True))
    own, other = (answers.accuracy(questions, side) for side in (ours, theirs))
    verdict.figures |= {"accuracy": own, "source_accuracy": other, "same_reply": round(same / len(ours), 4)}
    verdict.replies = [
        {"prompt": question.prompt, "bundle": a, "source": b}
        for question, a, b in zip(questions, ours, theirs, strict=True)
    ]
    if own is not None and other is not None:
        count = sum(bool(question.answer) for question in questions)
        detail = f"{own:.1%} of {count} answers are right; the source has {other:.1%}"
        # With few questions, one answer alone is more than the margin.
        verdict.checks.append(Check("accuracy", own >= other - max(_ACCURACY_MARGIN, 1.5 / count), detail, provider))
