import os
import subprocess
import sys

import pytest

from conftest import python, with_mount
from olivepress.basics import staging
from olivepress.basics.files import copy_plain, remembered_digest


@pytest.fixture
def target(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old").write_text("old")
    return tmp_path / "out"


WAYS = {"swap": {}, "two renames": {"_exchange": False}, "in place": {"_can_swap": False}}


@pytest.fixture(params=WAYS)
def way(request, monkeypatch):
    for name, answer in WAYS[request.param].items():
        monkeypatch.setattr(staging, name, lambda *_, answer=answer: answer)


@pytest.mark.usefixtures("way")
def test_the_target_is_replaced_whole_and_keeps_its_mode(target):
    target.chmod(0o750)
    with staging.claim(target) as destination, destination.staged() as stage:
        (stage / "new").write_text("new")
        assert [path.name for path in target.glob("[!.]*")] == ["old"] and stage.stat().st_mode & 0o777 == 0o750
    assert (os.listdir(target), os.listdir(target.parent)) == (["new"], ["out"])
    assert target.stat().st_mode & 0o777 == 0o750


@pytest.mark.usefixtures("way")
def test_a_failure_leaves_the_target(target):
    with pytest.raises(ZeroDivisionError), staging.claim(target) as destination, destination.staged() as stage:
        (stage / "new").write_text(str(1 / 0))
    assert (os.listdir(target), os.listdir(target.parent)) == (["old"], ["out"])


@pytest.mark.parametrize(("switch", "renames"), [("_exchange", 1), *(("_can_swap", count) for count in range(1, 6))])
def test_death_between_two_renames_is_repaired(switch, renames, target, monkeypatch):
    script = f"""
import os, pathlib, sys
from olivepress.basics import staging
staging.{switch}, done = lambda *_: False, []
with staging.claim(pathlib.Path(sys.argv[1])) as destination, destination.staged() as stage:
    for name in ("new", "model.onnx"):
        (stage / name).write_text("new")
    pathlib.Path.rename = lambda old, new: (os.rename(old, new), done.append(1), len(done) == {renames} and os._exit(9))
"""
    (target / "model.onnx").write_text("old")
    assert python("-c", script, target).returncode == 9
    assert not (target / "model.onnx").exists() or (target / (target / "model.onnx").read_text()).exists()
    monkeypatch.setattr(staging, switch, lambda *_: False)
    with staging.claim(target):
        pass
    assert set(os.listdir(target)) == {"model.onnx", (target / "model.onnx").read_text()}
    assert os.listdir(target.parent) == ["out"]


@pytest.mark.parametrize("mount", ["-t tmpfs none", "--bind real"])
def test_a_mount_point_is_filled(mount, target, tmp_path):
    (tmp_path / "real").mkdir()
    script = """
import os, pathlib
from olivepress.basics import staging
for name in ("first", "second"):
    with staging.claim(pathlib.Path("out").absolute()) as destination, destination.staged() as stage:
        (stage / name).touch()
print(os.listdir("out"))
"""
    assert with_mount(f"{mount} out", "-c", script, cwd=tmp_path).stdout == "['second']\n"


def test_the_lock_holds_between_caches(target, tmp_path):
    script = """
import pathlib, sys
from olivepress.basics import staging
with staging.claim(pathlib.Path(sys.argv[1])): pass
"""
    elsewhere = os.environ | {"OLIVEPRESS_CACHE": str(tmp_path / "another")}
    with staging.claim(target):
        other = subprocess.Popen([sys.executable, "-c", script, target], env=elsewhere, stderr=subprocess.PIPE)
        assert other.stderr.readline().startswith(b"Waiting") and other.poll() is None
    assert other.wait() == 0


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_copies_break_links(target, link):
    link(target / "old", target / "copy")
    copy_plain(target / "old", target / "copy")
    (target / "copy").write_text("changed")
    assert (target / "old").read_text() == "old"


def test_a_digest_sees_a_change_that_keeps_size_and_date(target):
    path, before = target / "old", remembered_digest(target / "old")
    stat = path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        path.write_text("new")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert remembered_digest(path) != before
