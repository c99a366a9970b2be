"""The source model in PyTorch, which everything is measured against."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
import transformers
from torch.nn import functional
from torch.nn.utils import parametrize

from olivepress.basics import memory
from olivepress.basics.errors import OlivepressError, first_line
from olivepress.basics.samples import Sample
from olivepress.interfaces import registry
from olivepress.runtime.processors import fast_dtype

# A larger model stays in the checkpoint's own type, and each weight is widened only while it is used.
_FLOAT32_PARAMETERS = 500_000_000
_WIDENED_AT_ONCE = 1 << 21
# Replies need not be exact, so such a model writes them in its own type where that is faster.
_is_writing = ContextVar("is_writing", default=False)


def load_tokenizer(checkpoint: Path) -> Any:
    try:
        # With mistral-common installed, the default is a tokenizer that has no template and saves no tokenizer.json.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint, trust_remote_code=False, mistral_format=False
        )
    except (OSError, ValueError) as error:
        raise OlivepressError(f"The checkpoint's tokenizer does not load: {first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise OlivepressError("The checkpoint has no tokenizer files.")
    return tokenizer


def load_config(checkpoint: Path | str, layers: int | None = None) -> Any:
    """`layers` keeps only the first of the decoder's."""
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    if layers is not None:
        config.get_text_config().num_hidden_layers = layers
    return config


def load_model(checkpoint: Path, dtype: torch.dtype | str, layers: int | None = None) -> Any:
    memory.release()
    config = load_config(checkpoint, layers)
    model, loading = getattr(transformers, registry.family_of(checkpoint).source_class).from_pretrained(
        checkpoint, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):
        raise OlivepressError(f"The checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return model.eval()


class _Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def _multiply_in_pieces(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Each piece is widened into the processor's cache, and used from there."""
    weight = layer.parametrizations.weight.original
    if _is_writing.get() and weight.dtype == fast_dtype(weight.device):
        product = functional.linear(x.to(weight.dtype), weight).float()
    else:
        pieces = weight.split(max(1, _WIDENED_AT_ONCE // weight.shape[1]))
        product = torch.cat([functional.linear(x, piece.float()) for piece in pieces], -1)
    return product if layer.bias is None else product.add_(layer.bias)


def _look_up(table: Any, ids: torch.Tensor) -> torch.Tensor:
    return functional.embedding(ids, table.parametrizations.weight.original).float()


def load_exact(checkpoint: Path, layers: int | None = None) -> Any:
    """The model with float32 arithmetic."""
    model = load_model(checkpoint, "auto", layers)
    if model.num_parameters() <= _FLOAT32_PARAMETERS:
        # Loading again gives buffers, such as an embedding's scale, their full precision too.
        if model.dtype != torch.float32:
            del model
            model = load_model(checkpoint, torch.float32, layers)
    else:
        for module in list(model.modules()):
            if forward := {torch.nn.Linear: _multiply_in_pieces, torch.nn.Embedding: _look_up}.get(type(module)):
                module.forward = partial(forward, module)
            for name, _ in list(module.named_parameters(recurse=False)):
                parametrize.register_parametrization(module, name, _Widen(), unsafe=True)
            if hasattr(module, "scalar_embed_scale"):
                module.embed_scale = torch.tensor(module.scalar_embed_scale, dtype=torch.float32)
    if getattr(model.config, "attn_logit_softcapping", None):
        # The default attention kernel of transformers ignores the cap.
        model.set_attn_implementation("eager")
    return model


@torch.inference_mode()
def logits_at(model: Any, ids: Sequence[int], positions: Sequence[int]) -> np.ndarray:
    logits = model(torch.tensor([ids]), logits_to_keep=torch.tensor(positions), use_cache=False).logits[0]
    return np.asarray((logits if len(logits) == len(positions) else logits[list(positions)]).float())


@torch.inference_mode()
def greedy_replies(
    model: Any, prompts: Sequence[Sequence[int]], limit: int, stops: list[int], **extras: torch.Tensor
) -> list[list[int]]:
    """Each with its stop token if it has one."""
    longest = max(map(len, prompts))
    given = {
        "input_ids": torch.tensor([[stops[0]] * (longest - len(ids)) + list(ids) for ids in prompts]),
        "attention_mask": torch.tensor([[0] * (longest - len(ids)) + [1] * len(ids) for ids in prompts]),
        **extras,
    }
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "max_new_tokens": limit}
    tensors = {name: tensor.to(model.device) for name, tensor in given.items()}
    with _is_writing.set(True):
        replies = model.generate(**tensors, **greedy, eos_token_id=stops, pad_token_id=stops[0])[:, longest:].tolist()
    return [reply[: next((end for end, token in enumerate(reply, 1) if token in stops), None)] for reply in replies]


def stop_ids(checkpoint: Path, tokenizer: Any) -> list[int]:
    """What transformers stops at, and the tokenizer's own end token, which closes a chat turn."""
    if (checkpoint / "generation_config.json").exists():
        settings = transformers.GenerationConfig.from_pretrained(checkpoint)
    else:
        settings = load_config(checkpoint).get_text_config()
    listed = getattr(settings, "eos_token_id", None)
    ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(ids) if token is not None]


def encode(tokenizer: Any, sample: Sample, **chat_options: bool) -> list[int]:
    if isinstance(sample, str):
        return list(tokenizer(sample, verbose=False).input_ids)
    if not tokenizer.chat_template:
        raise OlivepressError('The samples hold "messages", but this model has no chat template. Use "text".')
    try:
        return list(tokenizer.apply_chat_template(sample, return_dict=False, **chat_options))
    except jinja2.TemplateError as error:
        raise OlivepressError(f"The model's chat template refuses one of the samples: {error}") from error


def encode_prompt(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return encode(tokenizer, prompt)
    turn = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False))
