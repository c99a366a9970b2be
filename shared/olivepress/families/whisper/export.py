"""Export Whisper in float32, and prove the export against PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from olivepress.basics.checks import Check, require
from olivepress.basics.devices import CPU
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json
from olivepress.basics.progress import say
from olivepress.bundle import genai_config
from olivepress.checks import reference
from olivepress.families.whisper import settings as whisper_files
from olivepress.families.whisper import source as fidelity
from olivepress.families.whisper import split
from olivepress.families.whisper.assemble import POSITIONS, assemble
from olivepress.families.whisper.cached_attention import Grid
from olivepress.families.whisper.model import WhisperModel
from olivepress.families.whisper.source import WhisperSource
from olivepress.graph import io
from olivepress.runtime import providers
from olivepress.tasks.speech.samples import HELD_OUT, read_clips


def require_whisper(checkpoint: Path) -> None:
    """Needs only config.json, so a model that cannot work is refused before its weights are downloaded."""
    config = read_json(checkpoint / "config.json")
    if config.get("model_type") != "whisper":
        raise OlivepressError(f"The model type {config.get('model_type')!r} is not supported: this is for Whisper.")
    if config.get("quantization_config"):
        raise OlivepressError("This checkpoint is already quantized. Build from the float checkpoint it came from.")
    if (positions := config.get("max_source_positions", POSITIONS)) != POSITIONS:
        raise OlivepressError(f"GenAI runs Whisper on {POSITIONS} positions, and this checkpoint has {positions}.")


def export_whisper(checkpoint: Path, folder: Path) -> list[Check]:
    heard = fidelity.record(WhisperSource(checkpoint), read_clips(HELD_OUT)[:2], ["en", "en"])
    say("Exporting")
    _write(checkpoint, folder)
    # The halves are only for the check, and read the whole graph's weights where they are.
    halves = write_halves(folder / io.GRAPH_FILE, folder, on_cpu=False, save=io.save_in_place)
    checks, _ = fidelity.compare(WhisperModel(folder, providers.load_on(folder, CPU)), heard, None)
    require(checks, "The export")
    for half in halves:
        half.unlink()
    return checks


def _write(checkpoint: Path, folder: Path) -> None:
    model = reference.load_model(checkpoint, "auto")
    weights = {name.removeprefix("model."): partial(_widened, weight) for name, weight in model.state_dict().items()}
    io.save(assemble(model.config, weights), folder / io.GRAPH_FILE)
    whisper_files.write(folder, checkpoint, model.config)
    source = reference.load_tokenizer(checkpoint)
    source.save_pretrained(folder)
    config, end = genai_config.read(folder), source.convert_tokens_to_ids("<|endoftext|>")
    genai_config.set_token_ids(config, end, [end], end)
    genai_config.write(folder, config)


def _widened(weight: torch.Tensor) -> np.ndarray:
    return weight.float().numpy()


def write_halves(
    whole: Path,
    folder: Path,
    on_cpu: bool,
    grids: Sequence[Grid] = (),
    save: Callable[[ir.Model, Path], None] = io.save,
) -> list[Path]:
    """The encoder's file and the decoder's."""
    sections, paths = genai_config.read(whole.parent)["model"], []
    for name, cut in (("encoder", split.keep_encoder), ("decoder", partial(split.keep_decoder, on_cpu=on_cpu))):
        model = io.load(whole)
        cut(model.graph, grids=grids)
        paths.append(folder / sections[name]["filename"])
        save(model, paths[-1])
    return paths
