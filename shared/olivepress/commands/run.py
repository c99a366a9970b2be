"""Generate text with a bundle."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olivepress.basics.errors import UsageError
from olivepress.basics.progress import logged
from olivepress.bundle import plain
from olivepress.publishing.fetch import local_bundle

if TYPE_CHECKING:
    from olivepress.runtime.seq2seq import Seq2SeqBundle
    from olivepress.runtime.text import Conversation


def chat(
    bundle: str | Path,
    system: str | None = None,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    seed: int | None = None,
    provider: str | None = None,
    threads: int | None = None,
) -> Conversation | Seq2SeqBundle:
    """Load a bundle. `stream(prompt, images)` on the result yields each reply in pieces and remembers the turns."""
    folder = local_bundle(bundle, provider)
    if max_new_tokens < 1 or (temperature or 0) < 0:
        raise UsageError("max_new_tokens must be at least 1, and temperature cannot be negative.")
    if (task := plain.task_of(folder)) == "speech":
        raise UsageError(f"{bundle} transcribes speech. Give it --audio FILE.")
    if task == "image":
        raise UsageError(f"{bundle} classifies images. Give it --image FILE.")
    if task == "seq2seq":
        from olivepress.runtime.seq2seq import Seq2SeqBundle
        from olivepress.runtime.sessions import device_for

        if system is not None or temperature or seed is not None:
            raise UsageError("This model decodes greedily, and takes no system prompt, temperature or seed.")
        with logged("run"):
            return Seq2SeqBundle(folder, device_for(folder, provider), threads, max_new_tokens)
    from olivepress.runtime.text import Conversation, open_text

    search: dict[str, Any] = {} if seed is None else {"random_seed": seed}
    if temperature is not None:
        search |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    with logged("run"):
        model = open_text(folder, provider, threads)
    return Conversation(model, system, max_new_tokens, **search)


def run(bundle: str | Path, prompt: str, images: Sequence[str | Path] = (), **options: Any) -> str:
    """One reply. Takes the options of `chat`."""
    return "".join(chat(bundle, **options).stream(prompt, images))
