"""What a checkpoint says about decoding and about its tasks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from olivepress.basics.files import read_json
from olivepress.bundle import genai_config

_GREEDY_SETTINGS = (
    *("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id"),
    *("forced_eos_token_id", "bad_words_ids", "suppress_tokens", "min_length", "no_repeat_ngram_size"),
    "repetition_penalty",
)


def generation_settings(checkpoint: Path, keys: Sequence[str] = _GREEDY_SETTINGS) -> dict[str, Any]:
    """By default those that bear on greedy decoding. Older checkpoints keep them in config.json."""
    path = checkpoint / genai_config.GENERATION
    settings = read_json(path if path.exists() else checkpoint / "config.json")
    return {key: settings[key] for key in keys if settings.get(key) is not None}


def task_prefixes(checkpoint: Path) -> dict[str, str]:
    tasks = read_json(checkpoint / "config.json").get("task_specific_params") or {}
    return {task: params["prefix"] for task, params in tasks.items() if params.get("prefix")}
