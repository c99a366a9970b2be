"""The real Hub client against a mock Hub, and archives."""

import json
import shutil
import zipfile

import pytest
from huggingface_hub import ModelCard

import olivepress
from conftest import editing, run_card, snapshot
from mock_hub import REPO, TOKEN
from olivepress import CheckFailed, UsageError
from olivepress.bundle import card, manifest
from olivepress.families.decoder import FAMILY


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
    assert hub.cli("publish", resealed(bundle), "--repo", REPO).returncode == 0
    assert (
        set(before) - set(hub.files) == {"cpu_and_mobile/extra.txt"} and hub.files["README.md"] == before["README.md"]
    )
    hub.private = False
    assert "is public" in hub.cli("publish", bundle, "--repo", REPO).stderr and hub.commits == 3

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
    rendered = ModelCard(card.render(built.path, {"": made}, FAMILY))
    assert rendered.data.license == "a: b" and r"\<img src=x\> \| \[a\](b)" in rendered.text


def test_the_sources_licence_goes_with_the_bundle(recipe, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    (model / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: apache-2.0\r\n---\r\n# Mine")
    terms, private = {"NOTICE.txt", "LICENSE-MIT"}, {"license_key.txt", "license_plates_train.csv", "License.key"}
    for name in terms | private:
        (model / name).write_text("Some text.")
    built = olivepress.build(recipe, model=model, output=tmp_path / "bundle")
    assert built.manifest.files.keys() & (terms | private) == terms
    assert ModelCard.load(built.path / "README.md").data.license == "apache-2.0"
    shutil.copy(model / "license_key.txt", built.path)
    with pytest.raises(CheckFailed, match=r"license_key\.txt may be no licence"):
        olivepress.publish(resealed(built.path), archive=tmp_path / "a.zip")


def test_a_private_repository_goes_public_only_if_all_of_it_is_ours(hub, bundle, tmp_path):
    other = resealed(shutil.copytree(bundle, tmp_path / "other"), device="webgpu")
    assert hub.cli("publish", other, "--repo", REPO).returncode == 0

    def refusal(*flags):
        result = hub.cli("publish", bundle, "--repo", REPO, "--public", *flags)
        assert result.returncode == 2 and hub.private and hub.commits == 1
        return result.stderr

    hub.files["data/train.csv"] = b"private"
    assert "data/train.csv" in refusal("--dry-run") and "data/train.csv" in refusal()
    del hub.files["data/train.csv"]
    hub.titles.append("Delete the training data")
    assert "Delete the training data" in refusal()
    hub.titles.pop()
    hub.branches["experiments"] = "f" * 40
    assert "refs/heads/experiments" in refusal()
    hub.branches.clear()
    assert (
        "also public  webgpu/model.onnx" in hub.cli("publish", bundle, "--repo", REPO, "--public", "--dry-run").stdout
    )
    assert hub.private and hub.cli("publish", bundle, "--repo", REPO, "--public").returncode == 0 and not hub.private


def test_the_owners_files_stay(hub, bundle):
    theirs = {"README.md": b"---\nlicense: mit\n---\n", "cpu_and_mobile/model_fp16.onnx": b"mine"}
    hub.files, hub.private = theirs | {"cpu_and_mobile/model.onnx": b"mine too"}, True
    assert "model.onnx, which olivepress did not make" in hub.cli("publish", bundle, "--repo", REPO).stderr
    del hub.files["cpu_and_mobile/model.onnx"]
    assert hub.cli("publish", bundle, "--repo", REPO).returncode == 0 and theirs.items() <= hub.files.items()

    hub.files["cpu_and_mobile/genai_config.json"] += b" "
    assert "genai_config.json, which was changed" in hub.cli("publish", bundle, "--repo", REPO).stderr
    resealed(bundle, source={"model": "acme/another", "revision": "1"})
    assert "this bundle is acme/another" in hub.cli("publish", bundle, "--repo", REPO).stderr and hub.commits == 1


def test_an_archive_that_someone_added_to_is_kept(bundle, tmp_path):
    olivepress.publish(bundle, archive=tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as zipped:
        zipped.writestr("notes.txt", "mine")
    olivepress.publish(bundle, archive=tmp_path / "a.zip")
    assert zipfile.ZipFile(tmp_path / "a.kept-1.zip").read("notes.txt") == b"mine"
