"""Tiny random-weight checkpoints of real architectures."""

import functools
import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m['role'] }}|>\n{{ m['content'] }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
CORPUS = [torch.nn.Module.__doc__, torch.nn.LSTM.__doc__]
SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
HEADS_OF_16 = {**SIZES, "head_dim": 16}
GEMMA = {**HEADS_OF_16, "sliding_window": 48, "query_pre_attn_scalar": 16}
ARCHITECTURES = {
    "llama": {**SIZES, "tie_word_embeddings": True},
    "qwen2": SIZES,
    "qwen3": {**HEADS_OF_16, "tie_word_embeddings": True},
    "mistral": {**HEADS_OF_16, "sliding_window": 48},
    "phi3": {**SIZES, "original_max_position_embeddings": 512},
    "gemma": HEADS_OF_16,
    "gemma2": GEMMA,
    "gemma3_text": {**GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"vocab_size": 512, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "gpt_neox": {**SIZES, "num_attention_heads": 2, "rotary_pct": 0.5},
    "olmo2": SIZES,
}


@functools.cache
def _byte_pairs():
    model = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>"]
    model.train_from_iterator(CORPUS, vocab_size=SIZES["vocab_size"], special_tokens=special, show_progress=False)
    return model.to_str()


@torch.no_grad()
def randomize(model):
    """Norm weights and biases are random too, so that dropping or misplacing one shows."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.1 * torch.randn_like(weight)
        else:
            weight.normal_(std=0.1)
    return model


def save_whisper(folder, multilingual=True, **overrides):
    """Shaped like large-v3-turbo: 128 mel bins, and more layers in the encoder than in the decoder."""
    pairs = json.loads(_byte_pairs())["model"]
    tokenizer = transformers.WhisperTokenizer(vocab=pairs["vocab"], merges=list(map(tuple, pairs["merges"])))
    names = "startoftranscript en de translate transcribe startoflm startofprev nospeech notimestamps"
    tokenizer.add_tokens([f"<|{name}|>" for name in names.split()], special_tokens=True)
    tokenizer.add_tokens([f"<|{at * 0.02:.2f}|>" for at in range(1501)])
    tokenizer.save_pretrained(folder)
    end = tokenizer.eos_token_id
    config = transformers.WhisperConfig(
        **{"vocab_size": len(tokenizer), "num_mel_bins": 128, "d_model": 64, "max_target_positions": 16}
        | {"encoder_layers": 3, "decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
        | {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "begin_suppress_tokens": None}
        | {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": end + 1}
        | overrides
    )
    torch.manual_seed(0)
    model = randomize(transformers.WhisperForConditionalGeneration(config))
    model.generation_config.is_multilingual = multilingual
    model.save_pretrained(folder)
    return folder


def save_checkpoint(folder, architecture="llama", seed=0, chat=True, **overrides):
    settings = {
        **ARCHITECTURES.get(architecture, {}),
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
        **overrides,
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    randomize(model).save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_byte_pairs()),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=CHAT_TEMPLATE if chat else None,
    ).save_pretrained(folder)
    return folder


SEQ2SEQ = {
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
    "bart": {"d_model": 64, "max_position_embeddings": 128, "decoder_start_token_id": 2, "forced_eos_token_id": 2}
    | {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 128))
    },
}
SEQ2SEQ["flan"] = SEQ2SEQ["t5"] | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
SEQ2SEQ["marian"] = SEQ2SEQ["bart"] | {
    "activation_function": "swish",
    "scale_embedding": True,
    "decoder_start_token_id": 0,
}


def save_seq2seq(folder, kind="t5"):
    save_checkpoint(folder, chat=False)
    if kind == "marian":
        _save_marian_tokenizer(folder)
    ids = {"vocab_size": 512, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind.replace("flan", "t5"), **SEQ2SEQ[kind], **ids)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    fixed = {name: x.clone() for name, x in model.state_dict().items() if kind == "marian" and "positions" in name}
    randomize(model).load_state_dict(fixed, strict=False)
    if kind in ("bart", "marian"):
        model.final_logits_bias.normal_(std=0.1)
        model.generation_config.update(no_repeat_ngram_size=2, min_length=4, forced_bos_token_id=1, bad_words_ids=[[0]])
    model.save_pretrained(folder)
    return folder


def _save_marian_tokenizer(folder):
    import sentencepiece

    for path in folder.glob("tokenizer*"):
        path.unlink()
    with (folder / "source.spm").open("wb") as file:
        lines = iter("\n".join(CORPUS).splitlines())
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, vocab_size=300, minloglevel=2
        )
    (folder / "target.spm").write_bytes((folder / "source.spm").read_bytes())
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "source.spm")).id_to_piece(list(range(3, 300)))
    words = ["<pad>", "<unk>", "</s>", *pieces, *(f"▁word{at}" for at in range(212))]
    (folder / "vocab.json").write_text(json.dumps({word: at for at, word in enumerate(words)}))
    transformers.MarianTokenizer(
        *(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    ).save_pretrained(folder)


def save_overflowing_llama(folder):
    """Its first MLP passes through values of about a million."""
    path = save_checkpoint(folder) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["model.layers.0.mlp.up_proj.weight"] *= 1e5
    save_file(weights, path)
    return folder
