"""Run a text-to-text bundle."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from olivepress.basics.devices import Device
from olivepress.basics.errors import UsageError
from olivepress.basics.files import read_json
from olivepress.basics.samples import require_prompt
from olivepress.bundle import genai_config, plain, tokenizer
from olivepress.runtime.encoder_decoder import EncoderDecoder, TextRules, source_of
from olivepress.runtime.sessions import Session


class Seq2SeqBundle:
    """Answers each prompt on its own."""

    def __init__(self, bundle: Path, device: Device, threads: int | None = None) -> None:
        self._longest = plain.read(bundle)["context_length"]
        self.provider = device.provider
        self.rules = TextRules(read_json(bundle / genai_config.GENERATION), self._longest - 1)
        self.encode, self.decode = tokenizer.plain_tokenizer(bundle)
        encoder, decoder = (bundle / name for name in plain.graph_names(bundle))
        self.model = EncoderDecoder(Session(encoder, device, threads, spin=False), Session(decoder, device, threads))
        self.last: dict[str, Any] = {}
        """The latest reply, with its token counts and why it ended."""

    def limited_to(self, max_new_tokens: int) -> Self:
        self.rules.most_tokens = min(max_new_tokens, self._longest - 1)
        return self

    def stream(self, prompt: str, images: Sequence[str | Path] = ()) -> Iterator[str]:
        if images:
            raise UsageError("This is a text model, so it takes no images.")
        if not prompt.strip():
            raise UsageError("The prompt is empty.")
        require_prompt(prompt, self._longest)
        ids = self.encode(prompt)
        if len(ids) > self._longest:
            raise UsageError(f"The prompt has {len(ids)} tokens, and the model takes {self._longest}.")
        text = ""
        start = time.perf_counter()
        for (row,) in self.rules.steps(self.model, source_of(ids)):
            # Half a character decodes as a replacement mark, which the next token may take back.
            if piece := self.decode(row[1:]).rstrip("\ufffd")[len(text) :]:
                text += piece
                yield piece
        stopped = row[-1] in self.rules.stops and len(row) <= self.rules.most_tokens
        self.last = {
            "text": text,
            "ended_by": "stop token" if stopped else "length",
            "prompt_tokens": len(ids),
            "new_tokens": len(row) - 1,
            "seconds": round(time.perf_counter() - start, 3),
            "provider": self.provider,
        }

    def token_rates(self) -> tuple[float, float]:
        """Tokens a second while reading a prompt, and while writing."""
        prompt_length = min(256, self._longest)
        reply_length = min(128, self._longest - 1)
        start = time.perf_counter()
        steps = self.model.steps(source_of([5 + position % 50 for position in range(prompt_length)]), self.rules.start)
        next(steps)
        prefilled = time.perf_counter()
        for _ in range(reply_length):
            steps.send([5])
        return prompt_length / (prefilled - start), reply_length / (time.perf_counter() - prefilled)
