"""Tiny checkpoints with the config keys, lengths, type, stop tokens and template idioms of published ones."""

import json
import re
from dataclasses import dataclass

import tokenizers
import torch
import transformers

from tiny import CORPUS

SIZES = {
    "vocab_size": 640,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_TOOLS = "{% if tools %}Tools:{% for tool in tools %}\n{{ tool | tojson }}{% endfor %}\n{% endif %}"
_CALLS = (
    "{% if m.tool_calls %}{% for call in m.tool_calls %}"
    "<call>{{ call.function.name }} {{ call.function.arguments | tojson }}</call>{% endfor %}{% endif %}"
)


def turns(opening, closing, before="", content="{{ m.content }}", after=""):
    """`opening` holds ROLE."""
    turn = opening.replace("ROLE", "{{ m.role }}") + content + closing
    reply = opening.replace("ROLE", "assistant") + after
    return f"{before}{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{reply}{{% endif %}}"


CHATML = "<|im_start|>ROLE\n", "<|im_end|>\n"
QWEN2 = turns(*CHATML, _TOOLS, "{{ m.content }}" + _CALLS)
QWEN3 = turns(
    *CHATML,
    _TOOLS,
    "{{ m.content.split('</think>')[-1].lstrip('\\n') if '</think>' in m.content else m.content }}" + _CALLS,
    "{% if enable_thinking is defined and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
)
SMOLLM3 = turns(
    *CHATML,
    "Mode: {{ 'direct' if '/no_think' in messages[0].content else 'think' }}\n",
    "{{ m.content.replace('/no_think', '').rstrip() }}",
)
LLAMA3 = turns(
    "<|start_header_id|>ROLE<|end_header_id|>\n\n",
    "<|eot_id|>",
    "{{ bos_token }}Today: {{ strftime_now('%d %b %Y') }}\n"
    "{% if tools is not none %}{% for tool in tools %}{{ tool | tojson(indent=4) }}{% endfor %}{% endif %}",
    "{{ m.content | trim }}" + _CALLS,
)
_NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}"
GEMMA = "<start_of_turn>ROLE\n", "<end_of_turn>\n"
PHI = turns("<|user|>ROLE\n", "<|end|>\n")
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %} [INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
)
GRANITE = turns("<|start_of_role|>ROLE<|end_of_role|>", "<|end_of_text|>\n", _TOOLS)
HARMONY = turns("<|start|>ROLE<|message|>", "<|end|>")


@dataclass
class Published:
    config: dict
    template: str
    stops: tuple
    """The tokenizer's own end token comes first."""
    is_sentencepiece: bool = False
    dtype: str = "bfloat16"


def _config(model_type, class_name, context, **keys):
    return {"model_type": model_type, "architectures": [class_name], "max_position_embeddings": context, **keys}


_TIED = {"tie_word_embeddings": True}
_QWEN_STOPS = "<|im_end|>", "<|endoftext|>"
_QWEN3 = {"head_dim": 64, "rope_theta": 1e6, "sliding_window": None, "use_sliding_window": False}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "hidden_activation": "gelu_pytorch_tanh"}
_GRANITE = {"attention_multiplier": 0.125, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
_LLAMA_ROPE = {"factor": 32.0, "high_freq_factor": 4.0, "low_freq_factor": 1.0, "rope_type": "llama3"}
_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "rope_type": "yarn"}
_ORIGINAL = "original_max_position_embeddings"
_ALTERNATING = ["sliding_attention", "full_attention"]
_QWEN35_TEXT = SIZES | {
    "model_type": "qwen3_5_text",
    "max_position_embeddings": 262144,
    "head_dim": 64,
    "attn_output_gate": True,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]},
    **_TIED,
}
_QWEN35_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}

