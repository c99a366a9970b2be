"""An image classifier as it came: from transformers, from timm, or as an ONNX graph."""

import importlib.util
import sys
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json
from olivepress.basics.source import GIVEN_GRAPH
from olivepress.runtime.sessions import Session
from olivepress.tasks.image.model import Preprocessing, Scorer

_TORCHVISION = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")


def import_timm() -> ModuleType:
    """Its models need nothing of torchvision, which PyTorch's CPU builds cannot always import."""
    if importlib.util.find_spec("timm") is None:
        raise OlivepressError("This is a timm checkpoint. Install timm with `pip install --no-deps timm`.")
    needs_stand_ins = "timm" not in sys.modules and not importlib.util.find_spec("torchvision")
    stand_ins = [f"torchvision{name}" for name in _TORCHVISION] if needs_stand_ins else []
    sys.modules.update({name: mock.MagicMock(FrozenBatchNorm2d=type("Absent", (), {})) for name in stand_ins})
    try:
        return importlib.import_module("timm")
    finally:
        for name in stand_ins:
            del sys.modules[name]


def is_timm(checkpoint: Path) -> bool:
    return "pretrained_cfg" in read_json(checkpoint / "config.json")


def is_transformers(checkpoint: Path) -> bool:
    return "model_type" in read_json(checkpoint / "config.json") and not is_timm(checkpoint)


def load_module(checkpoint: Path) -> Any:
    """From pixels to logits."""
    import torch

    from olivepress.checks import reference

    if is_timm(checkpoint):
        return import_timm().create_model(f"local-dir:{checkpoint}", pretrained=True).eval().requires_grad_(False)
    model = reference.load_model(checkpoint, torch.float32).requires_grad_(False)
    model.register_forward_hook(lambda _, inputs, result: result.logits)
    return model


def labels(checkpoint: Path) -> list[str]:
    config = read_json(checkpoint / "config.json")
    if is_timm(checkpoint) and "label_names" not in config and config.get("num_classes") == 1000:
        return list(import_timm().data.ImageNetInfo().label_descriptions(detailed=False))
    named = {int(index): name for index, name in config.get("id2label", {}).items()}
    count = max(named, default=-1) + 1
    return list(config.get("label_names") or [named.get(index, str(index)) for index in range(count)])


def stated_settings(checkpoint: Path) -> dict[str, Any]:
    """A bare ONNX file or module states neither."""
    stated: dict[str, Any] = {"labels": names} if (names := labels(checkpoint)) else {}
    if is_timm(checkpoint) or (checkpoint / "preprocessor_config.json").exists():
        stated["preprocessing"] = asdict(Preprocessing.of(checkpoint))
    return stated


def load_graph(path: Path) -> Scorer:
    session = Session(path)
    return lambda pixels: list(session.run(dict.fromkeys(session.inputs, pixels)).values())


def load_source(checkpoint: Path) -> Scorer:
    if (checkpoint / GIVEN_GRAPH).exists():
        return load_graph(checkpoint / GIVEN_GRAPH)
    import torch

    module = load_module(checkpoint)
    return lambda pixels: [module(torch.from_numpy(pixels)).numpy()]


def load_processor(checkpoint: Path) -> Any:
    """The one built on Pillow, which needs no torchvision."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(checkpoint, backend="pil", trust_remote_code=False)
