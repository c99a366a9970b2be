"""Whisper in PyTorch with the interface of a bundle, and how a bundle is compared with it."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from olivepress.basics.checks import Check
from olivepress.basics.progress import track
from olivepress.bundle import genai_config, tokenizer
from olivepress.checks import fidelity, reference
from olivepress.checks.settings import differences, generator_faults
from olivepress.families.whisper.assemble import FEATURES
from olivepress.families.whisper.model import WhisperModel, WhisperTokens, generation_settings
from olivepress.graph import io
from olivepress.quantize.program import Tensors
from olivepress.runtime.processors import best_device
from olivepress.tasks.speech.audio import RATE, WINDOW, Window
from olivepress.tasks.speech.calibration import first_windows
from olivepress.tasks.speech.decoding import Attempt, Language, decode
from olivepress.tasks.speech.proof import decoding_check
from olivepress.tasks.speech.samples import Clip

_FEATURE_GAP = 0.01
# Relative errors of the encoder's output: float32 rounding, and quantization. Unrelated vectors give 1.4.
_ENCODER_EXACT = 2e-3
_ENCODER_ALIKE = 0.5
_SAMPLES_PER_POSITION = 320
_EDGE = 201


class WhisperSource:
    batch_size = 2

    def __init__(self, checkpoint: Path, dtype: torch.dtype = torch.float32) -> None:
        self.model = reference.load_model(checkpoint, dtype).to(best_device())
        self.tokenizer = reference.load_tokenizer(checkpoint)
        config = self.model.config
        self.extractor = transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        self.context: int = config.max_target_positions
        settings = generation_settings(checkpoint)
        self.tokens = WhisperTokens(self.tokenizer.get_added_vocab(), config.vocab_size, settings, self.context)

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(tokens))

    def features(self, clips: Sequence[np.ndarray]) -> torch.Tensor:
        return self.extractor(list(clips), sampling_rate=RATE, return_tensors="pt").input_features

    @torch.inference_mode()
    def encode(self, clips: Sequence[np.ndarray]) -> Any:
        return self.model.get_encoder()(self.features(clips).to(self.model.device, self.model.dtype))

    @torch.inference_mode()
    def decode(self, encoded: Any, ids: Sequence[Sequence[int]], cache: Any = None) -> Any:
        inputs = torch.tensor(ids, device=self.model.device)
        return self.model(encoder_outputs=encoded, decoder_input_ids=inputs, cache=cache, use_cache=True)

    def attempt(self, window: Window, language: str | None, way: int) -> Attempt:
        return Attempt(window, Language(language), self.tokens.can_translate and way % 5 == 4, way % 2 == 1)

    def window(self, attempt: Attempt) -> Tensors:
        ids = torch.tensor([attempt.prompt + attempt.written], dtype=torch.int32)
        return {"input_ids": ids, FEATURES: self.features([attempt.window.samples])}

    def steps(self, clips: Sequence[np.ndarray]) -> Generator[np.ndarray, Sequence[int]]:
        encoded = self.encode(clips)
        cache = None
        chosen: Sequence[int] = [self.tokens.start] * len(clips)
        while True:
            result = self.decode(encoded, [[token] for token in chosen], cache)
            cache = result.cache
            chosen = yield result.logits[:, -1].float().cpu().numpy()


@dataclass
class Recorded:
    """What the source makes of a window."""

    samples: np.ndarray
    features: np.ndarray
    encoded: np.ndarray
    ids: list[int]
    logits: np.ndarray
    prompt: list[int]
    """For English."""
    words: str


def record(source: WhisperSource, clips: Sequence[Clip], languages: Sequence[str | None]) -> list[Recorded]:
    """The first window with sound of each clip. Every other one is written with timestamps."""
    recorded: list[Recorded] = []
    for window, language in first_windows(clips, languages):
        attempt = Attempt(window, Language(language), timestamps=len(recorded) % 2 == 1)
        samples = window.samples
        samples /= max(1, np.abs(samples).max())
        # Whisper mirrors a window's edges and GenAI puts zeros there. After 13 ms of silence, these are the same.
        samples[:_EDGE] = samples[WINDOW - _EDGE :] = 0
        decode(source, [attempt])
        ids = (attempt.prompt + attempt.written)[: source.context - 1]
        encoded = source.encode([samples])
        features = source.features([samples])[0].cpu().numpy()
        hidden = encoded.last_hidden_state[0].cpu().numpy()
        logits = source.decode(encoded, [ids]).logits[0].cpu().numpy()
        prompt = source.tokens.prompt("en", translate=False, timestamps=False)
        words = source.text([token for token in ids if token < source.tokens.end])
        recorded.append(Recorded(samples, features, hidden, ids, logits, prompt, words))
    return recorded


def compare(
    model: WhisperModel, recorded: Sequence[Recorded], max_kl: float | None, limit: int | None = None
) -> tuple[list[Check], fidelity.Distance]:
    """Without `max_kl`, the bundle must match to within rounding. `limit` is of the tokens for each clip."""
    encoder = model.config["encoder"]
    gaps = []
    errors = []

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for clip in track(recorded, "Comparing logits"):
            generator = model.listen([clip.samples])
            for position, want in enumerate(clip.logits[:limit]):
                if position:
                    model.force(generator, clip.ids[position : position + 1])
                yield want, generator.get_logits()[0, -1]
            features = generator.get_input(encoder["inputs"]["audio_features"])[0]
            gaps.append(np.abs(features - clip.features).max() if features.shape == clip.features.shape else np.inf)
            spoken = slice(len(clip.samples) // _SAMPLES_PER_POSITION + 1)
            got = generator.get_output(encoder["outputs"]["encoder_hidden_states"])[0, spoken]
            errors.append(np.linalg.norm(got - clip.encoded[spoken]) / np.linalg.norm(clip.encoded[spoken]))

    distance = fidelity.distance_of(pairs())
    allowed = _ENCODER_EXACT if max_kl is None else _ENCODER_ALIKE
    gap = np.max(gaps)
    error = np.max(errors)
    features = f"GenAI's log-mel features differ from transformers' by up to {gap:.1e} (limit {_FEATURE_GAP})"
    encoded = f"its output is within {error:.2%} of PyTorch's where there is audio (limit {allowed:.1%})"
    prefix = "export " if max_kl is None else ""
    return [
        Check(f"{prefix}features", bool(gap <= _FEATURE_GAP), features),
        Check(f"{prefix}encoder", bool(error <= allowed), encoded, model.provider),
        fidelity.parity_or_kl_check(distance, max_kl, model.provider),
    ], distance


def setting_faults(model: WhisperModel, checkpoint: Path) -> Iterator[str]:
    config = genai_config.read(model.bundle)
    source = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    special = reference.load_tokenizer(checkpoint).get_added_vocab()
    yield from generator_faults(config, source.max_target_positions)
    yield from differences(
        {"eos_token_id": genai_config.stop_ids(config)}, {"eos_token_id": [special["<|endoftext|>"]]}
    )
    yield from itertools.islice(differences(tokenizer.added_tokens(model.bundle), special), 2)
    has_rules = (model.bundle / genai_config.GENERATION).exists()
    # GenAI itself applies no such rules, so its builder writes none.
    if has_rules or io.load(model.bundle / model.config["decoder"]["filename"]).producer_name != "onnxruntime-genai":
        yield from differences(generation_settings(model.bundle) if has_rules else {}, generation_settings(checkpoint))


def token_check(bundle: Path, model: WhisperModel, recorded: Recorded) -> Check:
    """An app gives its prompt as text, and reads the result with GenAI's tokenizer."""
    names = "<|en|><|transcribe|>" if model.tokens.is_multilingual else ""
    if (got := model.prompt_ids(f"<|startoftranscript|>{names}<|notimestamps|>")) != recorded.prompt:
        return Check("tokens", False, f"GenAI encodes the prompt as {got}, and transformers as {recorded.prompt}")
    return decoding_check(model.text([token for token in recorded.ids if token < model.tokens.end]), recorded.words)
