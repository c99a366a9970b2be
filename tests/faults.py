"""Ways in which bundles really get damaged. Each takes a copy of a sound bundle, and changes it in place."""

import os
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from conftest import editing
from olivepress.graph.embeddings import IMAGE_ENTRY

GENAI, PLAIN, RULES = "genai_config.json", "inference.json", "generation_config.json"
TEMPLATE = "chat_template.jinja"


def setting(file, path, value):
    """`value` may be a function of the old one. None removes the key."""

    def damage(bundle):
        with editing(bundle / file) as section:
            *parents, key = (int(part) if part.isdigit() else part for part in path.split("."))
            for parent in parents:
                section = section[parent]
            if value is None:
                del section[key]
            else:
                section[key] = value(section[key]) if callable(value) else value

    return damage


def text(file, old, new):
    def damage(bundle):
        content = (bundle / file).read_text("utf-8")
        assert old in content
        (bundle / file).write_text(content.replace(old, new), "utf-8")

    return damage


def graph(change, file="model.onnx"):
    def damage(bundle):
        model = onnx.load(bundle / file)
        change(model.graph)
        onnx.save(model, bundle / file)

    return damage


def tensors(part, change, file="model.onnx"):
    """The float tensors whose names hold `part`. Of quantized weights, those are the scales."""

    def edit(whole):
        found = [tensor for tensor in whole.initializer if part in tensor.name and tensor.data_type in (1, 10)]
        assert found
        for tensor in found:
            old = numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(old), old.dtype), tensor.name))

    return graph(edit, file)


def after_output(op_type, operand, file="model.onnx"):
    def edit(whole):
        name = whole.output[0].name
        for node in whole.node:
            node.output[:] = ["sound" if output == name else output for output in node.output]
        whole.initializer.append(numpy_helper.from_array(np.asarray(operand, np.float32), "planted"))
        whole.node.append(helper.make_node(op_type, ["sound", "planted"], [name]))

    return graph(edit, file)


def bias(size, tokens, amount):
    return np.where(np.isin(np.arange(size), tokens), amount, 0)


def attention(name, value):
    def edit(whole):
        for node in (node for node in whole.node if node.op_type == "GroupQueryAttention"):
            kept = [attribute for attribute in node.attribute if attribute.name != name]
            del node.attribute[:]
            node.attribute.extend([*kept, helper.make_attribute(name, value)])

    return graph(edit)


def swapped_tokens(first, second):
    def damage(bundle):
        for path in bundle.glob("tokenizer*.json"):
            content = path.read_text("utf-8").replace(first, "\0").replace(second, first).replace("\0", second)
            path.write_text(content, "utf-8")

    return damage


def cut_short(bundle):
    os.truncate(bundle / "model.onnx.data", 1000)


def lfs_pointer(bundle):
    (bundle / "model.onnx.data").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4321\n")


def without_merges(bundle):
    setting("tokenizer.json", "model.merges", lambda merges: merges[:20])(bundle)


def ignoring_images(whole):
    (merge,) = (node for node in whole.node if node.op_type == "Equal")
    (token,) = (tensor for tensor in whole.initializer if tensor.name == merge.input[1])
    token.CopyFrom(numpy_helper.from_array(np.array(-1), token.name))


def with_bgr(steps):
    return [steps[0], {"operation": {"name": "rgb", "type": "ConvertRGB"}}, *steps[1:]]


@dataclass
class Fault:
    bundle: str
    name: str
    damage: object
    check: str
    words: str = ""
    """That the check's detail must hold."""
    is_alone: bool = True
    """Whether no other check fails."""
    options: dict = field(default_factory=dict)


