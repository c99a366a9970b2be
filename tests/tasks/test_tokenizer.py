import shutil
from unittest import mock

import onnxruntime_genai as og
import pytest
import tokenizers
import transformers

from olivepress.bundle import tokenizer
from olivepress.tasks.text.model import TextModel
from olivepress.tasks.text.proof import token_check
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
