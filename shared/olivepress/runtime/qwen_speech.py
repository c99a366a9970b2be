"""Step through a Qwen3-ASR bundle in stock GenAI."""

from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime_genai as og

from olivepress.bundle import tokenizer
from olivepress.runtime.audio import RATE
from olivepress.runtime.qwen_tokens import QwenTokens, audio_tokens, most_tokens
from olivepress.runtime.text import TextModel


class QwenModel:
    # GenAI's pipeline for this kind of model takes one prompt at a time.
    batch_size = 1

    def __init__(self, bundle: Path, model: og.Model, context: str = "") -> None:
        self._decoder = decoder = TextModel(bundle, model)
        self.loaded, self.provider = model, decoder.provider
        self.tokens = QwenTokens(tokenizer.added_tokens(bundle), decoder.encode, self._decode, context)

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokens.text(tokens)

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._decoder.tokenizer.decode(np.array(tokens, np.int32))) if tokens else ""

    def steps(self, clips: Sequence[np.ndarray]) -> Generator[np.ndarray, Sequence[int]]:
        (samples,), inputs = clips, og.NamedTensors()
        ids = self.tokens.around(len(samples))
        inputs["input_ids"], inputs["waveform"] = np.array([ids], np.int32), np.ascontiguousarray(samples[None])
        inputs["audio_sizes"] = np.array([audio_tokens(len(samples))], np.int64)
        generator = self._decoder.greedy(len(ids) + most_tokens(len(samples) / RATE) + 1)
        generator.set_inputs(inputs)
        while True:
            generator.append_tokens(np.array((yield generator.get_logits()[:, -1]), np.int32))
