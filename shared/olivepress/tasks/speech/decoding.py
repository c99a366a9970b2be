"""Greedy decoding of a batch of windows."""

from collections.abc import Container, Generator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from olivepress.basics.errors import OlivepressError
from olivepress.tasks.speech.audio import Window

SECONDS_PER_TIMESTAMP = 0.02
# Whisper's own thresholds for a window without speech.
NO_SPEECH = 0.6
_UNSURE = -1.0

_LOOP_TOKENS = 24
_LOOP_REPEATS = 3


class Rules(Protocol):
    """How one kind of model is prompted, and what it may write."""

    end: int
    """Words have lower ids than this."""
    idle: int
    """What a finished row of a batch goes on with."""
    first_timestamp: int
    can_translate: bool
    is_multilingual: bool

    @property
    def languages(self) -> Container[str]: ...

    def language_code(self, given: str | None) -> str | None: ...

    def longest(self, attempt: Attempt) -> int:
        """In tokens, from the start of the attempt's prompt."""

    def begin(self, attempt: Attempt, logits: np.ndarray) -> None:
        """Set its prompt, whose first token the model has already read."""

    def restrict(self, logits: np.ndarray, written: Sequence[int], timestamps: bool) -> None:
        """Rule out, in place, what cannot follow `written`."""

    def finish(self, attempt: Attempt) -> None: ...


class Listener(Protocol):
    """A bundle, or its source."""

    batch_size: int

    @property
    def tokens(self) -> Rules: ...

    def steps(self, clips: Sequence[np.ndarray]) -> Generator[np.ndarray, Sequence[int]]: ...

    def text(self, tokens: Sequence[int]) -> str: ...


@dataclass
class Language:
    """Shared by the windows of a file. Unless it is given, the first window with speech decides."""

    code: str | None = None

    def __post_init__(self) -> None:
        self.given = self.code


@dataclass
class Attempt:
    window: Window
    language: Language
    translate: bool = False
    timestamps: bool = False
    prompt: list[int] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    """After the prompt, without the end token."""
    ended_by: Literal["end token", "loop", "length"] | None = None
    no_speech: float = 0.0
    log_probability: float = 0.0
    """Only counted where `no_speech` is high."""

    @property
    def has_speech(self) -> bool:
        return self.no_speech < NO_SPEECH or self.log_probability / (len(self.written) + 1) > _UNSURE


def decode(model: Listener, attempts: Sequence[Attempt]) -> None:
    """Fills in the attempts."""
    tokens = model.tokens
    steps = model.steps([attempt.window.samples for attempt in attempts])
    logits = next(steps)
    if not np.isfinite(logits).all():
        raise OlivepressError("The model's logits are infinite or NaN; does float16 overflow?")
    for attempt, row in sorted(zip(attempts, logits, strict=True), key=lambda pair: pair[0].window.start):
        tokens.begin(attempt, row)
    longest = max(map(tokens.longest, attempts))
    for position in range(1, longest):
        chosen = [_choose(attempt, row, position, tokens) for attempt, row in zip(attempts, logits, strict=True)]
        if all(attempt.ended_by for attempt in attempts) or position == longest - 1:
            break
        logits = steps.send(chosen)
    for attempt in attempts:
        attempt.ended_by = attempt.ended_by or "length"
        tokens.finish(attempt)


def log_probability(logits: np.ndarray, token: int) -> float:
    return float(logits[token] - logits.max() - np.log(np.exp(logits - logits.max()).sum()))


def _choose(attempt: Attempt, logits: np.ndarray, position: int, tokens: Rules) -> int:
    if position < len(attempt.prompt):
        return attempt.prompt[position]
    if not attempt.ended_by:
        tokens.restrict(logits, attempt.written, attempt.timestamps)
        token = int(logits.argmax())
        if attempt.no_speech >= NO_SPEECH:
            attempt.log_probability += log_probability(logits, token)
        if token != tokens.end:
            attempt.written.append(token)
            _stop_loop(attempt, tokens.end)
            return token
        attempt.ended_by = "end token"
    return tokens.idle


def _stop_loop(attempt: Attempt, end: int) -> None:
    """If the words keep repeating, stop and keep their first round."""
    places = [place for place, token in enumerate(attempt.written) if token < end]
    words = [attempt.written[place] for place in places]
    for period in range(1, len(words) // _LOOP_REPEATS + 1):
        span = max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        if span <= len(words) and words[-1] == words[-1 - period] and words[period - span :] == words[-span:-period]:
            del attempt.written[places[period - span] :]
            attempt.ended_by = "loop"
            return
