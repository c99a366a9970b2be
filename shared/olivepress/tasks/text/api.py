"""Generate text with a bundle."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError
from olivepress.basics.progress import logged, say
from olivepress.commands.bundles import found_bundle
from olivepress.tasks.text import Text


def chat(
    bundle: str | Path,
    system: str | None = None,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    seed: int | None = None,
    provider: str | None = None,
    threads: int | None = None,
    recipe: str | Path | None = None,
) -> Any:
    """Load a bundle. `stream(prompt, images)` on the result yields each reply in pieces and remembers the turns."""
    if max_new_tokens < 1 or (temperature or 0) < 0:
        raise UsageError("max_new_tokens must be at least 1, and temperature cannot be negative.")
    search: dict[str, Any] = {} if seed is None else {"random_seed": seed}
    if temperature is not None:
        search |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    with found_bundle(bundle, provider, recipe) as (folder, family), logged("run"):
        if not isinstance(family.task, Text):
            raise UsageError(f"{bundle} {family.task.purpose}.")
        return family.task.conversation(family.open(folder, provider, threads), system, max_new_tokens, **search)


def run(bundle: str | Path, prompt: str, images: Sequence[str | Path] = (), **options: Any) -> str:
    """One reply. Takes the options of `chat`."""
    return "".join(chat(bundle, **options).stream(prompt, images))


def print_replies(
    bundle: Path, as_json: bool, prompt: str | None = None, image: Sequence[str] = (), **options: Any
) -> None:
    conversation = chat(bundle, **options)
    for text in _typed_prompts() if prompt is None else [prompt]:
        for piece in conversation.stream(text, image):
            print("" if as_json else piece, end="", flush=True)
        image = ()
        print(json.dumps(conversation.last) if as_json else "", flush=True)
        if not as_json and conversation.last["ended_by"] == "length":
            say(f"[cut off after {conversation.last['new_tokens']} tokens; see --max-new-tokens]")


def _typed_prompts() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        say("Type a message. Ctrl-D ends the chat.")
    while True:
        print("> " if interactive else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
