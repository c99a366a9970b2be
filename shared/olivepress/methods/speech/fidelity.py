"""Compare a Whisper bundle's features, encoder output and teacher-forced logits with the source's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from olivepress.basics.checks import Check
from olivepress.basics.clips import Clip
from olivepress.basics.progress import track
from olivepress.methods import fidelity
from olivepress.methods.speech.source import SourceModel
from olivepress.methods.speech.windows import first_windows
from olivepress.runtime import audio
from olivepress.runtime.decoding import Attempt, Language, decode
from olivepress.runtime.speech import SpeechModel

_FEATURE_GAP = 0.01
# Relative errors of the encoder's output: float32 rounding, and quantization. Unrelated vectors give 1.4.
_ENCODER_EXACT, _ENCODER_ALIKE = 2e-3, 0.5
_SAMPLES_PER_POSITION, _EDGE = 320, 201


@dataclass
class Heard:
    """What the source makes of a window."""

    samples: np.ndarray
    features: np.ndarray
    encoded: np.ndarray
    ids: list[int]
    logits: np.ndarray
    prompt: list[int]
    """For English."""
    words: str


def record(source: SourceModel, clips: Sequence[Clip], languages: Sequence[str | None]) -> list[Heard]:
    """The first window with sound of each clip. Every other one is written with timestamps."""
    heard: list[Heard] = []
    for window, language in first_windows(clips, languages):
        attempt, samples = Attempt(window, Language(language), timestamps=len(heard) % 2 == 1), window.samples
        samples /= max(1, np.abs(samples).max())
        # Whisper mirrors a window's edges and GenAI puts zeros there. After 13 ms of silence, these are the same.
        samples[:_EDGE] = samples[audio.WINDOW - _EDGE :] = 0
        decode(source, [attempt])
        ids, encoded = (attempt.prompt + attempt.written)[: source.context - 1], source.encode([samples])
        found = source.features([samples]), encoded.last_hidden_state, source.decode(encoded, [ids]).logits
        features, hidden, logits = (x[0].cpu().numpy() for x in found)
        words = source.text([token for token in ids if token < source.tokens.end])
        heard.append(Heard(samples, features, hidden, ids, logits, source.tokens.prompt("en", False, False), words))
    return heard


def compare(
    model: SpeechModel, heard: Sequence[Heard], max_kl: float | None, limit: int | None = None
) -> tuple[list[Check], fidelity.Distance]:
    """Without `max_kl`, the bundle must match to within rounding. `limit` is of the tokens for each clip."""
    encoder, gaps, errors = model.config["encoder"], [], []

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for own in track(heard, "Comparing logits"):
            generator = model.listen([own.samples])
            for position, want in enumerate(own.logits[:limit]):
                if position:
                    model.force(generator, own.ids[position : position + 1])
                yield want, generator.get_logits()[0, -1]
            features = generator.get_input(encoder["inputs"]["audio_features"])[0]
            gaps.append(np.abs(features - own.features).max() if features.shape == own.features.shape else np.inf)
            spoken = slice(len(own.samples) // _SAMPLES_PER_POSITION + 1)
            got = generator.get_output(encoder["outputs"]["encoder_hidden_states"])[0, spoken]
            errors.append(np.linalg.norm(got - own.encoded[spoken]) / np.linalg.norm(own.encoded[spoken]))

    found, allowed = fidelity.distance_of(pairs()), _ENCODER_EXACT if max_kl is None else _ENCODER_ALIKE
    gap, error = np.max(gaps), np.max(errors)
    features = f"GenAI's log-mel features differ from transformers' by up to {gap:.1e} (limit {_FEATURE_GAP})"
    encoded = f"its output is within {error:.2%} of PyTorch's where there is audio (limit {allowed:.1%})"
    prefix = "export " if max_kl is None else ""
    return [
        Check(f"{prefix}features", bool(gap <= _FEATURE_GAP), features),
        Check(f"{prefix}encoder", bool(error <= allowed), encoded, model.provider),
        fidelity.parity_or_kl_check(found, max_kl, model.provider),
    ], found


def token_check(bundle: Path, model: SpeechModel, heard: Heard) -> Check:
    """An app gives its prompt as text, and reads the result with GenAI's tokenizer."""
    names = "<|en|><|transcribe|>" * model.tokens.is_multilingual
    if (got := model.prompt_ids(f"<|startoftranscript|>{names}<|notimestamps|>")) != heard.prompt:
        return Check("tokens", False, f"GenAI encodes the prompt as {got}, and transformers as {heard.prompt}")
    return fidelity.decoding_check(model.text([token for token in heard.ids if token < model.tokens.end]), heard.words)
