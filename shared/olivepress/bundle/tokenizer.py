"""Tokenizer files that GenAI reads the way transformers does."""

from pathlib import Path
from typing import Any

from olivepress.basics.files import read_json, write_json

CONFIG, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
FILES = ("tokenizer.json", CONFIG, TEMPLATE)


def save(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    config = read_json(folder / CONFIG)
    write_json(folder / CONFIG, config)


def has_chat_template(bundle: Path) -> bool:
    return (bundle / TEMPLATE).exists() or (
        (bundle / CONFIG).exists() and bool(read_json(bundle / CONFIG).get("chat_template"))
    )
