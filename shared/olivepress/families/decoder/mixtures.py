"""Export the mixtures of experts that GenAI's builder lacks. mobius runs every expert of theirs for every token."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from olivepress.basics.errors import OlivepressError
from olivepress.bundle import genai_config
from olivepress.checks import reference
from olivepress.families.decoder.assemble import Rope, assemble, decoder_config
from olivepress.graph import io

MODEL_TYPES = ("granitemoe", "mixtral", "qwen3_moe")
_RENAMED = {".block_sparse_moe.": ".mlp.", ".router.": ".gate.", ".gate.layer.": ".gate."}


def export_mixture(checkpoint: Path, folder: Path, layers: int | None, halve: bool) -> None:
    model = reference.load_model(checkpoint, "auto", layers)
    settings = model.config
    if settings.hidden_act != "silu" or getattr(settings, "attention_bias", False):
        raise OlivepressError("Only experts with SwiGLU, and attention without a bias, are supported.")
    settings.head_dim = model.model.layers[0].self_attn.head_dim
    weights = {}
    for name, weight in model.state_dict().items():
        short = name.removeprefix("model.")
        for old, new in _RENAMED.items():
            short = short.replace(old, new)
        is_branch = short.endswith(("o_proj.weight", "experts.down_proj"))
        factor = getattr(settings, "residual_multiplier", 1) if is_branch else 1
        if short == "norm.weight":
            factor = 1 / getattr(settings, "logits_scaling", 1)
        weights[short] = partial(_widened, weight, factor)
    rotary = model.model.rotary_emb
    rope = Rope(rotary.inv_freq.numpy(), rotary.attention_scaling)
    io.save(assemble(settings, rope, None, weights), folder / io.GRAPH_FILE, halve)
    genai_config.write(folder, decoder_config(settings, "decoder"))


def _widened(weight: torch.Tensor, factor: float) -> np.ndarray:
    """Granite's multipliers go into the weights."""
    return weight.to(torch.float32, copy=True).mul_(factor).numpy()
