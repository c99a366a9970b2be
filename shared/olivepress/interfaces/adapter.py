"""Merge a LoRA adapter into its base model."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers.modeling_utils import load_state_dict

from olivepress.basics.errors import OlivepressError, first_line
from olivepress.basics.files import read_json
from olivepress.basics.progress import say
from olivepress.basics.source import weight_files


def merge(base: Path, adapter: Path, folder: Path) -> None:
    """In float32, because bfloat16 would round a small update away. `folder` already holds the base's settings."""
    say("Merging the adapter")
    model = _load_without_adapter(base)
    if (adapter / "tokenizer_config.json").is_file():
        tokenizer = transformers.AutoTokenizer.from_pretrained(adapter, trust_remote_code=False)
        tokenizer.save_pretrained(folder)
        if len(tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(tokenizer))
    try:
        with warnings.catch_warnings():
            # peft only warns of an adapter that was saved for other layers, and then changes nothing.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            settings = peft.PeftConfig.from_peft_type(**read_json(adapter / "adapter_config.json"))
            merged = peft.PeftModel.from_pretrained(model, adapter, config=settings).merge_and_unload()
    except (AttributeError, KeyError, TypeError, RuntimeError, UserWarning, ValueError) as error:
        raise OlivepressError(f"The adapter does not merge into its base: {first_line(error)[:300]}") from error
    if (base / "generation_config.json").is_file():
        merged.generation_config = transformers.GenerationConfig.from_pretrained(base)
    merged.save_pretrained(folder)


def _load_without_adapter(base: Path) -> Any:
    """From a folder, transformers would attach an adapter that lies beside the weights."""
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
    weights = {name: tensor for path in weight_files(base) for name, tensor in load_state_dict(path).items()}
    names = read_json(base / "config.json").get("architectures") or [""]
    if not hasattr(transformers, names[0]):
        raise OlivepressError("The adapter's base names no architecture that transformers knows.")
    model, loading = getattr(transformers, names[0]).from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):
        raise OlivepressError(f"The adapter's base lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return model
