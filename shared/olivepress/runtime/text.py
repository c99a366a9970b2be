"""Generate text, and read logits, through stock GenAI."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime_genai as og

from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.samples import Messages, require_prompt
from olivepress.bundle import genai_config, tokenizer
from olivepress.runtime import providers

if TYPE_CHECKING:
    from olivepress.runtime.images import ImageInputs

PROMPT_TOKENS, NEW_TOKENS = 256, 128


class TextModel:
    def __init__(self, bundle: Path, model: og.Model) -> None:
        self.model, self.config = model, genai_config.read(bundle)
        self.provider: str = model.device_type.lower()
        self.context: int = self.config["model"]["context_length"]
        self.stop_ids = genai_config.stop_ids(self.config)
        self._bundle, self.is_chat = bundle, tokenizer.has_chat_template(bundle)
        self.sees = "vision" in self.config["model"]
        try:
            self.tokenizer = og.Tokenizer(model)
        except RuntimeError as error:
            raise OlivepressError(f"GenAI cannot load the tokenizer: {error}") from error

    @functools.cached_property
    def preparations(self) -> dict[str, Callable[[str], str]]:
        """Read on first use: it parses the whole vocabulary, which logits and timings do not need."""
        return tokenizer.text_preparations(self._bundle)

    @functools.cached_property
    def images(self) -> ImageInputs:
        from olivepress.runtime.images import ImageInputs

        if not self.sees:
            raise UsageError(f"{self._bundle} is a text model, so it takes no images.")
        return ImageInputs(self._bundle, self.tokenizer)

    def feed(self, generator: og.Generator, ids: Sequence[int], pixels: Sequence[np.ndarray] = ()) -> None:
        if pixels:
            generator.set_inputs(self.images.tensors(ids, pixels))
        else:
            generator.append_tokens(np.array(ids, np.int32))

    def encode(self, text: str) -> list[int]:
        """With the start token, if the tokenizer has one."""
        self.tokenizer.update_options(add_special_tokens="true")
        try:
            return self._ids(text)
        finally:
            self.tokenizer.update_options(add_special_tokens="false")

    def encode_chat(self, messages: Messages) -> list[int]:
        try:
            text = self.tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
        except RuntimeError as error:
            raise OlivepressError(f"The chat template refuses this conversation: {error}") from error
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        for prepare in self.preparations.values():
            text = prepare(text)
        return list(self.tokenizer.encode(text).tolist())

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
        prompt, new = min(PROMPT_TOKENS, self.context // 2), min(NEW_TOKENS, self.context // 4)
        generator = self.greedy(prompt + new + 2, min_length=prompt + new + 2)
        tokens = self.continuation(generator, [100 + i % 100 for i in range(prompt)], new + 1)
        start = time.perf_counter()
        next(tokens)
        first = time.perf_counter()
        written = sum(1 for _ in tokens)
        return prompt / (first - start), written / (time.perf_counter() - first)


class Conversation:
    """Turns of a chat. A model without a chat template continues each prompt on its own."""

    def __init__(self, model: TextModel, system: str | None, max_new_tokens: int, **search: Any) -> None:
        if system is not None and not model.is_chat:
            raise UsageError("This model has no chat template, so a system prompt would have no effect.")
        require_prompt(system or "", model.context)
        self._model, self._max_new_tokens, self._search = model, max_new_tokens, search
        self._opening: Messages = [] if system is None else [{"role": "system", "content": system}]
        self._turns: Messages = []
        self._shown: list[list[np.ndarray]] = []
        """The images of each pair of turns."""
        self._generator: og.Generator | None = None
        self._capacity = 0
        self.last: dict[str, Any] = {}
        """The latest reply, with its token counts and why it ended."""

    def stream(self, prompt: str, images: Sequence[str | Path] = ()) -> Iterator[str]:
        model = self._model
        require_prompt(prompt, model.context)
        shown = [model.images.read(Path(path)) for path in images]
        turn = {"role": "user", "content": (model.images.placeholder * len(shown) if shown else "") + prompt}
        ids, pixels = self._fit(turn, shown)
        limit = min(self._max_new_tokens, model.context - len(ids))
        generator, cached = self._resume(ids, len(ids) + limit)
        decoder, text, tokens, start = model.tokenizer.create_stream(), "", [], time.perf_counter()
        for token in model.continuation(generator, ids[cached:], limit, pixels):
            tokens.append(token)
            if token not in model.stop_ids and (piece := decoder.decode(token)):
                text += piece
                yield piece
        self._turns += [turn, {"role": "assistant", "content": text}]
        self._shown.append(shown)
        self.last = {
            "text": text,
            "ended_by": "stop token" if tokens[-1] in model.stop_ids else "length",
            "prompt_tokens": len(ids),
            "new_tokens": len(tokens),
            "seconds": round(time.perf_counter() - start, 3),
            "provider": model.provider,
        }

    def _fit(self, turn: dict[str, str], shown: list[np.ndarray]) -> tuple[list[int], list[np.ndarray]]:
        """Forget the oldest turns until a reply has room."""
        model = self._model
        while True:
            ids = (
                model.encode_chat([*self._opening, *self._turns, turn])
                if model.is_chat
                else model.encode(turn["content"])
            )
            pixels = [own for earlier in self._shown for own in earlier] + shown
            ids = model.images.expand(ids, pixels) if model.sees else ids
            if not self._turns or len(ids) + min(self._max_new_tokens, model.context // 2) <= model.context:
                break
            del self._turns[:2], self._shown[0]
        if not ids:
            raise UsageError("The prompt is empty.")
        if len(ids) >= model.context:
            raise UsageError(f"The prompt has {len(ids)} tokens, and the model's context holds {model.context}.")
        return ids, pixels

    def _resume(self, ids: list[int], length: int) -> tuple[og.Generator, int]:
        """Keep as much of the cache as the new prompt shares. Returns how many tokens are already there."""
        # GenAI's pipeline for images does not rewind its cache.
        if self._generator is not None and self._model.is_chat and not self._model.sees and length < self._capacity:
            # Always step back over the last token: GenAI lists it in the sequence before it is in the cache.
            pairs = list(zip(self._generator.get_sequence(0)[:-1], ids[:-1], strict=False))
            shared = next((at for at, (old, new) in enumerate(pairs) if old != new), len(pairs))
            # Models with recurrent state cannot rewind, and start afresh.
            with contextlib.suppress(RuntimeError):
                self._generator.rewind_to(shared)
                return self._generator, shared
        self._generator = None
        self._capacity = min(2 * length, self._model.context)
        self._generator = self._model.generator(self._capacity, **self._search)
        return self._generator, 0


def open_text(bundle: Path, provider: str | None, threads: int | None = None) -> TextModel:
    return TextModel(bundle, providers.load_best(bundle, provider, threads))
