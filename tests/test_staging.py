import os

import pytest

from conftest import python
from olivepress.basics import staging
from olivepress.basics.files import copy_plain, remembered_digest


@pytest.fixture
def target(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old").write_text("old")
    return tmp_path / "out"


@pytest.mark.parametrize("can_swap", [True, False])
def test_the_target_is_replaced_whole(target, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(staging, "_exchange", lambda a, b: False)
    with staging.staged(target) as stage:
        (stage / "new").write_text("new")
        assert os.listdir(target) == ["old"]
    assert (os.listdir(target), os.listdir(target.parent)) == (["new"], ["out"])


def test_a_failure_leaves_the_target(target):
    with pytest.raises(ZeroDivisionError), staging.staged(target) as stage:
        (stage / "new").write_text(str(1 / 0))
    assert (os.listdir(target), os.listdir(target.parent)) == (["old"], ["out"])


def test_death_between_two_renames_is_repaired(target):
    script = """
import os, pathlib, sys
from olivepress.basics import staging
staging._exchange = lambda a, b: False
pathlib.Path.rename = lambda old, new: (os.rename(old, new), os._exit(9))
with staging.staged(pathlib.Path(sys.argv[1])): pass
"""
    assert python("-c", script, target).returncode == 9
    staging.recover(target)
    assert (os.listdir(target), os.listdir(target.parent)) == (["old"], ["out"])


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
