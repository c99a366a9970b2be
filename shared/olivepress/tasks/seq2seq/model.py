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
        self._longest, self.provider = plain.read(bundle)["context_length"], device.provider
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
        if images or not prompt.strip():
            raise UsageError("This is a text model, so it takes no images." if images else "The prompt is empty.")
        require_prompt(prompt, self._longest)
        if len(ids := self.encode(prompt)) > self._longest:
            raise UsageError(f"The prompt has {len(ids)} tokens, and the model takes {self._longest}.")
        shown, start = "", time.perf_counter()
        for (row,) in self.rules.steps(self.model, source_of(ids)):
            # Half a character decodes as a replacement mark, which the next token may take back.
            if piece := self.decode(row[1:]).rstrip("\ufffd")[len(shown) :]:
                shown += piece
                yield piece
        self.last = {
            "text": shown,
            "ended_by": "stop token"
            if row[-1] in self.rules.stops and len(row) <= self.rules.most_tokens
            else "length",
            "prompt_tokens": len(ids),
            "new_tokens": len(row) - 1,
            "seconds": round(time.perf_counter() - start, 3),
            "provider": self.provider,
        }

    def token_rates(self) -> tuple[float, float]:
        """Tokens a second while reading a prompt, and while writing."""
        prompt, new, start = min(256, self._longest), min(128, self._longest - 1), time.perf_counter()
        next(steps := self.model.steps(source_of([5 + at % 50 for at in range(prompt)]), self.rules.start))
        first = time.perf_counter()
        for _ in range(new):
            steps.send([5])
        return prompt / (first - start), new / (time.perf_counter() - first)
