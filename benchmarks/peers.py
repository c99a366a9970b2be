"""The same model from other tools."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file

from olivepress.families.decoder.export import export_decoder
from olivepress.graph import io
from olivepress.runtime.sessions import default_threads
from olivepress.workflow import upstream


def stock_builder(checkpoint: Path, folder: Path, *options: str, precision: str = "int4") -> None:
    """Through its Python functions: argparse in Python 3.14 rejects the help texts of its command line."""
    from onnxruntime_genai.models import builder

    arguments = (str(checkpoint), str(checkpoint), str(folder), precision, "cpu", f"{folder}.cache")
    builder.create_model(*arguments, **builder.parse_extra_options(*arguments, ["hf_token=false", *options]))


def plain_int4(checkpoint: Path, folder: Path) -> None:
    """ONNX Runtime's own rounding, for a model that the stock builder lacks."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    export_decoder(checkpoint, folder, ["mobius"])
    graph = folder / io.GRAPH_FILE
    quantizer = MatMulNBitsQuantizer(
        onnx.load(graph), block_size=32, is_symmetric=True, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    graph.with_name(f"{graph.name}.data").unlink()
    quantizer.model.save_model_to_file(str(graph), use_external_data_format=True)


def olive_best(checkpoint: Path, folder: Path, windows: torch.Tensor) -> None:
    """Mixed precision by KL gradient, GPTQ, then an 8-bit head. The result is a PyTorch checkpoint."""
    config = {
        "input_model": {"type": "HfModel", "model_path": str(checkpoint), "load_kwargs": {"torch_dtype": "float32"}},
        "passes": {
            "mixed": {"type": "SelectiveMixedPrecision", "algorithm": "kld_gradient", "ratio": 0.65, "group_size": 64},
            "gptq": {"type": "Gptq", "bits": 4, "group_size": 64},
            "head": {"type": "Rtn", "bits": 8, "group_size": 64, "lm_head": True, "embeds": True},
        },
        "cache_dir": f"{folder}.cache",
        "output_dir": str(folder),
    }
    olive = upstream.import_olive()
    # Mixed precision takes no data of ours, and would download its own.
    batches = [{"input_ids": ids[None], "attention_mask": torch.ones_like(ids[None])} for ids in windows]
    with (
        mock.patch("olive.passes.pytorch.selective_mixed_precision.get_calibration_dataset", return_value=batches),
        mock.patch("olive.passes.pytorch.quant_utils.get_calibration_dataset", return_value=batches),
        upstream.swallowed_errors_raised(),
    ):
        olive.workflows.run(config)


def load_olive_checkpoint(folder: Path) -> tuple[torch.nn.Module, float]:
    """The model, and its MB if scales were stored in float16."""
    upstream.import_olive()
    from olive.model import HfModelHandler

    saved = next(folder.rglob("config.json")).parent
    weights = [w for path in saved.glob("*.safetensors") for w in load_file(path).values()]
    size = sum(w.numel() * (2 if w.is_floating_point() else w.element_size()) for w in weights)
    return HfModelHandler(str(saved), load_kwargs={"torch_dtype": "float32"}).load_model(), size / 1e6


def llama_cpp(sources: Path, checkpoint: Path, samples: Path, kind: str, folder: Path) -> None:
    """With an importance matrix from 8 windows of the samples."""
    wide, importance = folder.with_name("float16.gguf"), folder.with_name("importance.gguf")
    folder.mkdir(exist_ok=True)
    threads = str(default_threads())
    convert = [sys.executable, sources / "convert_hf_to_gguf.py", checkpoint, "--outtype", "f16", "--outfile", wide]
    measure = ["llama-imatrix", "-m", wide, "-f", samples, "-o", importance, "--chunks", "8", "-t", threads, "--no-ppl"]
    for command in [] if importance.exists() else [convert, measure]:
        subprocess.run(command, check=True)
    subprocess.run(["llama-quantize", "--imatrix", importance, wide, folder / "model.gguf", kind, threads], check=True)


def load_gguf(folder: Path) -> tuple[torch.nn.Module, float]:
    """Dequantized, which needs `pip install gguf`. Its MB leave the tokenizer out, as ours do."""
    import gguf

    size = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(folder / "model.gguf").tensors)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf", dtype=torch.float32)
    return model, size / 1e6


def stock_whisper(checkpoint: Path, folder: Path) -> None:
    stock_builder(checkpoint, folder, precision="fp32")


def olive_recipes_whisper(fp32: Path, folder: Path) -> None:
    """The CPU recipe of microsoft/olive-recipes: the builder's float32 graphs, then k-quant to 8 bits."""
    olive = upstream.import_olive()
    shutil.copytree(fp32, folder, ignore=shutil.ignore_patterns("*.onnx*"), dirs_exist_ok=True)
    for name in ("encoder.onnx", "decoder.onnx"):
        with tempfile.TemporaryDirectory() as scratch, upstream.swallowed_errors_raised():
            quantize = {"type": "OnnxKQuantQuantization", "bits": 8, "block_size": 32, "accuracy_level": 4}
            config = {
                "input_model": {"type": "ONNXModel", "model_path": str(fp32 / name)},
                "passes": {"quantize": quantize},
                "cache_dir": f"{scratch}/cache",
                "output_dir": f"{scratch}/output",
            }
            olive.workflows.run(config)
            upstream.break_hard_links(Path(scratch))
            io.save(io.load(Path(scratch, "output", io.GRAPH_FILE)), folder / name)


def ctranslate2_whisper(checkpoint: Path, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    converter = TransformersConverter(str(checkpoint), copy_files=["tokenizer.json", "preprocessor_config.json"])
    converter.convert(str(folder), quantization="int8", force=True)
