"""Export Qwen3-ASR in float32, and prove the export against PyTorch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir
import transformers

from olivepress.basics import memory
from olivepress.basics.checks import Check, require
from olivepress.basics.devices import CPU, Device
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json
from olivepress.basics.progress import doing
from olivepress.bundle import genai_config
from olivepress.families.decoder.assemble import Rope, assemble, decoder_config, lazy_weights
from olivepress.families.decoder.export import describe_tokens
from olivepress.families.qwen3_asr import GENAI_TYPE, GRAPHS, graphs
from olivepress.families.qwen3_asr.graphs import CHUNK_FRAMES, CHUNK_TOKENS, ENCODED, FRAME, HOP, WAVEFORM
from olivepress.families.qwen3_asr.layout import flat_config
from olivepress.families.qwen3_asr.model import QwenModel
from olivepress.families.qwen3_asr.source import QwenSource, compare, feature_extractor, record
from olivepress.graph import io
from olivepress.graph.feeds import EMBEDS_INPUT
from olivepress.runtime import providers
from olivepress.tasks.speech.audio import RATE
from olivepress.tasks.speech.samples import HELD_OUT, read_clips

# Its rotary tables are built while loading, and this is about ten minutes of speech.
_LONGEST_CONTEXT = 12288
# Two minutes of speech with their words, in a cache that a phone can allocate up front.
_MAX_LENGTH = 2048


def _config(checkpoint: Path) -> Any:
    config = transformers.Qwen3ASRConfig.from_dict(flat_config(read_json(checkpoint / "config.json")))
    config.text_config.max_position_embeddings = min(config.text_config.max_position_embeddings, _LONGEST_CONTEXT)
    return config


def require_qwen3_asr(checkpoint: Path) -> None:
    """Needs only the settings, so a model that cannot work is refused before its weights are downloaded."""
    if (kind := read_json(checkpoint / "config.json").get("model_type")) != "qwen3_asr":
        raise OlivepressError(f"The model type {kind!r} is not supported: this is for Qwen3-ASR.")
    audio = _config(checkpoint).audio_config
    extractor = feature_extractor(checkpoint, audio.num_mel_bins)
    framing = (extractor.sampling_rate, extractor.n_fft, extractor.hop_length, 2 * audio.n_window)
    wanted = (RATE, FRAME, HOP, CHUNK_FRAMES)
    if framing != wanted:
        raise OlivepressError(f"The checkpoint's rate, frame, hop and chunk are {framing}, and only {wanted} work.")


def export_qwen3_asr(checkpoint: Path, folder: Path) -> list[Check]:
    recorded = record(QwenSource(checkpoint), read_clips(HELD_OUT)[:2], [None, "en"])
    memory.release()
    doing("Exporting")
    config = _config(checkpoint)
    weights = lazy_weights(checkpoint)
    rotary = transformers.models.qwen3.modeling_qwen3.Qwen3RotaryEmbedding(config.text_config)
    rope = Rope(rotary.inv_freq.numpy(), float(rotary.attention_scaling))
    model = assemble(config.text_config, rope, config.audio_token_id, weights)
    sinusoids = transformers.models.qwen3_asr.modeling_qwen3_asr.SinusoidsPositionEmbedding
    positions = sinusoids(CHUNK_TOKENS, config.audio_config.d_model).positional_embedding
    graphs.add_encoder(model.graph, config, positions.numpy(), weights)
    io.save(model, folder / io.GRAPH_FILE)
    del model
    genai_config.write(folder, decoder_config(config.text_config, GENAI_TYPE))
    describe_tokens(checkpoint, folder, config.text_config)

    # These graphs are only for the check, and read the whole graph's weights where they are.
    parts = write_parts(folder / io.GRAPH_FILE, checkpoint, folder, CPU, io.save_in_place)
    loaded = providers.load_on(folder, CPU, None, **{"session.disable_prepacking": "1"})
    checks, _ = compare(QwenModel(folder, loaded), recorded, None)
    require(checks, "The export")
    for part in parts:
        part.unlink()
    return checks


def write_parts(
    whole: Path, checkpoint: Path, folder: Path, device: Device, save: Callable[[ir.Model, Path], None] = io.save
) -> list[Path]:
    """GenAI's three graphs, and its settings for them."""
    source = _config(checkpoint)
    config = genai_config.read(whole.parent)
    width = source.text_config.hidden_size
    speech, text = io.load(whole), io.load(whole)
    graphs.keep_encoder(speech, feature_extractor(checkpoint, source.audio_config.num_mel_bins).mel_filters, width)
    embedding = graphs.embedding_graph(source.audio_token_id, width, graphs.keep_decoder(text, width))
    sections = config["model"]
    encoded = {"audio_features": ENCODED}
    sections["audio_token_id"] = source.audio_token_id
    sections["speech"] = {"inputs": {"audio_embeds": WAVEFORM, "audio_sizes": "audio_sizes"}, "outputs": encoded}
    sections["embedding"] = {"inputs": {"input_ids": "input_ids", **encoded}, "outputs": {EMBEDS_INPUT: EMBEDS_INPUT}}
    # Before the other graphs are named: without session options of their own, they follow the decoder's.
    genai_config.fit_decoder(config, text.graph, device, min(_MAX_LENGTH, sections["context_length"]))
    for name, model in zip(GRAPHS, (speech, embedding, text), strict=True):
        sections[name]["filename"] = f"{name}.onnx"
        save(model, folder / f"{name}.onnx")
    genai_config.write(folder, config)
    return [folder / f"{name}.onnx" for name in GRAPHS]
