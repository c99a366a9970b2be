"""Whisper's special tokens, and which tokens may follow which."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from olivepress.basics.errors import OlivepressError, UsageError, nearest
from olivepress.tasks.speech.decoding import NO_SPEECH, Attempt, log_probability

_SMALLEST_MULTILINGUAL = 51865


class WhisperTokens:
    def __init__(
        self, special: Mapping[str, int], vocabulary_size: int, settings: Mapping[str, Any], context: int
    ) -> None:
        """`special` has the tokenizer's added tokens, and `settings` the keys of generation_config.json."""
        try:
            self.start, self.end, self.transcribe, self.translate, self.no_timestamps = (
                special[f"<|{name}|>"]
                for name in ("startoftranscript", "endoftext", "transcribe", "translate", "notimestamps")
            )
        except KeyError as error:
            raise OlivepressError(f"The tokenizer is not Whisper's: it has no {error.args[0]}.") from None
        self.no_speech, self.first_timestamp = self.no_timestamps - 1, self.no_timestamps + 1
        # A token that GenAI does not take for padding.
        self.idle, self.context = self.no_timestamps, context
        self.can_translate = self.is_multilingual = bool(
            settings.get("is_multilingual", vocabulary_size >= _SMALLEST_MULTILINGUAL)
        )
        self.languages = {name[2:-2]: token for name, token in special.items() if self.start < token < self.translate}
        self._suppressed, self._never_first = (
            [token for token in settings.get(key) or [] if 0 <= token < vocabulary_size]
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        self._latest_first = self.first_timestamp + settings.get("max_initial_timestamp_index", 50)
        forced = [token for _, token in settings.get("forced_decoder_ids", [])]
        self.default_language: str | None = settings.get("language") or next(
            (code for code, token in self.languages.items() if token in forced), None
        )

    def language_code(self, given: str | None) -> str | None:
        """None where it is to be detected. `de-DE` is `de`."""
        code = given and re.split("[-_]", given.strip().lower())[0]
        if not self.is_multilingual:
            if code not in (None, "en"):
                raise UsageError(f"This model knows only English, not {given!r}.")
            return "en"
        if code is not None and code not in self.languages:
            hint = nearest("", self.languages)
            raise UsageError(f"{given!r} is not the code of a language that this model knows. {hint}")
        return code or self.default_language

    def prompt(self, language: str, translate: bool, timestamps: bool) -> list[int]:
        task = [self.languages[language], self.translate if translate else self.transcribe]
        return [self.start, *task * self.is_multilingual, *[self.no_timestamps] * (not timestamps)]

    def longest(self, attempt: Attempt) -> int:
        return self.context

    def begin(self, attempt: Attempt, logits: np.ndarray) -> None:
        attempt.no_speech = math.exp(log_probability(logits, self.no_speech))
        code = attempt.language.code or max(self.languages, key=lambda code: logits[self.languages[code]])
        if attempt.no_speech < NO_SPEECH:
            attempt.language.code = code
        attempt.prompt = self.prompt(code, attempt.translate, attempt.timestamps)

    def finish(self, attempt: Attempt) -> None:
        """The language was known from the start."""

    def restrict(self, logits: np.ndarray, written: Sequence[int], timestamps: bool) -> None:
        first = self.first_timestamp
        logits[self._suppressed] = logits[self.end + 1 : first] = -np.inf
        if not written:
            logits[self._never_first] = -np.inf
        times = [token for token in written if token >= first] if timestamps else []
        if not timestamps:
            logits[first:] = -np.inf
        elif not times:
            logits[:first] = logits[self._latest_first + 1 :] = -np.inf
        elif written[-1] < first:
            logits[first : times[-1] + 1] = -np.inf
        elif len(times) % 2:
            logits[first:] = -np.inf
        else:
            logits[: self.end] = logits[first : times[-1]] = -np.inf
        # Timestamps share their probability, so together they may beat a word that beats each of them.
        if timestamps and np.logaddexp.reduce(logits[first:]) > logits[:first].max():
            logits[:first] = -np.inf
