"""The real Hub client against a mock Hub, and archives."""

import json
import os
import shutil
import threading
import zipfile

import pytest
from huggingface_hub import ModelCard

import olivepress
from conftest import cli, editing, run_card, snapshot
from mock_hub import REPO, TOKEN, Hub
from olivepress import CheckFailed, UsageError
from olivepress.bundle import card, manifest


@pytest.fixture
def hub(tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        server.cli = lambda *words, token=TOKEN: cli(
            *words, env=os.environ | environment | {"HF_TOKEN": token}, cwd=tmp_path
        )
        yield server
        server.shutdown()


def resealed(bundle, **changes):
    """As if it had been built the way it is now."""
    made = manifest.read(bundle)
    vars(made).update(changes)
    manifest.write(bundle, made)
    return bundle


def test_devices_share_a_repository_and_only_stale_files_go(hub, bundle, tmp_path):
    (bundle / "extra.txt").write_text("only in the first build")
    other = resealed(shutil.copytree(resealed(bundle), tmp_path / "other"), device="webgpu")
    (bundle / "my-samples.txt").write_text("private")
    assert (
        "cpu_and_mobile/model.onnx" in hub.cli("publish", bundle, "--repo", REPO, "--dry-run").stdout
        and hub.files is None
    )
    for folder in (bundle, other):
        assert hub.cli("publish", folder, "--repo", REPO).returncode == 0
    assert hub.private and hub.commits == 2 and "cpu_and_mobile/my-samples.txt" not in hub.files
    assert hub.files["cpu_and_mobile/model.onnx.data"] == (bundle / "model.onnx.data").read_bytes()
    assert not any(secret.encode() in own for own in hub.files.values() for secret in (TOKEN, str(tmp_path.parent)))
    assert (
        json.loads(hub.files["cpu_and_mobile/inference_model.json"])["PromptTemplate"]["prompt"].count("{Content}") == 1
    )
    text = ModelCard(hub.files["README.md"].decode()).text
    assert "| cpu_and_mobile | webgpu |" in text and "Peak memory" in text

    hub.files |= {"cpu_and_mobile/notes.md": b"mine", "README.md": hub.files["README.md"] + b"Edited."}
    before = dict(hub.files)
    for name in ("extra.txt", "my-samples.txt"):
        (bundle / name).unlink()
    assert hub.cli("publish", resealed(bundle), "--repo", REPO, "--public").returncode == 0
    assert (
        set(before) - set(hub.files) == {"cpu_and_mobile/extra.txt"} and hub.files["README.md"] == before["README.md"]
    )
    assert not hub.private and "is public" in hub.cli("publish", bundle, "--repo", REPO).stderr and hub.commits == 3

    reply = hub.cli("run", REPO, "--prompt", "Hi", "--max-new-tokens", 4, "--temperature", 0)
    assert reply.returncode == 0, reply.stderr
    assert reply.stdout.rstrip("\n") == olivepress.run(bundle, "Hi", max_new_tokens=4, temperature=0).rstrip("\n")
    assert "There are: someone/model/cpu_and_mobile" in hub.cli("bench", f"{REPO}/cuda").stderr


def test_a_refused_token_and_a_broken_upload_commit_nothing(hub, bundle):
    refused = hub.cli("publish", bundle, "--repo", REPO, token="hf_wrong")
    assert refused.returncode == 1 and "refused the token" in refused.stderr and "hf_wrong" not in refused.stderr
    hub.cuts_uploads = True
    broken = hub.cli("publish", bundle, "--repo", REPO, "--public")
    assert broken.returncode == 1 and "Run it again" in broken.stderr and hub.commits == 0 and hub.private
    hub.cuts_uploads = False
    assert hub.cli("publish", bundle, "--repo", REPO).returncode == 0 and hub.commits == 1


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "a.TAR"])
def test_an_archive_is_reproducible_and_whole(name, bundle, tmp_path):
    olivepress.publish(bundle, archive=tmp_path / name)
    moved = shutil.copytree(bundle, tmp_path / "moved ö", copy_function=shutil.copyfile)
    first = (tmp_path / name).read_bytes()
    olivepress.publish(moved, archive=tmp_path / name)
    assert (tmp_path / name).read_bytes() == first
    shutil.unpack_archive(tmp_path / name, tmp_path / "out", "zip" if zipfile.is_zipfile(tmp_path / name) else "tar")
    assert snapshot(tmp_path / "out") == snapshot(bundle)


def test_what_does_not_hold_is_refused(bundle, tmp_path):
    (tmp_path / "mine.zip").write_text("mine")
    with pytest.raises(UsageError, match="no earlier archive"):
        olivepress.publish(bundle, archive=tmp_path / "mine.zip")
    for text, reason in ((f"see {tmp_path}/samples.txt", "local path"), (TOKEN, "access token")):
        (bundle / "report.html").write_text(text)
        with pytest.raises(CheckFailed, match="has changed"):
            olivepress.publish(bundle, archive=tmp_path / "a.zip")
        with pytest.raises(CheckFailed, match=reason):
            olivepress.publish(resealed(bundle), archive=tmp_path / "a.zip")
    with editing(bundle / manifest.FILE) as content:
        content["checks"][0]["passed"] = False
    with pytest.raises(CheckFailed, match="a check failed"):
        olivepress.publish(bundle, archive=tmp_path / "a.zip")
    assert not (tmp_path / "a.zip").exists()


def test_the_card_runs_and_keeps_names_as_text(built, tmp_path):
    assert run_card(built.path, tmp_path).strip()
    made = manifest.read(built.path)
    made.source = {"model": "<img src=x> | [a](b)", "revision": "local-1`", "license": "a: b"}
    rendered = ModelCard(card.render(built.path, {"": made}))
    assert rendered.data.license == "a: b" and r"\<img src=x\> \| \[a\](b)" in rendered.text


def test_the_sources_licence_goes_with_the_bundle(recipe, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    (model / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: apache-2.0\r\n---\r\n# Mine")
    (model / "NOTICE.txt").write_text("A notice.")
    built = olivepress.build(recipe, model=model, output=tmp_path / "bundle")
    assert (
        "NOTICE.txt" in built.manifest.files and ModelCard.load(built.path / "README.md").data.license == "apache-2.0"
    )
