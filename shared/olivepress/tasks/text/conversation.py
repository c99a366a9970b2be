"""A chat with a bundle, which keeps its cache from turn to turn."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as og

from olivepress.basics.errors import UsageError
from olivepress.basics.samples import Messages, require_prompt
from olivepress.bundle import genai_config
from olivepress.tasks.text.model import TextModel, shared_length

# GenAI makes the keys anew when a reply passes this length, but not when a prompt jumps over it.
_LONGROPE_SWITCH = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}


class Conversation:
    """Turns of a chat. A model without a chat template continues each prompt on its own."""

    def __init__(self, model: TextModel, system: str | None, max_new_tokens: int, **search: Any) -> None:
        if system is not None and not model.is_chat:
            raise UsageError("This model has no chat template, so a system prompt would have no effect.")
        require_prompt(system or "", model.context)
        self._model = model
        self._max_new_tokens = max_new_tokens
        can_share = genai_config.can_share_cache(model.bundle)
        self._search = search | ({"past_present_share_buffer": True} if can_share else {})
        self._opening: Messages = [] if system is None else [{"role": "system", "content": system}]
        self._turns: Messages = []
        self._images: list[list[np.ndarray]] = []
        """The images of each pair of turns."""
        self._generator: og.Generator | None = None
        self._capacity = 0
        self.last: dict[str, Any] = {}
        """The latest reply, with its token counts and why it ended."""

    def stream(self, prompt: str, images: Sequence[str | Path] = ()) -> Iterator[str]:
        model = self._model
        require_prompt(prompt, model.context)
        if images and model.images is None:
            raise UsageError("This is a text model, so it takes no images.")
        new_images = [model.images.read(Path(path)) for path in images]
        turn = {"role": "user", "content": "".join(model.images.placeholder for _ in images) + prompt}
        ids, pixels = self._fit(turn, new_images)
        limit = min(self._max_new_tokens, model.context - len(ids))
        generator, cached = self._resume(ids, len(ids) + limit)
        decoder = model.tokenizer.create_stream()
        text = ""
        tokens = []
        start = time.perf_counter()
        for token in model.continuation(generator, ids[cached:], limit, pixels):
            tokens.append(token)
            if token not in model.stop_ids and (piece := decoder.decode(token)):
                text += piece
                yield piece
        self._turns += [turn, {"role": "assistant", "content": text}]
        self._images.append(new_images)
        self.last = {
            "text": text,
            "ended_by": "stop token" if tokens[-1] in model.stop_ids else "length",
            "prompt_tokens": len(ids),
            "new_tokens": len(tokens),
            "seconds": round(time.perf_counter() - start, 3),
            "provider": model.provider,
        }

    def _fit(self, turn: dict[str, str], new_images: list[np.ndarray]) -> tuple[list[int], list[np.ndarray]]:
        """Forget the oldest turns until a reply has room."""
        model = self._model
        while True:
            messages = [*self._opening, *self._turns, turn]
            ids = model.encode_chat(messages) if model.is_chat else model.encode(turn["content"])
            pixels = [image for earlier in self._images for image in earlier] + new_images
            ids = model.images.expand(ids, pixels) if model.images else ids
            if not self._turns or len(ids) + min(self._max_new_tokens, model.context // 2) <= model.context:
                break
            del self._turns[:2], self._images[0]
        if not ids:
            raise UsageError("The prompt is empty.")
        if len(ids) >= model.context:
            raise UsageError(f"The prompt has {len(ids)} tokens, and the model's context holds {model.context}.")
        return ids, pixels

    def _resume(self, ids: list[int], length: int) -> tuple[og.Generator, int]:
        """Keep as much of the cache as the new prompt shares. Returns how many tokens are already there."""
        can_rewind = self._model.is_chat and self._model.can_rewind and length < self._capacity
        if self._generator is not None and can_rewind and not self._changes_rope(self._generator, ids):
            # Always step back over the last token: GenAI lists it in the sequence before it is in the cache.
            shared = shared_length(self._generator.get_sequence(0)[:-1], ids[:-1])
            # Models with recurrent state cannot rewind, and start afresh.
            with contextlib.suppress(RuntimeError):
                self._generator.rewind_to(shared)
                return self._generator, shared
        self._generator = None
        self._capacity = min(2 * length, self._model.context)
        self._generator = self._model.generator(self._capacity, **self._search)
        return self._generator, 0

    def _changes_rope(self, generator: og.Generator, ids: list[int]) -> bool:
        """Whether the cached keys and the new prompt lie on different sides of LongRoPE's switch."""
        switch = _LONGROPE_SWITCH.get(self._model.config["model"]["type"], math.inf)
        return (len(generator.get_sequence(0)) - 1 > switch) != (len(ids) > switch)
