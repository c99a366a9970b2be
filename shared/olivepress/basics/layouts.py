"""Rewrite a checkpoint that transformers cannot read as it is, so that nothing else has to know its layout."""

from pathlib import Path

from olivepress.basics import fp8, qwen_layout
from olivepress.basics.files import cache_root, copy_plain, key_of, read_json, remembered_digest, writing_to
from olivepress.basics.staging import exclusive, recover, staged


def readable(checkpoint: Path) -> Path:
    """The checkpoint itself, or else a copy in the cache."""
    if fp8.is_fp8(checkpoint):
        write = fp8.write
    elif qwen_layout.is_original(read_json(checkpoint / "config.json")):
        write = qwen_layout.write
    else:
        return checkpoint
    shards = sorted(checkpoint.glob("model*.safetensors"))
    settings = [path for path in sorted(checkpoint.iterdir()) if path.suffix in (".json", ".jinja", ".txt")]
    folder = cache_root() / "work" / f"checkpoint-{key_of(list(map(remembered_digest, shards + settings)))}"
    with exclusive(folder), writing_to(folder):
        recover(folder)
        if not folder.exists():
            with staged(folder) as stage:
                for path in settings:
                    if not path.name.endswith(".index.json"):
                        copy_plain(path, stage / path.name)
                write(shards, stage)
        folder.touch()
    return folder
