"""Export Whisper in float32 with GenAI's settings, and prove the export against PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from olivepress.basics.checks import Check, require
from olivepress.basics.devices import CPU
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json, write_json
from olivepress.basics.progress import doing
from olivepress.bundle import genai_config
from olivepress.checks import reference
from olivepress.families.whisper import split
from olivepress.families.whisper.assemble import FEATURES, HIDDEN, POSITIONS, assemble
from olivepress.families.whisper.model import WhisperModel, generation_settings
from olivepress.families.whisper.source import WhisperSource, compare, record
from olivepress.families.whisper.split import Grid
from olivepress.graph import io
from olivepress.graph.layers import PAST, PRESENT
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
    recorded = record(WhisperSource(checkpoint), read_clips(HELD_OUT)[:2], ["en", "en"])
    doing("Exporting")
    _write(checkpoint, folder)
    # The halves are only for the check, and read the whole graph's weights where they are.
    halves = write_halves(folder / io.GRAPH_FILE, folder, on_cpu=False, save=io.save_in_place)
    checks, _ = compare(WhisperModel(folder, providers.load_on(folder, CPU)), recorded, None)
    require(checks, "The export")
    for half in halves:
        half.unlink()
    return checks


def write_halves(
    whole: Path,
    folder: Path,
    on_cpu: bool,
    grids: Sequence[Grid] = (),
    save: Callable[[ir.Model, Path], None] = io.save,
) -> list[Path]:
    """The encoder's file and the decoder's."""
    sections = genai_config.read(whole.parent)["model"]
    paths = []
    for name, cut in (("encoder", split.keep_encoder), ("decoder", partial(split.keep_decoder, on_cpu=on_cpu))):
        model = io.load(whole)
        cut(model.graph, grids=grids)
        paths.append(folder / sections[name]["filename"])
        save(model, paths[-1])
    return paths


def _write(checkpoint: Path, folder: Path) -> None:
    model = reference.load_model(checkpoint, "auto")
    weights = {name.removeprefix("model."): partial(_widened, weight) for name, weight in model.state_dict().items()}
    io.save(assemble(model.config, weights), folder / io.GRAPH_FILE)
    write_json(folder / genai_config.AUDIO_PROCESSOR, _audio_processor(model.config.num_mel_bins))
    write_json(folder / genai_config.GENERATION, generation_settings(checkpoint))
    tokenizer = reference.load_tokenizer(checkpoint)
    tokenizer.save_pretrained(folder)
    config = _genai_config(model.config)
    end = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    genai_config.set_token_ids(config, end, [end], end)
    genai_config.write(folder, config)


def _widened(weight: torch.Tensor) -> np.ndarray:
    return weight.float().numpy()


def _audio_processor(mel_bins: int) -> genai_config.Config:
    framing = {"n_fft": 400, "hop_length": 160}
    steps: dict[str, genai_config.Config] = {
        "AudioDecoder": {},
        "STFTNorm": {**framing, "frame_length": 400},
        "LogMelSpectrum": {**framing, "chunk_size": 30, "n_mel": mel_bins},
    }
    return {"feature_extraction": {"sequence": genai_config.operations(steps)}}


def _genai_config(model: Any) -> genai_config.Config:
    """`model` is the checkpoint's transformers config."""

    def section(name: str, heads: int, layers: int) -> genai_config.Config:
        return {
            "filename": f"{name}.onnx",
            "session_options": {"provider_options": []},
            "hidden_size": model.d_model,
            "head_size": model.d_model // heads,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "num_hidden_layers": layers,
        }

    def caches(role: str, pattern: str, attention: str) -> dict[str, str]:
        return {f"{role}_{kind}_names": pattern.format(kind, attention, "%d") for kind in ("key", "value")}

    encoder = section("encoder", model.encoder_attention_heads, model.encoder_layers)
    encoder["inputs"] = {"audio_features": FEATURES}
    encoder["outputs"] = {"encoder_hidden_states": HIDDEN, **caches("cross_present", PRESENT, "cross")}
    decoder = section("decoder", model.decoder_attention_heads, model.decoder_layers)
    decoder["inputs"] = {"input_ids": "input_ids"} | caches("past", PAST, "self") | caches("cross_past", PAST, "cross")
    decoder["outputs"] = {"logits": "logits", **caches("present", PRESENT, "self")}
    ids = {name: getattr(model, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id", "vocab_size")}
    length = model.max_target_positions
    return {
        "model": {"type": "whisper", "context_length": length, **ids, "encoder": encoder, "decoder": decoder},
        "search": {"max_length": length, "do_sample": False, "num_beams": 1, "past_present_share_buffer": False},
    }
