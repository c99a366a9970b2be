import json
import shutil
from unittest import mock

import onnxruntime_genai as og
import pytest
import sentencepiece as spm
import tokenizers
import transformers

from olivepress.bundle import tokenizer
from olivepress.checks import reference
from olivepress.tasks.text.model import TextModel, TextReader
from olivepress.tasks.text.tokens import token_check
from tiny import CHAT_TEMPLATE, CORPUS


def sentencepiece(kind, folder, **options):
    trained = tokenizers.SentencePieceBPETokenizer()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained.train_from_iterator([text.replace("\n", " ") for text in CORPUS], 500, special_tokens=special)
    trained.save_model(str(folder))
    vocab, merges = tokenizers.models.BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    return kind(vocab=vocab, merges=merges, **names, **options)


SOURCES = {
    "llama": lambda folder: sentencepiece(transformers.LlamaTokenizer, folder, add_bos_token=True),
    "llama without BOS": lambda folder: sentencepiece(transformers.LlamaTokenizer, folder, add_bos_token=False),
    "legacy llama": lambda folder: sentencepiece(transformers.LlamaTokenizer, folder, add_bos_token=True, legacy=True),
    "gemma": lambda folder: sentencepiece(transformers.GemmaTokenizer, folder, add_bos_token=True),
    "smollm2": lambda _: transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
}


def loaded(exported, folder, save):
    shutil.copytree(exported(), folder, ignore=shutil.ignore_patterns(*tokenizer.FILES))
    save(folder)
    return TextModel(folder, og.Model(str(folder)))


@pytest.mark.parametrize("name", SOURCES)
def test_ids_equal_those_of_transformers(name, exported, tmp_path):
    source = SOURCES[name](tmp_path)
    check = token_check(loaded(exported, tmp_path / "ours", lambda folder: tokenizer.save(source, folder)), source)
    assert check.passed, check.detail
    assert ("provided that apps" in check.detail) == ("llama" in name)


def test_sentencepiece_chats_need_our_files_and_nothing_else(exported, tmp_path):
    source, chat = SOURCES["llama"](tmp_path), [{"role": "user", "content": "Hello there"}]
    text, want = (source.apply_chat_template(chat, tokenize=t, return_dict=False) for t in (False, True))
    ours = loaded(exported, tmp_path / "ours", lambda folder: tokenizer.save(source, folder))
    stock = loaded(exported, tmp_path / "stock", source.save_pretrained)
    assert ours.tokenizer.encode(text).tolist() == want != stock.tokenizer.encode(text).tolist()


def test_a_template_saved_on_windows_gives_the_same_ids(exported, tmp_path):
    source = SOURCES["llama"](tmp_path)
    save = source.save_pretrained

    def save_as_on_windows(folder):
        save(folder)
        (folder / tokenizer.TEMPLATE).write_text(CHAT_TEMPLATE, newline="\r\n")

    with mock.patch.object(source, "save_pretrained", save_as_on_windows):
        model = loaded(exported, tmp_path / "ours", lambda folder: tokenizer.save(source, folder))
    assert "\n" in CHAT_TEMPLATE and token_check(model, source).passed


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_lone_sentencepiece_model_with_runs_of_spaces(kind, legacy, tmp_path):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
        options |= {"model_type": "bpe", "byte_fallback": True, "split_digits": True, "vocab_size": 500}
        lines = iter([*"\n".join(CORPUS).splitlines(), *["x  1   2    3"] * 200])
        spm.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, allow_whitespace_only_pieces=True, **options
        )
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "add_bos_token": True, "bos_token": "<s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "</s>"}))
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    source = reference.load_tokenizer(tmp_path)
    assert "▁▁" in source.tokenize("x  1")
    tokenizer.save(source, tmp_path / "ours")
    check = token_check(TextReader(tmp_path / "ours"), source)
    assert check.passed, check.detail
