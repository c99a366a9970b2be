"""Qwen3-ASR in PyTorch with the interface of a bundle, and how a bundle is compared with it."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from olivepress.basics.checks import Check
from olivepress.basics.progress import track
from olivepress.bundle import genai_config
from olivepress.checks import fidelity, reference
from olivepress.checks.settings import differences, generator_faults
from olivepress.families.qwen3_asr.graphs import FEATURES, WAVEFORM
from olivepress.families.qwen3_asr.model import QwenModel, QwenTokens
from olivepress.quantize.program import FIRST_SCORED, Tensors
from olivepress.runtime.processors import best_device
from olivepress.tasks.speech.audio import RATE, Window
from olivepress.tasks.speech.calibration import first_windows
from olivepress.tasks.speech.decoding import Attempt, Language, decode
from olivepress.tasks.speech.proof import decoding_check
from olivepress.tasks.speech.samples import Clip

# It makes the tokenizers meet digits, accents and another script.
_CONTEXT = "Names: Zoe\u0308 at 10:45, 東京."


def feature_extractor(checkpoint: Path, mel_bins: int) -> Any:
    if any((checkpoint / name).exists() for name in ("preprocessor_config.json", "processor_config.json")):
        return transformers.Qwen3ASRFeatureExtractor.from_pretrained(checkpoint, dither=0.0)
    return transformers.Qwen3ASRFeatureExtractor(mel_bins)


class QwenSource:
    batch_size = 1

    def __init__(self, checkpoint: Path, dtype: torch.dtype = torch.float32) -> None:
        self.model = reference.load_model(checkpoint, dtype).to(best_device())
        tokenizer = reference.load_tokenizer(checkpoint)
        self.extractor = feature_extractor(checkpoint, self.model.config.audio_config.num_mel_bins)
        self.tokens = QwenTokens(tokenizer.get_added_vocab(), tokenizer.encode, tokenizer.decode)
        self.with_context = QwenTokens(tokenizer.get_added_vocab(), tokenizer.encode, tokenizer.decode, _CONTEXT)

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokens.text(tokens)

    def features(self, samples: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Padded to whole seconds, and their mask."""
        extracted = self.extractor([samples], sampling_rate=RATE, padding=True, return_attention_mask=True)
        return extracted["input_features"], extracted["attention_mask"]

    @torch.inference_mode()
    def read(self, samples: np.ndarray, reply: Sequence[int]) -> Any:
        """With logits for each token of the reply, and for the next."""
        features, mask = self.features(samples)
        device = self.model.device
        return self.model(
            input_ids=torch.tensor([[*self.tokens.around(len(samples)), *reply]], device=device),
            input_features=features.to(device, self.model.dtype),
            input_features_mask=mask.to(device),
            logits_to_keep=len(reply) + 1,
            use_cache=True,
        )

    @torch.inference_mode()
    def steps(self, clips: Sequence[np.ndarray]) -> Generator[np.ndarray, Sequence[int]]:
        result = self.read(clips[0], [])
        while True:
            chosen = yield result.logits[:, -1].float().cpu().numpy()
            ids = torch.tensor([chosen], device=self.model.device)
            result = self.model(input_ids=ids, cache=result.cache, use_cache=True)

    def attempt(self, window: Window, language: str | None, way: int) -> Attempt:
        return Attempt(window, Language(language if way % 2 else None))

    def window(self, attempt: Attempt) -> Tensors:
        features, mask = self.features(attempt.window.samples)
        prompt = self.tokens.around(len(attempt.window.samples))
        return {
            "input_ids": torch.tensor([prompt + attempt.prompt[1:] + attempt.written]),
            FEATURES: features[..., : mask.sum()].contiguous(),
            WAVEFORM: torch.tensor(attempt.window.samples[None]),
            FIRST_SCORED: torch.tensor(len(prompt) - 1),
        }


@dataclass
class Recorded:
    samples: np.ndarray
    reply: list[int]
    logits: np.ndarray
    prompt: list[int]
    """With a context."""
    words: str


def record(source: QwenSource, clips: Sequence[Clip], languages: Sequence[str | None]) -> list[Recorded]:
    recorded: list[Recorded] = []
    for window, language in first_windows(clips, languages):
        attempt = source.attempt(window, language, way=len(recorded))
        decode(source, [attempt])
        samples = window.samples
        reply = attempt.prompt[1:] + attempt.written
        logits = source.read(samples, reply).logits[0].cpu().numpy()
        recorded.append(Recorded(samples, reply, logits, source.with_context.around(len(samples)), source.text(reply)))
    return recorded


def compare(
    model: QwenModel, recorded: Sequence[Recorded], max_kl: float | None, limit: int | None = None
) -> tuple[list[Check], fidelity.Distance]:
    """Without `max_kl`, the bundle must match to within rounding. `limit` is of the tokens for each clip."""
    distance = fidelity.distance_of(
        pair
        for clip in track(recorded, "Comparing logits")
        for pair in fidelity.teacher_forced(model.steps([clip.samples]), clip.reply, clip.logits[:limit])
    )
    return [fidelity.parity_or_kl_check(distance, max_kl, model.provider)], distance


def setting_faults(model: QwenModel, checkpoint: Path) -> Iterator[str]:
    config = genai_config.read(model.bundle)
    source = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    yield from generator_faults(config, source.get_text_config().max_position_embeddings)
    stops = {"eos_token_id": sorted(reference.stop_ids(checkpoint, reference.load_tokenizer(checkpoint)))}
    yield from differences({"eos_token_id": sorted(genai_config.stop_ids(config))}, stops)


def token_check(bundle: Path, model: QwenModel, recorded: Recorded) -> Check:
    want = recorded.prompt
    got = QwenModel(bundle, model.loaded, _CONTEXT).tokens.around(len(recorded.samples))
    if got != want:
        return Check("tokens", False, f"GenAI encodes the prompt as {got[:24]}, and transformers as {want[:24]}")
    return decoding_check(model.text(recorded.reply), recorded.words)
