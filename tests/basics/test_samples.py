import pytest

from olivepress import OlivepressError
from olivepress.basics import samples
from olivepress.tasks.text.samples import cut_samples, read_samples

CLEAN = '{"text": "Grüße\u2028x"}\n{"messages": [{"role": "user", "content": "Hi"}]}\n'


def read(tmp_path, content, name="samples.jsonl"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_samples(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n  \n"),
        CLEAN.strip(),
        CLEAN.replace('"text"', '"Text"').replace('"role": "user"', '"ROLE": "User"'),
    ],
)
@pytest.mark.parametrize("name", ["samples.jsonl", "SAMPLES.JSONL", "samples.txt"])
def test_files_as_people_save_them(tmp_path, content, name):
    assert read(tmp_path, content, name) == ["Grüße\u2028x", [{"role": "user", "content": "Hi"}]]


def test_plain_text_is_one_sample(tmp_path):
    assert read(tmp_path, "\ufeffone\r\n\r\ntwo\r\n", "a.txt") == ["one\n\ntwo"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\n{oops\n", "line 4"),
        ('{"prompt": "x"}', "line 1: needs either.*prompt"),
        ('{"text": 3}', "a string"),
        ('{"messages": [{"role": "user"}]}', '"content"'),
        ('{"text": "a", "messages": [{"role": "user", "content": "b"}]}', "either"),
        pytest.param('{"text":' + "[" * 200_000 + "]" * 200_000 + "}", "line 1: .*nested", id="too deep to parse"),
        pytest.param('{"text":' + "[" * 200 + "]" * 200 + "}", "line 1: .*nested", id="too deep to use"),
        ('{"text": "\\ud83d\\ude00"}\n{"text": "cut \\ud83d"}', "line 2: .*half a character"),
        ("[1]", "expected a JSON object"),
        (" \n", "no samples"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "UTF-8"),
    ],
)
def test_bad_files_are_named(tmp_path, content, message):
    with pytest.raises(OlivepressError, match=message):
        read(tmp_path, content)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(samples.MAX_BYTES + 1)
    with pytest.raises(OlivepressError, match="larger than 200 MB"):
        read_samples(tmp_path / "big.txt")


def test_a_long_chat_is_cut_before_it_is_tokenized():
    short = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    long, many = [{"role": role, "content": "word " * 10**6} for role in ("system", "user")], short[1:] * 10**5
    kept, *cut = cut_samples([short, long, many], 100)
    assert kept == short and all(len(str(chat)) < 5000 and chat[-1]["role"] == "user" for chat in cut)