PUBLISHED = {
    "llama3.2": Published(
        _config("llama", "LlamaForCausalLM", 131072, rope_theta=5e5, rope_scaling=_LLAMA_ROPE | {_ORIGINAL: 8192})
        | _TIED,
        LLAMA3,
        ("<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"),
    ),
    "qwen2.5": Published(
        _config("qwen2", "Qwen2ForCausalLM", 32768, rope_theta=1e6, sliding_window=32768, use_sliding_window=False)
        | _TIED,
        QWEN2,
        _QWEN_STOPS,
    ),
    "qwen3": Published(_config("qwen3", "Qwen3ForCausalLM", 40960, **_QWEN3, **_TIED), QWEN3, _QWEN_STOPS),
    "qwen3.5": Published(
        {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], **_TIED}
        | {"text_config": _QWEN35_TEXT, "vision_config": _QWEN35_VISION},
        QWEN3,
        _QWEN_STOPS,
    ),
    "gemma2": Published(
        _config("gemma2", "Gemma2ForCausalLM", 8192, sliding_window=4096, cache_implementation="hybrid", **_GEMMA)
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        turns(*GEMMA, "{{ bos_token }}" + _NO_SYSTEM, "{{ m.content | trim }}"),
        ("</s>", "<end_of_turn>"),
        is_sentencepiece=True,
    ),
    "gemma3": Published(
        _config("gemma3_text", "Gemma3ForCausalLM", 32768, sliding_window=512, sliding_window_pattern=6, **_GEMMA)
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "num_hidden_layers": 6},
        turns(*GEMMA, "{{ bos_token }}", "{{ m.content | trim }}"),
        ("</s>", "<end_of_turn>"),
        is_sentencepiece=True,
    ),
    "phi3": Published(
        _config("phi3", "Phi3ForCausalLM", 4096, sliding_window=2047, rope_theta=1e4, rope_scaling=None)
        | {_ORIGINAL: 4096, "num_key_value_heads": 4},
        PHI,
        ("<|endoftext|>", "<|end|>"),
        is_sentencepiece=True,
    ),
    "phi4": Published(
        _config("phi3", "Phi3ForCausalLM", 131072, sliding_window=262144, partial_rotary_factor=0.75, **_TIED)
        | {"hidden_size": 256}
        | {"rope_theta": 1e4, _ORIGINAL: 4096}
        | {
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0] * 24,
                "long_factor": [*range(1, 25)],
            }
        },
        PHI,
        ("<|endoftext|>", "<|end|>"),
    ),
    "mistral": Published(
        _config("mistral", "MistralForCausalLM", 32768, sliding_window=4096, rope_theta=1e4),
        MISTRAL,
        ("</s>",),
        is_sentencepiece=True,
        dtype="float16",
    ),
    "smollm3": Published(
        _config("smollm3", "SmolLM3ForCausalLM", 65536, rope_theta=5e6, no_rope_layers=[1, 0], **_TIED),
        SMOLLM3,
        ("<|im_end|>",),
    ),
    "granite3": Published(
        _config("granite", "GraniteForCausalLM", 131072, rope_theta=5e6, logits_scaling=8.0, **_GRANITE, **_TIED),
        GRANITE,
        ("<|end_of_text|>",),
    ),
    "olmo3": Published(
        _config("olmo3", "Olmo3ForCausalLM", 65536, sliding_window=4096, layer_types=_ALTERNATING, rope_theta=5e5)
        | {"rope_scaling": _YARN | {"factor": 8.0, "attention_factor": 1.2079441541679836, _ORIGINAL: 8192}},
        QWEN2,
        _QWEN_STOPS[::-1],
    ),
    "lfm2": Published(
        _config("lfm2", "Lfm2ForCausalLM", 128000, conv_L_cache=3, conv_bias=False, full_attn_idxs=[1], rope_theta=1e6)
        | {"block_ff_dim": 384, "block_auto_adjust_ff_dim": True, "block_multiple_of": 256, "norm_eps": 1e-5},
        turns(*CHATML, "{{ bos_token }}" + _TOOLS),
        ("<|im_end|>",),
    ),
    "qwen3-moe": Published(
        _config("qwen3_moe", "Qwen3MoeForCausalLM", 40960, num_experts=16, num_experts_per_tok=4, **_QWEN3)
        | {"moe_intermediate_size": 64, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        QWEN3,
        _QWEN_STOPS,
    ),
    "granite3-moe": Published(
        _config("granitemoe", "GraniteMoeForCausalLM", 131072, num_local_experts=8, num_experts_per_tok=2, **_GRANITE)
        | {"intermediate_size": 128, "rope_theta": 1.5e6, "logits_scaling": 6.0, **_TIED},
        GRANITE,
        ("<|end_of_text|>",),
    ),
    "gpt-oss": Published(
        _config("gpt_oss", "GptOssForCausalLM", 131072, num_local_experts=8, num_experts_per_tok=4, swiglu_limit=7.0)
        | {"intermediate_size": 128, "head_dim": 64, "sliding_window": 128, "layer_types": _ALTERNATING}
        | {"rope_theta": 150000, "rope_scaling": _YARN | {"factor": 32.0, "truncate": False, _ORIGINAL: 4096}},
        HARMONY,
        ("<|return|>", "<|endoftext|>", "<|call|>"),
    ),
}


def _tokenizer(published):
    special = re.findall(r"<\|\w+\|>|<\w+_of_turn>", published.template)
    special = list(dict.fromkeys(["<unk>", "<s>", "</s>", *published.stops, *special]))
    names = {"bos_token": "<s>", "eos_token": published.stops[0], "chat_template": published.template}
    if not published.is_sentencepiece:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(CORPUS, 600, special_tokens=special, show_progress=False)
        whole = tokenizers.Tokenizer.from_str(trained.to_str())
        return transformers.PreTrainedTokenizerFast(tokenizer_object=whole, **names)
    trained = tokenizers.SentencePieceBPETokenizer()
    pieces = [*special[:3], *(f"<0x{byte:02X}>" for byte in range(256))]
    lines = [text.replace("\n", " ") for text in CORPUS]
    trained.train_from_iterator(lines, 600, special_tokens=pieces, show_progress=False)
    pairs = json.loads(trained.to_str())["model"]
    kind = transformers.GemmaTokenizer if "gemma" in published.config["model_type"] else transformers.LlamaTokenizer
    tokenizer = kind(vocab=pairs["vocab"], merges=list(map(tuple, pairs["merges"])), add_bos_token=True, **names)
    tokenizer.add_tokens(special[3:], special_tokens=True)
    return tokenizer


@torch.no_grad()
def save_published(folder, name, **changes):
    published = PUBLISHED[name]
    tokenizer = _tokenizer(published)
    tokenizer.save_pretrained(folder)
    stops = tokenizer.convert_tokens_to_ids(list(published.stops))
    ids = {"bos_token_id": 1, "eos_token_id": stops[0], "pad_token_id": None}
    has_tower = "text_config" in published.config
    config = published.config if has_tower else SIZES | ids | published.config
    text = json.dumps(config | {"torch_dtype": published.dtype} | changes)
    (folder / "config.json").write_text(text)
    settings = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = getattr(transformers, config["architectures"][0])(settings)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or name.endswith("bias"):
            weight += 0.1 * torch.randn_like(weight)
        else:
            weight.normal_(std=0.3 if "conv" in name and weight.ndim == 3 else 0.05)
    model.generation_config.eos_token_id = stops
    model.to(getattr(torch, published.dtype)).save_pretrained(folder)
    # As published: before transformers 5, and with the keys that it would rename.
    (folder / "config.json").write_text(text)
    return folder
