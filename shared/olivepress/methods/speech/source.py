"""Whisper in PyTorch, with the interface of a bundle."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from olivepress.bundle.whisper_files import generation_settings
from olivepress.graph.whisper.assemble import FEATURES
from olivepress.methods import reference
from olivepress.methods.quantize.program import Tensors, best_device
from olivepress.runtime.audio import RATE, Window
from olivepress.runtime.decoding import Attempt, Language
from olivepress.runtime.whisper_tokens import WhisperTokens


class SourceModel:
    batch_size = 2

    def __init__(self, checkpoint: Path, dtype: torch.dtype = torch.float32) -> None:
        self.model = reference.load_model(checkpoint, dtype).to(best_device())
        self.tokenizer, config = reference.load_tokenizer(checkpoint), self.model.config
        self.extractor = transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        self.context: int = config.max_target_positions
        self.tokens = WhisperTokens(
            self.tokenizer.get_added_vocab(), config.vocab_size, generation_settings(checkpoint), self.context
        )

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
        encoded, cache = self.encode(clips), None
        chosen: Sequence[int] = [self.tokens.start] * len(clips)
        while True:
            result = self.decode(encoded, [[token] for token in chosen], cache)
            cache = result.cache
            chosen = yield result.logits[:, -1].float().cpu().numpy()
