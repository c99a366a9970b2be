"""Prove a speech bundle against its source."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from olivepress.basics import memory
from olivepress.basics.checks import Check, Verdict
from olivepress.basics.clips import Clip, read_clips
from olivepress.basics.progress import say
from olivepress.bundle import contents
from olivepress.methods.half_checks import load_checked
from olivepress.methods.speech import HELD_OUT, fidelity, qwen
from olivepress.methods.speech.calibration import load_source
from olivepress.methods.speech.error_rates import Scorer
from olivepress.runtime import providers
from olivepress.runtime.decoding import Listener
from olivepress.runtime.listeners import open_listener
from olivepress.runtime.transcriber import Transcriber
from olivepress.runtime.transcripts import Transcript

_CLIPS_COMPARED, _TOKENS_IN_SOFTWARE, _SHOWN = 12, 8, 3
# One word is about a point on the built-in clips, so this finds a broken bundle. KL finds a poor one.
_WER_MARGIN = 0.1
# A source that is worse than this does not know the language, and its words turn on any rounding.
_USABLE_WER = 0.5


def verify_speech(
    bundle: Path, checkpoint: Path, max_kl: float, samples: Sequence[Clip] | None = None, provider: str | None = None
) -> Verdict:
    source = load_source(checkpoint)
    kind: Any = qwen if isinstance(source, qwen.QwenSource) else fidelity
    clips = list(samples or read_clips(HELD_OUT))
    if not samples and not _knows_english(
        source, Scorer(checkpoint), min(clips, key=lambda clip: len(clip.text or ""))
    ):
        # Its words mean nothing here, and it is likely to write to the end of every window.
        clips = sorted(clips, key=lambda clip: len(clip.text or ""))[:2]
    languages, paths = [source.tokens.language_code(clip.language) for clip in clips], [clip.audio for clip in clips]
    spread = slice(None, None, -(-len(clips) // _CLIPS_COMPARED))
    heard = kind.record(source, clips[spread], languages[spread])
    say("Transcribing with the source model")
    by_source = Transcriber(source)
    theirs, source_retries = list(by_source.transcribe(paths, languages)), by_source.retries
    del source, by_source
    memory.release()

    def briefly(slow: Any) -> list[Check]:
        shortest = min(heard, key=lambda own: len(own.samples))
        found = kind.compare(slow, [shortest], max_kl, _TOKENS_IN_SOFTWARE)[0]
        return [replace(check, name=f"float16 arithmetic, {check.name}") for check in found if check.provider]

    model, checks = load_checked(bundle, provider, open_listener, briefly)
    checks.append(kind.token_check(bundle, model, heard[0]))
    found, distance = kind.compare(model, heard, None if contents.is_exact(bundle) else max_kl)
    checks += found
    figures: dict[str, Any] = {"megabytes": round(contents.megabytes(bundle), 2), **distance.figures()}
    if not np.isfinite(distance.kl).all():
        return Verdict(checks)

    say("Transcribing with the bundle")
    transcriber = Transcriber(model)
    ours, speed = transcriber.timed(paths, languages)
    figures |= _error_rates(Scorer(checkpoint), clips, ours, theirs)
    checks.append(_word_check(figures, transcriber.retries - source_retries, len(clips), model.provider))
    figures |= {"audio_seconds_per_second": round(speed, 1), "provider": model.provider}
    shown = [
        {"prompt": clip.text or clip.audio.name, "bundle": own.text, "source": other.text}
        for clip, own, other in zip(clips[:_SHOWN], ours, theirs, strict=False)
    ]
    return Verdict(checks, figures | {"threads": providers.default_threads()}, shown)


def _knows_english(source: Listener, scorer: Scorer, clip: Clip) -> bool:
    (heard,) = Transcriber(source).transcribe([clip.audio], [clip.language])
    return scorer.rates([clip.text or ""], [heard.text], [clip.language])[0] < 1


def _error_rates(
    scorer: Scorer, clips: Sequence[Clip], ours: Sequence[Transcript], theirs: Sequence[Transcript]
) -> dict[str, Any]:
    """A clip without a text is scored against the source's transcript."""
    wanted = [other.text if clip.text is None else clip.text for clip, other in zip(clips, theirs, strict=True)]
    languages = [other.language for other in theirs]
    (wer, cer), (source_wer, source_cer) = (
        scorer.rates(wanted, [own.text for own in side], languages) for side in (ours, theirs)
    )
    return {"wer": wer, "cer": cer, "source_wer": source_wer, "source_cer": source_cer, "clips": len(clips)}


def _word_check(figures: dict[str, Any], extra_loops: int, clips: int, provider: str) -> Check:
    detail = "WER {wer:.2%} and CER {cer:.2%}; the source has {source_wer:.2%} and {source_cer:.2%}".format(**figures)
    if figures["source_wer"] > _USABLE_WER:
        return Check("words", True, f"{detail}, too high to set a limit", provider)
    if extra_loops > 1 + clips // 20:
        return Check("words", False, f"{detail}; the bundle loops {extra_loops} times more than the source", provider)
    return Check("words", figures["wer"] <= figures["source_wer"] + _WER_MARGIN, detail, provider)
