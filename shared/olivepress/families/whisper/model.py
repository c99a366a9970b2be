"""Step through a Whisper bundle in stock GenAI."""

import io
import wave
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime_genai as og

from olivepress.basics.files import read_json
from olivepress.bundle import genai_config, tokenizer
from olivepress.families.whisper.tokens import WhisperTokens
from olivepress.tasks.speech.audio import RATE, WINDOW

_FRAME = 400
_CACHE_BYTES, _LARGEST_BATCH = 200e6, 8


class WhisperModel:
    def __init__(self, bundle: Path, model: og.Model) -> None:
        self.model, self.config = model, genai_config.read(bundle)["model"]
        self.provider: str = model.device_type.lower()
        self.context: int = self.config["context_length"]
        self.processor = model.create_multimodal_processor()
        settings = bundle / genai_config.GENERATION
        self.tokens = WhisperTokens(
            tokenizer.added_tokens(bundle),
            self.config["vocab_size"],
            read_json(settings) if settings.exists() else {},
            self.context,
        )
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
            self.force(generator, (yield generator.get_logits()[:, -1]))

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
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 4, RATE, len(padded), "NONE", ""))
        file.writeframes((padded * (2**31 - 1)).astype(np.int32).tobytes())
    return buffer.getvalue()
