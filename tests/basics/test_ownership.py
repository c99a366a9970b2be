"""Nothing of the user's is deleted, replaced or sent."""

import json
import os
import subprocess
import sys

import pytest
from safetensors.numpy import save

import olivepress
from conftest import snapshot, with_mount
from mock_hub import REPO
from olivepress import UsageError
from olivepress.basics import cache, ownership
from olivepress.basics.files import key_of
from olivepress.basics.source import hub_id


def test_only_our_own_entries_leave_the_cache(empty_cache):
    ours = cache.made_once("export", key_of(1), lambda folder: (folder / "graph").write_bytes(bytes(10**6))).parent
    theirs = [empty_cache / "work" / name for name in ("thesis", f"export-{key_of(2)}")]
    for folder in theirs:
        folder.mkdir()
        (folder / "notes.txt").write_text("mine")
        os.utime(folder, (0, 0))
    assert cache.remove_unused() == 0 and ours.exists()
    os.utime(ours, (0, 0))
    assert cache.remove_unused() == 10**6 and olivepress.clean() == 0
    assert set((empty_cache / "work").iterdir()) == set(theirs)


def test_clean_spares_what_a_running_command_uses(empty_cache):
    script = """
from olivepress.basics import cache
cache.made_once("export", "0" * 24, lambda folder: (folder / "graph").touch())
with cache.scratch_folder():
    print(flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        olivepress.clean()
        assert len(os.listdir(empty_cache / "work")) == 2
        running.kill()
    olivepress.clean()
    assert not os.listdir(empty_cache / "work") and not os.listdir(empty_cache / "locks")


def test_a_result_replaces_only_itself(tmp_path):
    path = tmp_path / "trace.svg"
    path.write_text("mine")
    ownership.write_output(path, "first")
    ownership.write_output(path, "second")
    path.write_text("edited")
    ownership.write_output(path, "third")
    found = {str(name): content for name, content in snapshot(tmp_path).items()}
    assert found == {"trace.svg": b"third", "trace.kept-1.svg": b"mine", "trace.kept-2.svg": b"edited"}


@pytest.mark.parametrize("target", ["folder", "nothing"])
def test_a_link_is_never_ours(target, tmp_path):
    for name in ("out", "folder"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/link").symlink_to(tmp_path / target)
    with pytest.raises(UsageError, match="link, which olivepress did not make"):
        ownership.require_replaceable(tmp_path / "out", {}, "--output")


@pytest.mark.parametrize(
    "path",
    ["secret-tune", "trained/secret", "traiend/secret", "models/secret", "a\\b", "~/secret", "a/b.gguf", "trained"],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trained").mkdir()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("sent"))
    monkeypatch.setattr("huggingface_hub.HfApi", lambda: pytest.fail("sent"))
    for command in (olivepress.new, lambda _, model: olivepress.run(model, "Hi")):
        with pytest.raises(UsageError, match=r"not a folder|not a bundle|is in GGUF"):
            command("mine", path)
    assert hub_id("acme/model") == "acme/model" and hub_id("hf://trained/model") == "trained/model"


@pytest.mark.parametrize("is_sharded", [False, True])
def test_only_the_weights_that_are_loaded_are_downloaded(is_sharded, hub):
    used = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"] if is_sharded else ["model.safetensors"]
    unused = ["model.fp32-1-of-1.safetensors", "pytorch_model.bin"]
    hub.files = {"config.json": b"{}"} | dict.fromkeys(used + unused, save({}))
    if is_sharded:
        hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": dict(enumerate(used))}).encode()
    result = hub.python("-c", f"from olivepress.basics.source import find_source; find_source('{REPO}').fetch()")
    assert result.returncode == 0, result.stderr
    assert {path.split("/")[-1] for path in hub.requests} & {*used, *unused} == set(used)


@pytest.mark.parametrize("size", ["8k", pytest.param("900k", marks=pytest.mark.slow)])
def test_a_full_cache_is_named(size, checkpoint, empty_cache, tmp_path):
    empty_cache.mkdir()
    build = ("-m", "olivepress", "build", "llm", "--model", checkpoint(), "--effort", "quick")
    result = with_mount(f"-t tmpfs -o size={size} none cache", *build, cwd=tmp_path)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"the cache, {empty_cache}, is full" in result.stderr.splitlines()[-1]
