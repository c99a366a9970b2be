"""Run a Qwen3-ASR bundle in stock GenAI. Its reply is `language English<asr_text>` and then the words."""

import re
import sys
import unicodedata
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime_genai as og

from olivepress.basics.errors import OlivepressError, UsageError, nearest
from olivepress.basics.samples import require_prompt
from olivepress.bundle import tokenizer
from olivepress.tasks.speech.audio import RATE
from olivepress.tasks.speech.decoding import Attempt
from olivepress.tasks.text.model import TextModel

LANGUAGES = dict(
    pair.split(":")
    for pair in "ar:Arabic cs:Czech da:Danish de:German el:Greek en:English es:Spanish fa:Persian fi:Finnish "  # noqa: SIM905
    "fil:Filipino fr:French hi:Hindi hu:Hungarian id:Indonesian it:Italian ja:Japanese ko:Korean mk:Macedonian "
    "ms:Malay nl:Dutch pl:Polish pt:Portuguese ro:Romanian ru:Russian sv:Swedish th:Thai tr:Turkish vi:Vietnamese "
    "yue:Cantonese zh:Chinese".split()
)
OPENING = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n<|audio_start|>"
CLOSING = "<|audio_end|><|im_end|>\n<|im_start|>assistant\n"
LONGEST_CONTEXT = 4096
_CODES = {name.lower(): code for code, name in LANGUAGES.items()}
# Some scripts take a token for each letter.
_TOKENS_PER_SECOND = 25
_SPARE_TOKENS = 32


def audio_tokens(samples: int) -> int:
    seconds, frames = divmod(max(samples, 8000) // 160, 100)
    return 13 * seconds + (frames + 7) // 8


def most_tokens(seconds: float) -> int:
    return _SPARE_TOKENS + round(_TOKENS_PER_SECOND * seconds)


class QwenTokens:
    is_multilingual = True
    can_translate = False
    first_timestamp = sys.maxsize
    languages = LANGUAGES

    def __init__(
        self,
        special: Mapping[str, int],
        encode: Callable[[str], list[int]],
        decode: Callable[[Sequence[int]], str],
        context: str = "",
    ) -> None:
        """`special` has the tokenizer's added tokens, which all come after its words."""
        try:
            self.end = self.idle = special["<|endoftext|>"]
            self._turn_end = special["<|im_end|>"]
            self.audio = special["<|audio_pad|>"]
            self._marker = special["<asr_text>"]
        except KeyError as error:
            raise OlivepressError(f"The tokenizer is not Qwen3-ASR's: it has no {error.args[0]}.") from None
        if control := next((name for name in special if name in context), None):
            raise UsageError(f"{control} is one of the model's control tokens, so it cannot be part of the context.")
        require_prompt(context, LONGEST_CONTEXT)
        self._encode, self._decode = encode, decode
        self._opening, self._closing = encode(OPENING.format(context)), encode(CLOSING)
        if len(self._opening) > LONGEST_CONTEXT:
            raise UsageError(f"The context has {len(self._opening)} tokens, and the limit is {LONGEST_CONTEXT}.")

    def around(self, samples: int) -> list[int]:
        """The whole prompt for a clip."""
        return [*self._opening, *[self.audio] * audio_tokens(samples), *self._closing]

    def text(self, tokens: Sequence[int]) -> str:
        """With a space in front, as Whisper writes it, in the scripts that use spaces."""
        text = self._decode([token for token in tokens if token < self.end])
        return text if not text or re.match("CJK|HIRAGANA|KATAKANA", unicodedata.name(text[0], "")) else f" {text}"

    def language_code(self, given: str | None) -> str | None:
        if given is None:
            return None
        name = re.split("[-_]", given.strip().lower())[0]
        if (code := _CODES.get(name, name)) not in LANGUAGES:
            raise UsageError(f"{given!r} is not the code of a language that this model knows. {nearest('', LANGUAGES)}")
        return code

    def longest(self, attempt: Attempt) -> int:
        return most_tokens(attempt.window.seconds)

    def begin(self, attempt: Attempt, logits: np.ndarray) -> None:
        # A detected language is not forced on later windows: the model could then no longer say that it hears none.
        code = attempt.language.given
        attempt.prompt = self._closing[-1:] + (self._encode(f"language {LANGUAGES[code]}<asr_text>") if code else [])

    def restrict(self, logits: np.ndarray, written: Sequence[int], timestamps: bool) -> None:
        end = max(logits[self.end], logits[self._turn_end])
        marker = -np.inf if self._marker in written else logits[self._marker]
        logits[self.end :] = -np.inf
        logits[self.end] = end
        logits[self._marker] = marker

    def finish(self, attempt: Attempt) -> None:
        """Move the language from what was written to the prompt."""
        if self._marker in attempt.written:
            cut = attempt.written.index(self._marker) + 1
            name = self.text(attempt.written[:cut]).strip().lower().removeprefix("language").strip()
            attempt.prompt = attempt.prompt + attempt.written[:cut]
            attempt.written = attempt.written[cut:]
            if attempt.written and name not in ("", "none"):
                attempt.language.code = attempt.language.code or _CODES.get(name, name)


class QwenModel:
    # GenAI's pipeline for this kind of model takes one prompt at a time.
    batch_size = 1

    def __init__(self, bundle: Path, model: og.Model, context: str = "") -> None:
        self.bundle = bundle
        self.loaded = model
        self._decoder = TextModel(bundle, model)
        self.provider = self._decoder.provider
        self.tokens = QwenTokens(tokenizer.added_tokens(bundle), self._decoder.encode, self._decode, context)

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokens.text(tokens)

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._decoder.tokenizer.decode(np.array(tokens, np.int32))) if tokens else ""

    def steps(self, clips: Sequence[np.ndarray]) -> Generator[np.ndarray, Sequence[int]]:
        (samples,) = clips
        ids = self.tokens.around(len(samples))
        inputs = og.NamedTensors()
        inputs["input_ids"] = np.array([ids], np.int32)
        inputs["waveform"] = np.ascontiguousarray(samples[None])
        inputs["audio_sizes"] = np.array([audio_tokens(len(samples))], np.int64)
        generator = self._decoder.greedy(len(ids) + most_tokens(len(samples) / RATE) + 1)
        generator.set_inputs(inputs)
        while True:
            chosen = yield generator.get_logits()[:, -1]
            generator.append_tokens(np.array(chosen, np.int32))
