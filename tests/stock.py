"""A bundle in stock GenAI beside its source."""

import numpy as np
import onnxruntime_genai as og
import torch
from onnxruntime_genai.models import builder

from olivepress.checks import reference


def stock_logits(bundle, ids):
    """With none of our code."""
    config = og.Config(str(bundle))
    config.clear_providers()
    model = og.Model(config)
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens(np.array(ids, np.int32))
    return torch.from_numpy(generator.get_logits().ravel().copy())


def assert_follows_source(bundle, checkpoint):
    ids = list(range(10, 90))
    lengths = range(73, 81)
    want = reference.load_exact(checkpoint)(torch.tensor([ids])).logits[0, -len(lengths) :]
    got = torch.stack([stock_logits(bundle, ids[:length]) for length in lengths])
    assert torch.cosine_similarity(got, want).mean().item() > 0.9  # Another model gives about 0.


def stock_bundle(checkpoint, folder, precision):
    arguments = (str(checkpoint), str(checkpoint), str(folder), precision, "cpu", str(folder.parent / "scratch"))
    builder.create_model(*arguments, **builder.parse_extra_options(*arguments, ["hf_token=false"]))
    return folder
