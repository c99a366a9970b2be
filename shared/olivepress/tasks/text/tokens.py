"""Whether GenAI turns texts and chats into the source's tokens. This needs no weights."""

import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import jinja2

from olivepress.basics.checks import Check, require
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json, read_text, write_json, write_text
from olivepress.basics.progress import say
from olivepress.bundle import tokenizer as tokenizer_files
from olivepress.checks import reference
from olivepress.tasks.text.model import TextReader, shared_length
from olivepress.tasks.text.samples import AWKWARD_TEXTS, CHATS, TOOL_CHATS, TOOLS

_REFUSE_TOOLS = (
    "{%- if tools is defined and tools -%}"
    "{{- raise_exception('GenAI cannot render tools as this model expects. Write the prompt in the app.') -}}"
    "{%- endif -%}\n"
)


def save_tokenizer(source: Any, folder: Path) -> None:
    """Where GenAI would render tools wrongly, the template refuses them. Plain chats are unaffected."""
    reader = _saved(source, folder)
    template = folder / tokenizer_files.TEMPLATE
    if template.exists() and "tool" in read_text(template) and not _renders_tools(reader, source):
        say("GenAI cannot render this model's tools, so the bundle's chat template refuses them")
        write_text(template, _REFUSE_TOOLS + read_text(template))


def _saved(source: Any, folder: Path) -> TextReader:
    tokenizer_files.save(source, folder)
    try:
        return TextReader(folder)
    except OlivepressError:
        # GenAI refuses a class that is not on its list, although tokenizer.json says all that it needs.
        settings = folder / tokenizer_files.CONFIG
        write_json(settings, read_json(settings) | {"tokenizer_class": "TokenizersBackend"})
        return TextReader(folder)


def _renders_tools(reader: TextReader, source: Any) -> bool:
    for chat in TOOL_CHATS:
        try:
            want = source.apply_chat_template(chat, TOOLS, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError, TypeError:
            continue  # Some templates take tools but no results, or arguments only as text.
        try:
            if reader.tokenizer.apply_chat_template(json.dumps(chat), tools=json.dumps(TOOLS)) != want:
                return False
        except RuntimeError:
            return False
    return True


def require_same_tokens(checkpoint: Path) -> None:
    source = reference.load_tokenizer(checkpoint)
    with tempfile.TemporaryDirectory() as scratch:
        require([token_check(_saved(source, Path(scratch)), source)], "The tokenizer in GenAI")


def token_check(model: TextReader, tokenizer: Any) -> Check:
    texts = [*AWKWARD_TEXTS, *(f"{tokenizer.eos_token}{gap}next" for gap in ("", " ", "\n"))]
    cases = [(repr(text), model.encode(text), reference.encode(tokenizer, text)) for text in texts]
    can_think = "enable_thinking" in str(tokenizer.chat_template)
    switches = [{}, {"enable_thinking": True}, {"enable_thinking": False}] if can_think else [{}]
    for chat, switch in itertools.product(CHATS if tokenizer.chat_template else (), switches):
        try:
            want = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False, **switch)
        except jinja2.TemplateError:
            continue  # Some templates refuse a system turn.
        try:
            cases.append(("a rendered chat", model.encode_chat(chat, **switch), want))
        except OlivepressError as error:
            return Check("token ids", False, str(error))
    for name, got, want in cases:
        if got[:2] == [tokenizer.bos_token_id] * 2 != want[:2]:
            return Check("token ids", False, f"{name} starts with a doubled BOS token ({tokenizer.bos_token})")
    for name, got, want in cases:
        if got != want:
            start = shared_length(got, want)
            ours, theirs = got[start : start + 4], want[start : start + 4]
            detail = f"for {name}, GenAI gives {ours} at token {start} and transformers {theirs}"
            return Check("token ids", False, detail)
    caveat = f", provided that apps {' and '.join(model.preparations)}" if model.preparations else ""
    return Check("token ids", True, f"equal to transformers' on {len(cases)} awkward texts and chats{caveat}")
