"""Step through a Whisper bundle in stock GenAI, and the rules for the tokens that it may write."""

import io
import math
import re
import wave
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as og

from olivepress.basics.errors import OlivepressError, UsageError, nearest
from olivepress.basics.files import read_json
from olivepress.bundle import genai_config, generation, tokenizer
from olivepress.tasks.speech.audio import RATE, WINDOW
from olivepress.tasks.speech.decoding import NO_SPEECH, Attempt, log_probability

_FRAME = 400
_CACHE_BYTES = 200e6
_LARGEST_BATCH = 8
_SMALLEST_MULTILINGUAL = 51865

_GENERATION_KEYS = (
    "suppress_tokens",
    "begin_suppress_tokens",
    "max_initial_timestamp_index",
    "is_multilingual",
    "language",
    "forced_decoder_ids",
)


class WhisperModel:
    def __init__(self, bundle: Path, model: og.Model) -> None:
        self.bundle = bundle
        self.model = model
        self.config = genai_config.read(bundle)["model"]
        self.provider: str = model.device_type.lower()
        self.context: int = self.config["context_length"]
        self.processor = model.create_multimodal_processor()
        settings_file = bundle / genai_config.GENERATION
        settings = read_json(settings_file) if settings_file.exists() else {}
        self.tokens = WhisperTokens(tokenizer.added_tokens(bundle), self.config["vocab_size"], settings, self.context)
        decoder = self.config["decoder"]
        cache_bytes = 2 * 1500 * 4 * decoder["hidden_size"] * decoder["num_hidden_layers"]
        self.batch_size = max(1, min(_LARGEST_BATCH, int(_CACHE_BYTES / cache_bytes)))

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.processor.decode(np.array(tokens, np.int32))) if tokens else ""

    def listen(self, clips: Sequence[np.ndarray]) -> og.Generator:
        """A generator that has the clips and the start token."""
        params = og.GeneratorParams(self.model)
        params.set_search_options(batch_size=len(clips), max_length=self.context, do_sample=False, num_beams=1)
        generator = og.Generator(self.model, params)
        audios = og.Audios.open_bytes(*map(wav_bytes, clips))
        generator.set_inputs(self.processor(["<|startoftranscript|>"] * len(clips), audios=audios))
        return generator

    def steps(self, clips: Sequence[np.ndarray]) -> Generator[np.ndarray, Sequence[int]]:
        """Yields the logits of each clip, and takes the token that each continues with."""
        generator = self.listen(clips)
        while True:
            chosen = yield generator.get_logits()[:, -1]
            self.force(generator, chosen)

    def force(self, generator: og.Generator, tokens: Sequence[int]) -> None:
        """GenAI takes no tokens in the middle of a batch, but it follows its logits."""
        logits = np.zeros((len(tokens), 1, self.config["vocab_size"]), np.float32)
        logits[range(len(tokens)), 0, tokens] = 1
        generator.set_logits(logits)
        generator.generate_next_token()

    def prompt_ids(self, prompt: str) -> list[int]:
        inputs = self.processor([prompt], audios=og.Audios.open_bytes(wav_bytes(np.zeros(RATE))))
        return list(inputs["input_ids"].as_numpy()[0].tolist())


def wav_bytes(samples: np.ndarray) -> bytes:
    """GenAI leaves out the frames that reach past a clip's end, so zeros are added for them."""
    padded = np.pad(samples, (0, min(_FRAME, WINDOW - len(samples)))).astype(np.float64)
    # Lossy formats overshoot full scale.
    padded /= max(1, np.abs(padded).max())
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 4, RATE, len(padded), "NONE", ""))
        file.writeframes((padded * (2**31 - 1)).astype(np.int32).tobytes())
    return buffer.getvalue()


class WhisperTokens:
    def __init__(
        self, special: Mapping[str, int], vocabulary_size: int, settings: Mapping[str, Any], context: int
    ) -> None:
        """`special` has the tokenizer's added tokens, and `settings` the keys of generation_config.json."""
        try:
            self.start = special["<|startoftranscript|>"]
            self.end = special["<|endoftext|>"]
            self.transcribe = special["<|transcribe|>"]
            self.translate = special["<|translate|>"]
            self.no_timestamps = special["<|notimestamps|>"]
        except KeyError as error:
            raise OlivepressError(f"The tokenizer is not Whisper's: it has no {error.args[0]}.") from None
        self.no_speech = self.no_timestamps - 1
        self.first_timestamp = self.no_timestamps + 1
        # A token that GenAI does not take for padding.
        self.idle = self.no_timestamps
        self.context = context
        self.is_multilingual = bool(settings.get("is_multilingual", vocabulary_size >= _SMALLEST_MULTILINGUAL))
        self.can_translate = self.is_multilingual
        self.languages = {name[2:-2]: token for name, token in special.items() if self.start < token < self.translate}
        self._suppressed, self._never_first = (
            [token for token in settings.get(key) or [] if 0 <= token < vocabulary_size]
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        self._latest_first = self.first_timestamp + settings.get("max_initial_timestamp_index", 50)
        forced = [token for _, token in settings.get("forced_decoder_ids", [])]
        forced_languages = (code for code, token in self.languages.items() if token in forced)
        self.default_language: str | None = settings.get("language") or next(forced_languages, None)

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
        prompt = [self.start, *task] if self.is_multilingual else [self.start]
        return prompt if timestamps else [*prompt, self.no_timestamps]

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


def generation_settings(checkpoint: Path) -> dict[str, Any]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    settings = generation.generation_settings(checkpoint, _GENERATION_KEYS)
    if not (checkpoint / genai_config.GENERATION).exists():
        # In config.json, the language is only the default of the model that it was fine-tuned from.
        settings.pop("forced_decoder_ids", None)
    if language := str(settings.get("language") or "").lower().strip("<|>"):
        settings["language"] = TO_LANGUAGE_CODE.get(language, language)
    return settings
