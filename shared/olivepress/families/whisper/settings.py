"""The settings files of a Whisper bundle."""

from pathlib import Path
from typing import Any

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from olivepress.basics.files import write_json
from olivepress.bundle import genai_config, generation
from olivepress.families.whisper.assemble import FEATURES, HIDDEN
from olivepress.graph.layers import PAST, PRESENT

_GENERATION_KEYS = (
    "suppress_tokens",
    "begin_suppress_tokens",
    "max_initial_timestamp_index",
    "is_multilingual",
    "language",
    "forced_decoder_ids",
)


def write(folder: Path, checkpoint: Path, model: Any) -> None:
    """`model` is the checkpoint's transformers config."""
    genai_config.write(folder, _genai_config(model))
    framing = {"n_fft": 400, "hop_length": 160}
    steps: dict[str, genai_config.Config] = {
        "AudioDecoder": {},
        "STFTNorm": {**framing, "frame_length": 400},
        "LogMelSpectrum": {**framing, "chunk_size": 30, "n_mel": model.num_mel_bins},
    }
    sequence = genai_config.operations(steps)
    write_json(folder / genai_config.AUDIO_PROCESSOR, {"feature_extraction": {"sequence": sequence}})
    write_json(folder / genai_config.GENERATION, generation_settings(checkpoint))


def generation_settings(checkpoint: Path) -> dict[str, Any]:
    settings = generation.generation_settings(checkpoint, _GENERATION_KEYS)
    if not (checkpoint / genai_config.GENERATION).exists():
        # In config.json, the language is only the default of the model that it was fine-tuned from.
        settings.pop("forced_decoder_ids", None)
    if language := str(settings.get("language") or "").lower().strip("<|>"):
        settings["language"] = TO_LANGUAGE_CODE.get(language, language)
    return settings


def _genai_config(model: Any) -> genai_config.Config:
    def graph(name: str, heads: int, layers: int, inputs: dict[str, str], outputs: dict[str, str]) -> dict[str, Any]:
        return {
            "filename": f"{name}.onnx",
            "session_options": {"provider_options": []},
            "hidden_size": model.d_model,
            "head_size": model.d_model // heads,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "num_hidden_layers": layers,
            "inputs": inputs,
            "outputs": outputs,
        }

    def caches(role: str, pattern: str, attention: str) -> dict[str, str]:
        return {f"{role}_{kind}_names": pattern.format(kind, attention, "%d") for kind in ("key", "value")}

    encoder = graph(
        "encoder",
        model.encoder_attention_heads,
        model.encoder_layers,
        {"audio_features": FEATURES},
        {"encoder_hidden_states": HIDDEN, **caches("cross_present", PRESENT, "cross")},
    )
    decoder = graph(
        "decoder",
        model.decoder_attention_heads,
        model.decoder_layers,
        {"input_ids": "input_ids", **caches("past", PAST, "self"), **caches("cross_past", PAST, "cross")},
        {"logits": "logits", **caches("present", PRESENT, "self")},
    )
    ids = {name: getattr(model, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id", "vocab_size")}
    length = model.max_target_positions
    return {
        "model": {"type": "whisper", "context_length": length, **ids, "encoder": encoder, "decoder": decoder},
        "search": {"max_length": length, "do_sample": False, "num_beams": 1, "past_present_share_buffer": False},
    }
