"""Clips as the samples of a search on Whisper's graphs, from any exporter."""

import functools
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from olivepress.basics.samples import Example
from olivepress.families.whisper.model import WhisperTokens
from olivepress.graph.feeds import Feeds
from olivepress.runtime.encoder_decoder import EncoderDecoder
from olivepress.search.inputs import Inputs
from olivepress.tasks.speech import audio, decoding

_LANGUAGE = "language"
"""Among a clip's feeds: its language's code, or an empty one where that is to be detected."""


@dataclass
class _Listener:
    """The graphs on features that are already computed."""

    tokens: WhisperTokens
    model: EncoderDecoder
    feeds: Feeds

    def steps(self, clips: Sequence[np.ndarray]) -> Generator[np.ndarray, Sequence[int]]:
        return self.model.steps(self.feeds, self.tokens.start)


@dataclass
class _Writer:
    tokens: WhisperTokens

    def write(self, model: EncoderDecoder, feeds: Feeds) -> list[list[int]]:
        silence = audio.Window(np.zeros(0), 0)
        attempts = [decoding.Attempt(silence, decoding.Language(code or None)) for (code,) in feeds[_LANGUAGE]]
        listener: Any = _Listener(self.tokens, model, feeds)
        decoding.decode(listener, attempts)
        return [[*attempt.prompt, *attempt.written, self.tokens.end] for attempt in attempts]

    def generate_options(self, feeds: Feeds) -> dict[str, Any]:
        task = {"language": feeds[_LANGUAGE][0, 0] or None, "task": "transcribe"}
        return {"max_length": self.tokens.context, **(task if self.tokens.is_multilingual else {})}


class WhisperInputs(Inputs):
    decoded_metric = "wer"

    @functools.cached_property
    def writer(self) -> _Writer:
        from olivepress.checks import reference
        from olivepress.families.whisper.model import generation_settings

        special = reference.load_tokenizer(self.checkpoint).get_added_vocab()
        longest = min(self.config.get("max_target_positions", 448), self.most_tokens + 4)
        return _Writer(WhisperTokens(special, self.config["vocab_size"], generation_settings(self.checkpoint), longest))

    def feeds_of(self, example: Example) -> Feeds:
        if example.audio is None:
            return super().feeds_of(example)
        import transformers

        windows = audio.windows(example.audio)
        window = next(windows)
        if next(windows, None):
            raise ValueError(f"{example.audio} is longer than the 30 seconds that one sample may have.")
        extractor = transformers.WhisperFeatureExtractor(self.config.get("num_mel_bins", 80))
        features = extractor([window.samples], sampling_rate=audio.RATE, return_tensors="np").input_features
        code = self.writer.tokens.language_code(example.language) or ""
        return self.fitted({str(self.wanted[0].name): features}) | {_LANGUAGE: np.array([[code]], object)}

    def words(self, answer: list[int]) -> list[int]:
        return [token for token in answer if token < self.writer.tokens.end]

    def normalized(self, text: str) -> str:
        """Without case and punctuation."""
        return self._scorer.normalized(text, "en" if text.isascii() else "other")

    @functools.cached_property
    def _scorer(self) -> Any:
        from olivepress.tasks.speech.proof import Scorer

        return Scorer(self.checkpoint)
