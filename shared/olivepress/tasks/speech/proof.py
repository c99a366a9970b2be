"""Prove a speech bundle against its source."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import jiwer
import numpy as np
import torch
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.files import read_json
from olivepress.basics.progress import doing
from olivepress.checks.fidelity import Distance
from olivepress.checks.proof import Proof, shown_replies
from olivepress.checks.settings import settings_check
from olivepress.tasks.speech import SpeechFamily
from olivepress.tasks.speech.decoding import Listener
from olivepress.tasks.speech.samples import HELD_OUT, Clip, read_clips
from olivepress.tasks.speech.transcriber import Transcriber, Transcript

_CLIPS_COMPARED = 12
_FLOAT16_TOKENS = 8
# One word is about a point on the built-in clips, so this finds a broken bundle. KL finds a poor one.
_WER_MARGIN = 0.1
# A source that is worse than this does not know the language, and its words turn on any rounding.
_USABLE_WER = 0.5
# Written without spaces, so each character counts as a word.
_UNSPACED = ("bo", "ja", "km", "lo", "my", "th", "yue", "zh")


class Comparison(Protocol):
    """A family's own view of a window, which goes deeper than its words."""

    def record(self, source: Any, clips: Sequence[Clip], languages: Sequence[str | None]) -> Sequence[Any]:
        """What the source makes of each clip's first window. Each has its `samples`."""

    def compare(
        self, model: Any, recorded: Sequence[Any], max_kl: float | None, limit: int | None = None
    ) -> tuple[list[Check], Distance]: ...

    def setting_faults(self, model: Any, checkpoint: Path) -> Iterator[str]:
        """Where the settings that an app reads differ from the source's."""

    def token_check(self, bundle: Path, model: Any, recorded: Any) -> Check: ...


class SpeechProof(Proof):
    family: SpeechFamily

    def record_source(self) -> None:
        source = self.family.load_source(self.checkpoint, torch.float32)
        self.scorer = Scorer(self.checkpoint)
        self.clips = list(self.samples or read_clips(HELD_OUT))
        shortest_first = sorted(self.clips, key=lambda clip: len(clip.text or ""))
        if not self.samples and not self._knows_english(source, shortest_first[0]):
            # Its words mean nothing here, and it is likely to write to the end of every window.
            self.clips = shortest_first[:2]
        self.languages = [source.tokens.language_code(clip.language) for clip in self.clips]
        spread = slice(None, None, -(-len(self.clips) // _CLIPS_COMPARED))
        self.recorded = self.family.comparison.record(source, self.clips[spread], self.languages[spread])
        doing("Transcribing with the source model")
        transcriber = Transcriber(source)
        self.source_transcripts = list(transcriber.transcribe([clip.audio for clip in self.clips], self.languages))
        self.source_retries = transcriber.retries

    def check_float16(self, model: Any) -> list[Check]:
        shortest = min(self.recorded, key=lambda recorded: len(recorded.samples))
        checks, _ = self.family.comparison.compare(model, [shortest], self.max_kl, _FLOAT16_TOKENS)
        return [replace(check, name=f"float16 arithmetic, {check.name}") for check in checks if check.provider]

    def compare(self, model: Any) -> Verdict:
        comparison = self.family.comparison
        faults = comparison.setting_faults(model, self.checkpoint)
        checks = [settings_check("lengths, special tokens and decoding rules", faults)]
        checks.append(comparison.token_check(self.bundle, model, self.recorded[0]))
        closeness, distance = comparison.compare(model, self.recorded, self.kl_limit)
        checks += closeness
        if not np.isfinite(distance.kl).all():
            return Verdict(checks)
        doing("Transcribing with the bundle")
        transcriber = Transcriber(model)
        transcripts, speed = transcriber.timed([clip.audio for clip in self.clips], self.languages)
        figures: dict[str, Any] = distance.figures() | self._error_rates(transcripts)
        figures["audio_seconds_per_second"] = round(speed, 1)
        if figures["source_wer"] <= _USABLE_WER:
            extra_loops = transcriber.retries - self.source_retries
            checks.append(_word_check(figures, extra_loops, len(self.clips), model.provider))
        said = [clip.text or clip.audio.name for clip in self.clips]
        heard = [transcript.text for transcript in transcripts]
        source_heard = [transcript.text for transcript in self.source_transcripts]
        return Verdict(checks, figures, shown_replies(said, heard, source_heard))

    def _knows_english(self, source: Listener, clip: Clip) -> bool:
        (heard,) = Transcriber(source).transcribe([clip.audio], [clip.language])
        return self.scorer.rates([clip.text or ""], [heard.text], [clip.language])[0] < 1

    def _error_rates(self, transcripts: Sequence[Transcript]) -> dict[str, Any]:
        """A clip without a text is scored against the source's transcript."""
        source_heard = [transcript.text for transcript in self.source_transcripts]
        languages = [transcript.language for transcript in self.source_transcripts]
        said = [text if clip.text is None else clip.text for clip, text in zip(self.clips, source_heard, strict=True)]
        wer, cer = self.scorer.rates(said, [transcript.text for transcript in transcripts], languages)
        source_wer, source_cer = self.scorer.rates(said, source_heard, languages)
        return {"wer": wer, "cer": cer, "source_wer": source_wer, "source_cer": source_cer, "clips": len(self.clips)}


def _word_check(figures: dict[str, Any], extra_loops: int, clips: int, provider: str) -> Check:
    detail = "WER {wer:.2%} and CER {cer:.2%}; the source has {source_wer:.2%} and {source_cer:.2%}".format(**figures)
    if extra_loops > 1 + clips // 20:
        return Check("words", False, f"{detail}; the bundle loops {extra_loops} times more than the source", provider)
    return Check("words", figures["wer"] <= figures["source_wer"] + _WER_MARGIN, detail, provider)


class Scorer:
    def __init__(self, checkpoint: Path) -> None:
        spellings = checkpoint / "normalizer.json"
        self._english = EnglishTextNormalizer(read_json(spellings) if spellings.exists() else {})
        self._other = BasicTextNormalizer()

    def normalized(self, text: str, language: str | None) -> str:
        words = (self._english if language in ("en", None) else self._other)(text).split()
        return " ".join("".join(words) if language in _UNSPACED else words)

    def rates(self, wanted: Sequence[str], got: Sequence[str], languages: Sequence[str | None]) -> tuple[float, float]:
        """WER and CER: all errors over all words, so that a long clip counts for more than a short one."""
        said, heard = (list(map(self.normalized, side, languages, strict=False)) for side in (wanted, got))
        return round(float(jiwer.wer(said, heard)), 4), round(float(jiwer.cer(said, heard)), 4)


def decoding_check(read: str, words: str) -> Check:
    """For a transcript, once the prompt's ids are known to match."""
    if read.split() != words.split() and "\ufffd" not in words:
        return Check("tokens", False, f"GenAI decodes {words[:80]!r} as {read[:80]!r}")
    return Check("tokens", True, "GenAI encodes the prompt and decodes a transcript as transformers does")
