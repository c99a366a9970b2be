"""The language model inside Qwen3.5, and Gemma 3 of 4B and up, which is saved together with its vision tower."""

from pathlib import Path

from olivepress.basics.files import read_json
from olivepress.basics.progress import say
from olivepress.interfaces.sources import converted, write_renamed

MODEL_TYPES = ("gemma3", "qwen3_5", "qwen3_5_moe")
# transformers has saved the language model under both names.
_PREFIXES = {"language_model.": "", "model.language_model.": "model.", "lm_head.": "lm_head."}


def language_model_of(checkpoint: Path) -> Path:
    kind = read_json(checkpoint / "config.json").get("model_type")
    if kind in MODEL_TYPES:
        say("Taking the language model alone: the bundle is for text only")
    # transformers and the builder both read Qwen's language model from the whole checkpoint.
    return converted(checkpoint, _write) if kind == "gemma3" else checkpoint


def _write(shards: list[Path], folder: Path) -> None:
    import transformers

    whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = whole.text_config
    text.architectures = ["Gemma3ForCausalLM"]
    text.dtype = whole.dtype
    text.tie_word_embeddings = whole.tie_word_embeddings
    text.eos_token_id = getattr(whole, "eos_token_id", None) or text.eos_token_id
    text.save_pretrained(folder)
    write_renamed(shards, folder, _new_name)


def _new_name(name: str) -> str | None:
    return next((new + name.removeprefix(old) for old, new in _PREFIXES.items() if name.startswith(old)), None)
