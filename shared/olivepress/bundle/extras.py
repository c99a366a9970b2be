"""What a bundle carries for those who receive it: the source's licence, and Foundry Local's description."""

import re
from pathlib import Path

from olivepress.basics.files import copy_plain, read_json, write_json
from olivepress.basics.licences import is_licence_file
from olivepress.bundle import plain, tokenizer

FOUNDRY = "inference_model.json"


def add_licence(checkpoint: Path, bundle: Path) -> dict[str, str]:
    """Returns what the source's model card says about it."""
    import yaml

    for path in (path for path in checkpoint.iterdir() if path.is_file() and is_licence_file(path.name)):
        copy_plain(path, bundle / path.name)
    card = checkpoint / "README.md"
    header = card.is_file() and re.match(r"\s*---\n(.*?)\n---", card.read_text("utf-8-sig", errors="replace"), re.S)
    # Only these lines are parsed, so that a fault elsewhere in a card cannot fail a build.
    lines = re.findall(r"^license\w*:.*(?:\n *- .*)*", header[1], re.M) if header else []
    found = yaml.safe_load("\n".join(lines)) or {}
    return {key: str(own[0] if isinstance(own, list) else own) for key, own in found.items() if own}


def drop_local_paths(bundle: Path) -> None:
    """transformers notes where it read a tokenizer's files."""
    if (path := bundle / tokenizer.CONFIG).exists():
        settings = read_json(path)
        local = [
            key
            for key, own in settings.items()
            if isinstance(own, str) and "token" not in key.split("_")[-1] and Path(own).is_absolute()
        ]
        write_json(path, {key: own for key, own in settings.items() if key not in local})


def describe_for_foundry(bundle: Path, name: str, device: str, takes_prompts: bool) -> None:
    if plain.is_plain(bundle):
        return
    described: dict[str, object] = {"Name": re.sub(r"[^\w.-]+", "-", f"{name.split('/')[-1]}-{device}").lower()}
    if takes_prompts:
        prompt = "{Content}"
        if tokenizer.has_chat_template(bundle):
            import transformers

            turn = [{"role": "user", "content": prompt}]
            prompt = transformers.AutoTokenizer.from_pretrained(bundle).apply_chat_template(
                turn, tokenize=False, add_generation_prompt=True
            )
        described["PromptTemplate"] = {"assistant": "{Content}", "prompt": prompt}
    write_json(bundle / FOUNDRY, described)
