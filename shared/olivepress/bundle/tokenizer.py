"""Tokenizer files that GenAI reads the way transformers does, and the text changes where it cannot."""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from olivepress.basics.files import read_json, read_text, write_json, write_text

MODEL = "tokenizer.json"
CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
FILES = (MODEL, CONFIG, TEMPLATE)
_SPACE = "▁"
_DOUBLING = ", also before a space"


def save(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    if (folder / TEMPLATE).exists():
        from olivepress.bundle.chat_template import for_genai

        # On Windows, transformers writes CRLF. Python's Jinja reads that as LF, and GenAI's keeps it.
        write_text(folder / TEMPLATE, for_genai(read_text(folder / TEMPLATE)))
    ids = tokenizer("a").input_ids
    # Left unsaid, GenAI guesses these from the class name.
    added = {"add_bos_token": ids[0] == tokenizer.bos_token_id, "add_eos_token": ids[-1] == tokenizer.eos_token_id}
    write_json(folder / CONFIG, read_json(folder / CONFIG) | added)
    model = read_json(folder / MODEL)
    if _space_scheme(model) in ("first", "never") and _adds_spaces(model):
        # On seeing this step, GenAI puts a space after every special token, and so into every chat turn.
        model["decoder"]["decoders"] = [step for step in _steps(model, "decoder") if step["type"] != "Strip"]
    if model["model"]["type"] == "BPE" and [step.get("split") for step in _steps(model, "pre_tokenizer")] == [False]:
        _cut_only_before_spaces(model, doubles_space=tokenizer(" a").input_ids != ids)
    if _space_scheme(model):
        write_json(folder / MODEL, model)


def _cut_only_before_spaces(model: dict[str, Any], doubles_space: bool) -> None:
    """SentencePiece's merges run over the whole text. Given no pattern, GenAI cuts it first, by that of Llama 3.

    With `doubles_space`, the source puts its space also in front of text that starts with one.
    """
    scheme = _space_scheme(model)
    steps = [step for step in _steps(model, "normalizer") if _SPACE not in step.get("content", "")]
    steps += [{"type": "Prepend", "prepend": _SPACE}] if scheme == "always" else []
    steps.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
    model["normalizer"] = {"type": "Sequence", "normalizers": steps}
    pattern = {"pattern": {"Regex": " *[^ ]+| +"}, "behavior": "Isolated", "invert": False}
    # Readers ignore the scheme here. It tells `text_preparations` what the source does.
    model["pre_tokenizer"] = {"type": "Split", **pattern, "prepend_scheme": f"{scheme}" + _DOUBLING * doubles_space}


def plain_tokenizer(folder: Path) -> tuple[Callable[[str], list[int]], Callable[[list[int]], str]]:
    """Encoding and decoding without GenAI. A model with no tokenizer.json pays for importing transformers."""
    if not (folder / MODEL).exists():
        import transformers

        slow = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return slow.encode, lambda ids: slow.decode(ids, skip_special_tokens=True)
    import tokenizers

    fast = tokenizers.Tokenizer.from_file(str(folder / MODEL))
    fast.no_truncation()
    fast.no_padding()
    return lambda text: fast.encode(text).ids, fast.decode


def added_tokens(bundle: Path) -> dict[str, int]:
    return {token["content"]: token["id"] for token in read_json(bundle / MODEL)["added_tokens"]}


def chat_template(bundle: Path) -> str:
    """Empty where there is none."""
    if (bundle / TEMPLATE).exists():
        return read_text(bundle / TEMPLATE)
    return str(read_json(bundle / CONFIG).get("chat_template") or "")


def has_chat_template(bundle: Path) -> bool:
    return bool(chat_template(bundle))


def text_preparations(bundle: Path) -> dict[str, Callable[[str], str]]:
    """What transformers does to text and GenAI does not, by a description for app developers."""
    model = read_json(bundle / MODEL)
    special = "|".join(re.escape(token["content"]) for token in model.get("added_tokens", [])) or "(?!)"
    changes: dict[str, Callable[[str], str]] = {}
    if any(step["type"] == "NFC" for step in _steps(model, "normalizer")):
        changes["normalize text to NFC"] = lambda text: unicodedata.normalize("NFC", text)
    if _space_scheme(model) == "first" and not _adds_spaces(model):
        changes["start plain text with a space"] = lambda text: re.sub(f"^(?! |$|{special})", " ", text)
    if _space_scheme(model) == "first" + _DOUBLING:
        changes["put a space in front of plain text"] = lambda text: re.sub(f"^(?!$|{special})", " ", text)
    if _space_scheme(model) == "always":
        leading_space = f"(^|{special}) "
        changes["drop a space at the start and after special tokens"] = lambda text: re.sub(leading_space, r"\1", text)
    return changes


def _steps(model: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    section = model.get(stage)
    return [] if section is None else section.get(f"{stage.replace('_', '')}s", [section])


def _space_scheme(model: dict[str, Any]) -> str | None:
    """Where a SentencePiece tokenizer puts a space in front of text."""
    return next((step.get("prepend_scheme") for step in _steps(model, "pre_tokenizer")), None)


def _adds_spaces(model: dict[str, Any]) -> bool:
    return any(step["type"] == "Strip" for step in _steps(model, "decoder"))
