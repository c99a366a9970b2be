"""Which files a bundle needs, how large it is, and whether they are whole."""

import re
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import copy_plain, read_json, write_json
from olivepress.basics.licences import is_licence_file
from olivepress.basics.source import refuse_lfs_pointer
from olivepress.bundle import genai_config, plain, tokenizer
from olivepress.bundle.plain import graph_names
from olivepress.graph import io, tree

FOUNDRY = "inference_model.json"


def _weights(bundle: Path, graph_name: str) -> list[ir.TensorProtocol]:
    _require_file(bundle / graph_name)
    graphs = tree.parse(bundle / graph_name).graphs()
    return [value.const_value for graph in graphs for value in graph.initializers.values() if value.const_value]


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise OlivepressError(f"{path} is missing.")
    refuse_lfs_pointer(path)


def model_files(bundle: Path) -> dict[str, int]:
    """Each graph and weight file, with the size that it must have at least."""
    sizes: dict[str, int] = {}
    for graph_name in graph_names(bundle):
        sizes[graph_name] = 1
        for tensor in _weights(bundle, graph_name):
            if isinstance(tensor, ir.ExternalTensor):
                name = (Path(graph_name).parent / tensor.location).as_posix()
                sizes[name] = max(sizes.get(name, 0), (tensor.offset or 0) + tensor.nbytes)
    return sizes


def require_whole(bundle: Path) -> None:
    for name, expected in model_files(bundle).items():
        _require_file(bundle / name)
        if (size := (bundle / name).stat().st_size) < expected:
            raise OlivepressError(f"{bundle / name} is truncated: it has {size} bytes and needs {expected}.")


def megabytes(bundle: Path) -> float:
    return sum((bundle / name).stat().st_size for name in model_files(bundle)) / 1e6


def tensors_by_size(bundle: Path) -> list[ir.TensorProtocol]:
    tensors = [tensor for name in graph_names(bundle) for tensor in _weights(bundle, name)]
    return sorted(tensors, key=lambda tensor: -tensor.nbytes)


def is_float32(bundle: Path) -> bool:
    matrices = [tensor for tensor in tensors_by_size(bundle) if len(tensor.shape) > 1]
    outputs = [output for name in graph_names(bundle) for output in io.load(bundle / name).graph.outputs]
    return {tensor.dtype for tensor in matrices[:16]} | {output.dtype for output in outputs} == {ir.DataType.FLOAT}


def narrowest_bits(bundle: Path) -> int:
    """Of its products' weights. 0 where they are integers of another scheme, whose error its bits do not tell."""
    graphs = [tree.parse(bundle / name).graph for name in graph_names(bundle)]
    nodes = [node for graph in graphs for node in graph.all_nodes()]
    if any(re.search("Quantize[LM]|Integer|QLinear", node.op_type, re.IGNORECASE) for node in nodes):
        return 0
    widths = {"MatMulNBits": "bits", "GatherBlockQuantized": "bits", "QMoE": "expert_weight_bits"}
    return min(
        (node.attributes.get_int(widths[node.op_type], 4) for node in nodes if node.op_type in widths), default=16
    )


def settings_files(folder: Path, others: Sequence[str] = ()) -> list[str]:
    names = [plain.FILE if plain.is_plain(folder) else genai_config.FILE, *tokenizer.FILES, *others]
    return [name for name in names if (folder / name).exists()]


def copy_graph(folder: Path, target: Path) -> None:
    """The one graph of a folder, with its weights."""
    for path in folder.glob(f"{io.GRAPH_FILE}*"):
        copy_plain(path, target / path.name)


def copy_needed(folder: Path, bundle: Path, others: Sequence[str] = ()) -> None:
    """Plain copies of what GenAI reads, and nothing else that the tools left in the folder."""
    for name in [*model_files(folder), *settings_files(folder, others)]:
        copy_plain(folder / name, bundle / name)


def add_licence(checkpoint: Path, bundle: Path, mark: str = "") -> dict[str, str]:
    """Returns what the source's model card says about it. `mark` goes into the files' names."""
    import yaml

    for path in checkpoint.iterdir():
        if path.is_file() and is_licence_file(path.name):
            copy_plain(path, bundle / f"{path.stem}{mark}{path.suffix}")
    card = checkpoint / "README.md"
    header = card.is_file() and re.match(r"\s*---\n(.*?)\n---", card.read_text("utf-8-sig", errors="replace"), re.S)
    # Only these lines are parsed, so that a fault elsewhere in a card cannot fail a build.
    lines = re.findall(r"^license\w*:.*(?:\n *- .*)*", header[1], re.M) if header else []
    licence = yaml.safe_load("\n".join(lines)) or {}
    return {key: str(value[0] if isinstance(value, list) else value) for key, value in licence.items() if value}


def drop_local_paths(bundle: Path) -> None:
    """transformers notes where it read a tokenizer's files."""

    def is_local(key: str, value: object) -> bool:
        return isinstance(value, str) and "token" not in key.split("_")[-1] and Path(value).is_absolute()

    if (path := bundle / tokenizer.CONFIG).exists():
        write_json(path, {key: value for key, value in read_json(path).items() if not is_local(key, value)})


def describe_for_foundry(bundle: Path, name: str, device: str, takes_prompts: bool) -> None:
    if plain.is_plain(bundle):
        return
    described: dict[str, object] = {"Name": re.sub(r"[^\w.-]+", "-", f"{name.split('/')[-1]}-{device}").lower()}
    if takes_prompts:
        prompt = "{Content}"
        if tokenizer.has_chat_template(bundle):
            import transformers

            turn = [{"role": "user", "content": prompt}]
            source_tokenizer = transformers.AutoTokenizer.from_pretrained(bundle)
            prompt = source_tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        described["PromptTemplate"] = {"assistant": "{Content}", "prompt": prompt}
    write_json(bundle / FOUNDRY, described)
