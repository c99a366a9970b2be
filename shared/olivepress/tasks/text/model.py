"""Generate text, and read logits, through stock GenAI."""

import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as og

from olivepress.basics.errors import OlivepressError
from olivepress.basics.samples import Messages
from olivepress.bundle import genai_config, tokenizer

_TIMED_PROMPT_TOKENS = 256
_TIMED_NEW_TOKENS = 128


class TextReader:
    """GenAI's tokenizer, with the steps that apps must take before it."""

    def __init__(self, bundle: Path, model: og.Model | None = None) -> None:
        self.bundle = bundle
        try:
            self.tokenizer = og.Tokenizer(model or _config_for_tokenizer(bundle))
        except RuntimeError as error:
            raise OlivepressError(f"GenAI cannot load the tokenizer: {error}") from error

    @functools.cached_property
    def preparations(self) -> dict[str, Callable[[str], str]]:
        """Read on first use: it parses the whole vocabulary, which logits and timings do not need."""
        return tokenizer.text_preparations(self.bundle)

    def encode(self, text: str) -> list[int]:
        """With the start token, if the tokenizer has one."""
        self.tokenizer.update_options(add_special_tokens="true")
        try:
            return self._ids(text)
        finally:
            self.tokenizer.update_options(add_special_tokens="false")

    def encode_chat(self, messages: Messages, **switches: bool) -> list[int]:
        """GenAI hands a template no variables, so `switches` are set in front of it."""
        settings = "".join(f"{{%- set {name} = {json.dumps(is_on)} -%}}" for name, is_on in switches.items())
        own = {"template_str": settings + tokenizer.chat_template(self.bundle)} if switches else {}
        try:
            text = self.tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True, **own)
        except RuntimeError as error:
            raise OlivepressError(f"The chat template refuses this conversation: {error}") from error
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        for prepare in self.preparations.values():
            text = prepare(text)
        return list(self.tokenizer.encode(text).tolist())


def _config_for_tokenizer(folder: Path) -> og.Config:
    """For a folder that has no graph yet."""
    if not (folder / genai_config.FILE).exists():
        genai_config.write(folder, {"model": {"type": "decoder", "context_length": 1}})
    return og.Config(str(folder))


class TextModel(TextReader):
    def __init__(self, bundle: Path, model: og.Model) -> None:
        super().__init__(bundle, model)
        self.model = model
        self.config = genai_config.read(bundle)
        self.provider: str = model.device_type.lower()
        self.context: int = self.config["model"]["context_length"]
        self.stop_ids = genai_config.stop_ids(self.config)
        self.is_chat = tokenizer.has_chat_template(bundle)
        # GenAI's pipeline for images does not rewind its cache.
        self.can_rewind = "vision" not in self.config["model"]
        self.images: Any = None
        """Set by a family that takes them. It has `placeholder`, `token`, `read`, `pixels`, `expand` and `tensors`."""

    def feed(self, generator: og.Generator, ids: Sequence[int], pixels: Sequence[np.ndarray] = ()) -> None:
        if pixels:
            generator.set_inputs(self.images.tensors(ids, pixels))
        else:
            generator.append_tokens(np.array(ids, np.int32))

    def generator(self, max_length: int, **search: Any) -> og.Generator:
        params = og.GeneratorParams(self.model)
        params.set_search_options(max_length=min(max_length, self.context), **search)
        return og.Generator(self.model, params)

    def greedy(self, max_length: int, **search: Any) -> og.Generator:
        return self.generator(max_length, do_sample=False, num_beams=1, repetition_penalty=1.0, **search)

    def continuation(
        self, generator: og.Generator, prompt: Sequence[int], limit: int, pixels: Sequence[np.ndarray] = ()
    ) -> Iterator[int]:
        """Up to `limit` tokens. The last is a stop token if the model ended by itself."""
        self.feed(generator, prompt, pixels)
        for _ in range(limit):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])
            if generator.is_done():
                return

    def logits_from(
        self, generator: og.Generator, ids: Sequence[int], first: int, pixels: Sequence[np.ndarray] = ()
    ) -> Iterator[np.ndarray]:
        """The logits at each position from `first` on: one prefill, then a token at a time through the cache."""
        for fed in [ids[: first + 1], *([token] for token in ids[first + 1 :])]:
            self.feed(generator, fed, pixels)
            pixels = ()
            yield np.array(generator.get_logits(), np.float32).ravel()

    def token_rates(self) -> tuple[float, float]:
        """Tokens a second while reading a prompt, and while writing."""
        prompt_length = min(_TIMED_PROMPT_TOKENS, self.context // 2)
        reply_length = min(_TIMED_NEW_TOKENS, self.context // 4)
        total = prompt_length + reply_length + 2
        prompt = [100 + position % 100 for position in range(prompt_length)]
        tokens = self.continuation(self.greedy(total, min_length=total), prompt, reply_length + 1)
        start = time.perf_counter()
        next(tokens)
        prefilled = time.perf_counter()
        written = sum(1 for _ in tokens)
        return prompt_length / (prefilled - start), written / (time.perf_counter() - prefilled)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both start with."""
    shortest = min(len(first), len(second))
    return next((position for position in range(shortest) if first[position] != second[position]), shortest)