SMOL_VOCABULARY = 49152
SMOL_DIGITS = range(32, 42)
ANY_KL = {"max_kl": 100}
STFT = "feature_extraction.sequence.1.operation.attrs"
FAULTS = [
    Fault("text", "a download cut short", cut_short, "files", "truncated"),
    Fault("text", "a clone without LFS", lfs_pointer, "files", "Git LFS pointer"),
    Fault("text", "max_length above the context", setting(GENAI, "search.max_length", 8192), "settings", "max_length"),
    Fault("text", "a context too long", setting(GENAI, "model.context_length", 131072), "settings", "131072"),
    Fault("text", "a repetition penalty", setting(GENAI, "search.repetition_penalty", 1.5), "settings", "penalty"),
    Fault("text", "beams by default", setting(GENAI, "search.num_beams", 4), "settings", "num_beams"),
    Fault("text", "a word as padding", setting(GENAI, "model.pad_token_id", 6), "settings", "pad_token_id 6", False),
    Fault("text", "no system turn", text(TEMPLATE, "in messages", "in messages if m.role != 'system'"), "token ids"),
    Fault("text", "two start tokens", text(TEMPLATE, "bos_token", "bos_token + bos_token"), "token ids", "doubled BOS"),
    Fault("text", "no reply header", text(TEMPLATE, "if add_generation_prompt", "if false"), "token ids", "chat"),
    Fault("text", "another tokenizer's merges", without_merges, "token ids", "GenAI gives"),
    Fault("text", "a wrong end token", setting(GENAI, "model.eos_token_id", 3), "stop tokens", "runs past", False),
    Fault("text", "a word as end token", setting(GENAI, "model.eos_token_id", [2, 6]), "stop tokens", "EOS id 6"),
    Fault("text", "logits scaled twice", after_output("Mul", 3), "fidelity at short positions", "KL", False),
    Fault("text", "logits that overflow", after_output("Div", 0), "fidelity at short positions", "NaN", False),
    Fault(
        "float", "a small bias", after_output("Add", bias(512, 9, 0.1)), "export parity at short positions", "", False
    ),
    Fault("float", "a window of 300", attention("local_window_size", 300), "export parity at position 510"),
    Fault(
        "half",
        "overflow on a GPU",
        tensors("layers.0.mlp.gate", lambda x: x * 1e5),
        "emulated float16 arithmetic",
        "NaN",
        False,
    ),
    Fault("smol", "a dead MLP", tensors("15.mlp.down_proj", np.zeros_like), "weights", "MLP of layer 15"),
    Fault("smol", "an MLP at half scale", tensors("20.mlp.down_proj", lambda x: x / 2), "weights", "MLP of layer 20"),
    Fault("smol", "a dead attention", tensors("22.attn.o_proj", np.zeros_like), "weights", "attention of layer 22"),
    Fault("smol", "sampling by default", setting(GENAI, "search.do_sample", True), "settings", "do_sample"),
    Fault("smol", "a wrong RoPE base", tensors("rotary.constant_4", lambda x: x**0.97), "position encoding", "RoPE"),
    Fault("smol", "a window of 260", attention("local_window_size", 260), "fidelity at position 1500"),
    Fault("smol", "a flat output", after_output("Mul", 0.6), "fidelity at short positions", "KL"),
    Fault("smol", "an end token too rare", after_output("Add", bias(SMOL_VOCABULARY, 2, -15)), "stopping", "0 of 20"),
    Fault(
        "smol",
        "digits too rare",
        after_output("Add", bias(SMOL_VOCABULARY, SMOL_DIGITS, -9)),
        "accuracy",
        "lost",
        options=ANY_KL | {"max_drop": 15},
    ),
    Fault("base", "an end token too common", after_output("Add", bias(50257, 50256, 7)), "stopping", "of 12"),
    Fault(
        "whisper",
        "the English model's end token",
        setting(GENAI, "model.eos_token_id", 50256),
        "settings",
        "eos_token_id",
    ),
    Fault(
        "whisper",
        "no suppressed tokens",
        setting(RULES, "suppress_tokens", None),
        "settings",
        "suppress_tokens is missing",
    ),
    Fault(
        "whisper",
        "none suppressed at the start",
        setting(RULES, "begin_suppress_tokens", []),
        "settings",
        "begin_suppress",
    ),
    Fault(
        "whisper",
        "no decoding rules at all",
        lambda bundle: (bundle / RULES).unlink(),
        "settings",
        "suppress_tokens is missing",
    ),
    Fault("whisper", "swapped languages", swapped_tokens("<|de|>", "<|fr|>"), "settings", "<|de|>"),
    Fault("whisper", "a word misspelt", swapped_tokens('"Ġthe"', '"ĠThe"'), "tokens", "decodes"),
    Fault("whisper", "an encoder output scaled", after_output("Mul", 2, "encoder.onnx"), "encoder", "PyTorch"),
    Fault(
        "whisper",
        "another window function",
        setting("audio_processor_config.json", f"{STFT}.win_fn", "hamming"),
        "features",
        "log-mel",
    ),
    Fault(
        "whisper",
        "a dead encoder layer",
        tensors("encoder.layers.3.fc2", np.zeros_like, "encoder.onnx"),
        "encoder",
        "",
        False,
    ),
    Fault("whisper", "a flat output", after_output("Mul", 0.6, "decoder.onnx"), "fidelity", "KL"),
    Fault(
        "whisper",
        "an early end",
        after_output("Add", bias(51865, 50257, 12), "decoder.onnx"),
        "words",
        "WER",
        options=ANY_KL,
    ),
    Fault("qwen3_asr", "a wrong end token", setting(GENAI, "model.eos_token_id", 7), "settings", "eos_token_id"),
    Fault(
        "cnn",
        "shifted labels",
        setting(PLAIN, "labels", lambda names: ["background", *names[:-1]]),
        "settings",
        "labels[0]",
    ),
    Fault("cnn", "no labels", setting(PLAIN, "labels", []), "settings", "labels"),
    Fault("cnn", "no normalization", setting(PLAIN, "preprocessing.std", [1, 1, 1]), "settings", "std", False),
    Fault(
        "cnn", "squashed, not cropped", setting(PLAIN, "preprocessing.resize", [224, 224]), "settings", "resize", False
    ),
    Fault("cnn", "another size", setting(PLAIN, "preprocessing.size", [192, 192]), "settings", "size"),
    Fault("cnn", "a model of zeros", after_output("Mul", 0), "images matter", "100%", False),
    Fault("cnn", "scores halved", after_output("Mul", 0.45), "images matter", options=ANY_KL),
    Fault("cnn", "one class too likely", after_output("Add", bias(1000, 0, 25)), "top class", options=ANY_KL),
    Fault("cnn", "scores too sharp", after_output("Mul", 1.4), "fidelity", "KL", options={"max_kl": 0.03}),
    Fault(
        "vision",
        "red and blue swapped",
        setting("processor_config.json", "processor.transforms", with_bgr),
        "colours",
        "swapped",
    ),
    Fault("vision", "images ignored", graph(ignoring_images, "decoder/model.onnx"), "images matter", options=ANY_KL),
    Fault(
        "vision",
        "images too loud",
        tensors(IMAGE_ENTRY, lambda x: x * 3, "decoder/model.onnx"),
        "fidelity with an image",
        options={"max_kl": 0.06},
    ),
    Fault("vision", "features scaled", after_output("Mul", 1.3, "vision/model.onnx"), "vision features"),
    Fault("seq2seq", "no rule against repeats", setting(RULES, "no_repeat_ngram_size", None), "settings", "no_repeat"),
    Fault("seq2seq", "a context too long", setting(PLAIN, "context_length", 1024), "settings", "1024"),
    Fault("seq2seq", "another tokenizer's merges", without_merges, "token ids", "differ"),
    Fault("t5", "a flat output", after_output("Mul", 0.4, "decoder.onnx"), "fidelity", "KL"),
    Fault("t5", "no end token", after_output("Add", bias(32128, 1, -60), "decoder.onnx"), "stopping", options=ANY_KL),
]
