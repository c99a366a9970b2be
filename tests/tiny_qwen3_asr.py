"""Random-weight checkpoints of Qwen3-ASR's true architecture, in both layouts."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tiny import CORPUS, randomize

SPECIAL = [f"<|{name}|>" for name in ("endoftext", "im_start", "im_end", "audio_start", "audio_end", "audio_pad")]
TEXT = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
AUDIO = ("encoder_layers", "d_model", "encoder_ffn_dim", "encoder_attention_heads", "downsample_hidden_size")
TINY = {"text": (2, 64, 128, 4, 2, 32), "audio": (2, 32, 64, 2, 8), "words": 500, "vocabulary": 512}
FULL = {"text": (28, 1024, 3072, 16, 8, 128), "audio": (18, 896, 3584, 14, 480), "words": 151643, "vocabulary": 151936}


def qwen_config(sizes=TINY):
    text = dict(zip(TEXT, sizes["text"], strict=True)) | {"vocab_size": sizes["vocabulary"], "rope_theta": 1e6}
    audio = dict(zip(AUDIO, sizes["audio"], strict=True)) | {"output_dim": text["hidden_size"]}
    end = sizes["words"]
    return transformers.Qwen3ASRConfig(
        text_config=text | {"model_type": "qwen3", "tie_word_embeddings": True, "max_position_embeddings": 65536},
        audio_config=audio,
        audio_token_id=end + 5,
        eos_token_id=[end, end + 2],
        pad_token_id=end,
    )


def save_tokenizer(folder, sizes=TINY):
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator(CORPUS, vocab_size=500, show_progress=False)
    model = json.loads(pairs.to_str())["model"]
    vocabulary = model["vocab"] | {f"Ġword{at}": at for at in range(len(model["vocab"]), sizes["words"])}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=list(map(tuple, model["merges"])))
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens(["<asr_text>"])
    tokenizer.save_pretrained(folder)


def save_qwen(folder):
    torch.manual_seed(2)
    randomize(transformers.Qwen3ASRForConditionalGeneration(qwen_config())).save_pretrained(folder)
    save_tokenizer(folder)
    settings = {"feature_extractor": transformers.Qwen3ASRFeatureExtractor().to_dict()}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


def save_original_layout(flat, folder):
    def read(name):
        return json.loads((flat / name).read_text())

    config, tokenizer = read("config.json"), read("tokenizer.json")
    text = {key: own for key, own in config["text_config"].items() if key not in ("rope_parameters", "layer_types")}
    sections = {"interleaved": True, "mrope_interleaved": True, "mrope_section": [6, 5, 5], "rope_type": "default"}
    audio = {key: own for key, own in config["audio_config"].items() if key != "max_position_embeddings"}
    thinker = {
        "text_config": text | {"rope_theta": 1e6, "rope_scaling": sections | {"type": "default"}},
        "audio_config": audio | {"model_type": "qwen3_asr_audio_encoder", "max_source_positions": 1500},
        "audio_token_id": config["audio_token_id"],
    }
    added = {own.pop("id"): own for own in tokenizer["added_tokens"]}
    files = {
        "config.json": {"model_type": "qwen3_asr", "thinker_config": thinker},
        "generation_config.json": {"eos_token_id": config["eos_token_id"]},
        "preprocessor_config.json": {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128},
        "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added},
        "vocab.json": tokenizer["model"]["vocab"],
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "merges.txt").write_text(
        "".join(f"{a} {b}\n" for a, b in [("#version:", "0.2"), *tokenizer["model"]["merges"]])
    )
    weights = {
        name.replace("model.multi_modal_projector.linear_", "thinker.audio_tower.proj")
        .replace("model.audio_tower", "thinker.audio_tower")
        .replace("model.language_model", "thinker.model"): weight
        for name, weight in load_file(flat / "model.safetensors").items()
    }
    weights["thinker.lm_head.weight"] = weights["thinker.model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors")
    return folder
