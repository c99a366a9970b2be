"""T5, BART and Marian against transformers, on random weights."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import TensorProto, helper

import olivepress
from conftest import cli, run_card
from olivepress import UsageError
from olivepress.basics.devices import CPU
from olivepress.basics.source import find_source
from olivepress.runtime.encoder_decoder import EncoderDecoder, TextRules, batches, source_of
from olivepress.runtime.sessions import Session
from olivepress.search.run import exported_graphs
from tiny import save_seq2seq

PROMPTS = ["A module.", "Applies a multi-layer long short-term memory to an input sequence.", "Base class for all"]


def assert_decodes_as_transformers(model, checkpoint):
    source, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint),
        transformers.AutoTokenizer.from_pretrained(checkpoint),
    )
    rules, prompts = TextRules(source.generation_config.to_dict(), 12), [tokenizer.encode(text) for text in PROMPTS]
    ((order, feeds),) = batches(list(map(source_of, prompts)))
    wanted = [source.generate(torch.tensor([prompts[at]]), max_new_tokens=12, num_beams=1)[0].tolist() for at in order]
    assert rules.write(model, feeds) == wanted


@pytest.mark.parametrize("kind", ["t5", "flan", "bart", "marian"])
def test_a_padded_batch_matches_transformers_token_for_token(kind, tmp_path):
    graphs = exported_graphs(find_source(str(checkpoint := save_seq2seq(tmp_path / kind, kind))))
    assert_decodes_as_transformers(EncoderDecoder(*(Session(path, CPU) for path in graphs.values())), checkpoint)


@pytest.mark.parametrize("kind", ["t5", "marian"])
def test_the_recipe_builds_runs_and_traces(kind, tmp_path):
    checkpoint = save_seq2seq(tmp_path / kind, kind)
    built = olivepress.build("seq2seq", model=checkpoint, output=tmp_path / "bundle")
    assert built.manifest.figures["kl"] < 0.01
    assert built.manifest.figures["megabytes"] < 0.6 * (checkpoint / "model.safetensors").stat().st_size / 1e6
    assert olivepress.publish(built.path, archive=tmp_path / "a.zip", dry_run=True)["files"]
    if kind == "t5":
        reply = json.loads(
            cli(
                "run",
                built.path,
                "--prompt",
                "translate English to German: The house is wonderful.",
                "--max-new-tokens",
                99,
                "--json",
            ).stdout
        )
        assert reply["text"].split() == run_card(built.path, tmp_path).split()
        rows = olivepress.trace(built.path, model=checkpoint, cases=2)
        assert {row["graph"] for row in rows} == {"encoder.onnx", "decoder.onnx"} and len(rows) == 2 * 4 + 2 * 7 + 1
        assert min(row["snr_accumulated_db"] for row in rows) > 15
        with pytest.raises(UsageError, match="greedily"):
            olivepress.run(built.path, "Hi", temperature=0.7)


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """Optimum's layout: both branches of an If use the same node names and the outer graph's weights."""
    folder = save_seq2seq(tmp_path_factory.mktemp("merged") / "model")
    encoder, decoder = map(onnx.load, exported_graphs(find_source(str(folder))).values())
    onnx.save(encoder, folder / "encoder_model.onnx")
    graph = decoder.graph
    branches = {name: helper.make_graph(graph.node, name, [], graph.output) for name in ("then_branch", "else_branch")}
    del graph.node[:], graph.value_info[:]
    graph.node.append(helper.make_node("If", ["use_cache_branch"], [own.name for own in graph.output], **branches))
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
    onnx.save(decoder, folder / "decoder_model_merged.onnx")
    rows = [{"Input_Prompt": f"{text} {at}"} for at in range(3) for text in PROMPTS]
    (folder / "samples.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8")
    return folder


def config_in(folder, merged, **keys):
    shutil.copytree(merged, folder / "model")
    keys |= {"onnx_dir": "model", "samples_jsonl": "model/samples.jsonl", "with-past": True, "max_generation_length": 6}
    (folder / "config.json").write_text(json.dumps(keys | {"workers": 1}))
    return folder / "config.json"


def test_both_branches_of_a_merged_decoder_are_quantized(merged, tmp_path):
    keys = {
        "model_dir": "model",
        "model_reference": "safetensors",
        "quant_type": "QInt8",
        "metrics": ["wer", "cer", "bleu", "rouge", "accuracy"],
    }
    found = olivepress.search(config := config_in(tmp_path, merged, **keys), export_final=tmp_path / "out")
    assert found["samples_equal_to_source"] == 9 and found["fp32"]["metrics"]["wer"] == 0
    for branch in onnx.load(tmp_path / "out/decoder_model_merged.qint8_dynamic_final.onnx").graph.node[0].attribute:
        assert [node.name for node in branch.g.node if node.op_type == "MatMul"] == sorted(
            (name for name in found["decoder_nodes_to_exclude"] if name.endswith("MatMul")),
            key=[node.name for node in branch.g.node].index,
        )
        assert any(node.op_type == "MatMulInteger" for node in branch.g.node)
    olivepress.search(config, export_excluded=tmp_path / "config.results.jsonl", export_final=tmp_path / "again")
    for path in (tmp_path / "out").iterdir():
        assert path.read_bytes() == (tmp_path / "again" / path.name).read_bytes()


def test_two_stages_on_an_encoder_and_a_decoder(merged, tmp_path):
    keys = {"strategy_stage1": "Percent", "target": 1, "strategy_stage2": "relaxed", "primary_metric": "cer"}
    found = olivepress.search(
        config_in(tmp_path, merged, **keys, candidate_op_types=["MatMul", "Softmax", "Gather"], per_channel=False)
    )
    assert found["final"]["metrics"]["cer"] <= found["stage1"]["metrics"]["cer"] <= found["quantized"]["metrics"]["cer"]
    assert np.isfinite(found["final"]["megabytes"]) and "decoder_nodes_against_fp32_partner" in found
