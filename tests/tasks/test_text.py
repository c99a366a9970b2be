import json
import os
import re
import shutil
import subprocess

import numpy as np
import onnxruntime_genai as og
import pytest
import torch

import olivepress
from conftest import ROOT, cli, editing, python
from olivepress import UsageError
from olivepress.checks import reference


def test_a_conversation_matches_transformers_turn_by_turn(exported, checkpoint):
    model, tokenizer = reference.load_exact(checkpoint()), reference.load_tokenizer(checkpoint())
    conversation, turns = olivepress.chat(exported(), "Be brief.", 6), [{"role": "system", "content": "Be brief."}]
    for prompt in ("Hello", "And then?", "Why?"):
        turns.append({"role": "user", "content": prompt})
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        want = tokenizer.decode(
            model.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :], skip_special_tokens=True
        )
        got = "".join(conversation.stream(prompt))
        assert re.sub(r"[^!-~]", "", got) == re.sub(r"[^!-~]", "", want)
        turns.append({"role": "assistant", "content": got})


def test_a_long_chat_forgets_its_oldest_turns_and_a_long_prompt_is_refused(built):
    conversation = olivepress.chat(built.path, max_new_tokens=8)
    for _ in range(12):
        list(conversation.stream("again and again " * 8))
        assert conversation.last["prompt_tokens"] < 512
    with pytest.raises(UsageError, match="context holds 512"):
        list(conversation.stream("word " * 600))


def test_a_seed_repeats_a_sampled_reply(built):
    first, again, other = (
        olivepress.run(built.path, "Hi", temperature=1.0, seed=s, max_new_tokens=20) for s in (1, 1, 2)
    )
    assert first == again != other


def test_the_command_line_chats_without_torch(built):
    command = ("-X", "importtime", "-m", "olivepress", "run", built.path, "--json", "--max-new-tokens", 5)
    result = python(*command, input="Hello\r\n\nAgain\n")
    first, second = map(json.loads, result.stdout.splitlines())
    assert first["text"] == olivepress.run(built.path, "Hello", max_new_tokens=5)
    assert second["prompt_tokens"] > 2 * first["prompt_tokens"]
    assert not re.search(r"\| +(torch|olive|transformers)$", result.stderr, re.MULTILINE)


def test_bench_reports_each_bundle(built, exported):
    small, large = json.loads(cli("bench", built.path, exported(), "--rounds", 1, "--threads", 1, "--json").stdout)
    assert small["megabytes"] < large["megabytes"]
    assert (small["provider"], small["threads"]) == ("cpu", 1)
    assert min(small["decode_tokens_per_second"], small["prefill_tokens_per_second"], small["loaded_megabytes"]) > 0


def test_list_finds_copied_recipes(recipe):
    (recipe.parent / "recipes").symlink_to(recipe.parent)
    listed = {row["recipe"]: row for row in json.loads(cli("list", "--json", cwd=recipe.parent).stdout)}
    assert set(listed) >= {"gpt2", "llm", "small"}
    assert listed["gpt2"]["devices"] == ["cpu_and_mobile", "cuda", "webgpu"]


def test_make_passes_odd_paths_on_as_they_are(tmp_path):
    (tmp_path / "recipes/my-model").mkdir(parents=True)
    (tmp_path / "recipes/my-model/optimize.py").touch()
    (tmp_path / "olivepress").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "olivepress").chmod(0o755)
    odd = "it's a $HOME; é, (1)"
    command = ["make", "-sf", ROOT / "Makefile", "OLIVEPRESS=./olivepress", "my-model-cuda", f"MODEL={odd}"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"OUTPUT": "x"})
    assert printed.stdout.splitlines() == ["build", "my-model", "--device", "cuda", f"--model={odd}"]


def test_stock_genai_batches_prompts_of_different_lengths(built):
    model, prompts = og.Model(str(built.path)), [[11, 12, 13, 14, 15], [21, 22]]

    def first_logits(batch):
        params = og.GeneratorParams(model)
        params.set_search_options(batch_size=len(batch), max_length=16)
        generator = og.Generator(model, params)
        generator.append_tokens([ids + [0] * (len(batch[0]) - len(ids)) for ids in batch])
        return generator.get_logits().copy()

    np.testing.assert_allclose(
        first_logits(prompts), np.concatenate([first_logits([ids]) for ids in prompts]), atol=0.05
    )


def test_a_chat_carries_on_rightly_after_a_stop_token(exported, tmp_path):
    """The kept cache must give what a fresh one gives."""
    reply = olivepress.chat(exported(), max_new_tokens=1)
    token = reply._model.encode("".join(reply.stream("Hello")))[-1]
    with editing(shutil.copytree(exported(), tmp_path / "bundle") / "genai_config.json") as config:
        config["model"]["eos_token_id"] = [2, token]
    kept, fresh = (olivepress.chat(tmp_path / "bundle", max_new_tokens=40) for _ in range(2))
    for conversation in (kept, fresh):
        list(conversation.stream("Hello"))
        assert conversation.last["ended_by"] == "stop token"
    fresh._generator = None
    assert list(kept.stream("More")) == list(fresh.stream("More"))
    np.testing.assert_allclose(
        kept._generator.get_output("logits")[:, -1], fresh._generator.get_output("logits")[:, -1], atol=1e-4
    )
