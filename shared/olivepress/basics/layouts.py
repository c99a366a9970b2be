"""Rewrite a checkpoint that transformers cannot read as it is, so that nothing else has to know its layout."""

from pathlib import Path

from olivepress.basics import cache, fp8, qwen_layout
from olivepress.basics.files import copy_plain, key_of, read_json, remembered_digest
from olivepress.basics.source import safetensors_files

# Not all of its text files: a training run may have left its data there.
_SETTINGS = ("*config.json", "*token*.json", "chat_template.*", "merges.txt", "tekken.json", "vocab.*")


def readable(checkpoint: Path) -> Path:
    """The checkpoint itself, or else a copy in the cache."""
    if fp8.is_fp8(checkpoint):
        write = fp8.write
    elif qwen_layout.is_original(read_json(checkpoint / "config.json")):
        write = qwen_layout.write
    else:
        return checkpoint
    shards = safetensors_files(checkpoint)
    settings = sorted({path for pattern in _SETTINGS for path in checkpoint.glob(pattern) if path.is_file()})

    def convert(folder: Path) -> None:
        for path in settings:
            copy_plain(path, folder / path.name)
        write(shards, folder)

    return cache.made_once("checkpoint", key_of(list(map(remembered_digest, shards + settings))), convert)
