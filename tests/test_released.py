"""What release 0.1.0 wrote: its recipes, two bundles, and a search's results and state."""

import json
import shutil

import pytest

import olivepress
from conftest import ROOT, run_card, snapshot
from olivepress.basics.devices import DEVICES
from olivepress.bundle import manifest
from olivepress.recipes import load_recipe
from olivepress.search.workers import Workers
from olivepress.workflow.plan import read_plan, validate


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(ROOT / "tests/released/0.1.0.tar.gz", tmp_path / "stored")
    return tmp_path / "stored"


def test_every_copied_recipe_is_valid(stored):
    recipes = list(map(load_recipe, (stored / "recipes").iterdir()))
    for recipe in recipes:
        for device in DEVICES:
            validate(read_plan(recipe.config_paths(recipe.path / device.name), device, None))
    assert len(recipes) == 7


def test_a_copied_recipe_builds_over_its_old_bundle(stored, checkpoint):
    built = olivepress.build(stored / "recipes/llm", model=checkpoint(), output=stored / "llm", effort="quick")
    assert not built.was_up_to_date and built.manifest.configs["text"]["passes"]["prepare"]["rotate"] is False


@pytest.mark.parametrize("name", ["llm", "cnn"])
def test_a_bundle_opens_whole(name, stored, tmp_path):
    bundle = stored / name
    assert vars(manifest.read(bundle))["steps"] == json.loads((bundle / manifest.FILE).read_bytes())["steps"]
    by_card = run_card(bundle, tmp_path).strip()
    if name == "llm":
        recorded = manifest.read(bundle).replies[2]
        assert recorded["bundle"].startswith(olivepress.run(bundle, recorded["prompt"], max_new_tokens=3) or "?")
    else:
        assert next(olivepress.classify(bundle, tmp_path / "card/photo.jpg"))["classes"][0]["label"] == by_card
    olivepress.publish(bundle, archive=tmp_path / "a.tar")
    shutil.unpack_archive(tmp_path / "a.tar", tmp_path / "unpacked")
    assert snapshot(tmp_path / "unpacked") == snapshot(bundle)


def test_a_searchs_results_and_state_open(stored, tmp_path):
    home = stored / "search"
    results = json.loads((home / "search.results.jsonl").read_bytes())
    applied = olivepress.search(home / "search.json", export_excluded=home / "search.results.jsonl")
    assert applied["encoder_nodes_to_exclude"] == results["encoder_nodes_to_exclude"] == ["p3_node"]
    assert Workers(home, home / "state.json", 1).resumed == results["trials"]
