"""A checkpoint's weights, read one at a time."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open

from olivepress.basics.errors import OlivepressError
from olivepress.basics.source import safetensors_files


def lazy_weights(checkpoint: Path) -> dict[str, Callable[[], np.ndarray]]:
    """By their names inside the decoder, the encoder or the projector. Each read maps the file afresh."""
    found: dict[str, Callable[[], np.ndarray]] = {}
    for shard in safetensors_files(checkpoint):
        for name in safe_open(shard, "pt").keys():  # noqa: SIM118
            short = name.removeprefix("model.").removeprefix("language_model.").removeprefix("model.")
            found[short] = partial(_read, shard, name)
    if "embed_tokens.weight" not in found:
        raise OlivepressError("The checkpoint has no token table in model*.safetensors.")
    return {"lm_head.weight": found["embed_tokens.weight"]} | found


def _read(shard: Path, name: str) -> np.ndarray:
    return safe_open(shard, "pt").get_tensor(name).to(torch.float32, copy=True).numpy()
