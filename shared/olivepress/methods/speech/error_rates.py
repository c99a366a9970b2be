"""Corpus word and character error rates, after Whisper's text normalizer."""

from collections.abc import Sequence
from pathlib import Path

import jiwer
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from olivepress.basics.files import read_json


class Scorer:
    def __init__(self, checkpoint: Path) -> None:
        spellings = checkpoint / "normalizer.json"
        self._english = EnglishTextNormalizer(read_json(spellings) if spellings.exists() else {})
        self._other = BasicTextNormalizer()

    def normalized(self, text: str, language: str | None) -> str:
        return " ".join((self._english if language in ("en", None) else self._other)(text).split())

    def rates(self, wanted: Sequence[str], got: Sequence[str], languages: Sequence[str | None]) -> tuple[float, float]:
        """WER and CER: all errors over all words, so that a long clip counts for more than a short one."""
        said, heard = (list(map(self.normalized, side, languages, strict=False)) for side in (wanted, got))
        return round(float(jiwer.wer(said, heard)), 4), round(float(jiwer.cer(said, heard)), 4)
