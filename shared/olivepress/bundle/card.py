"""README.md, the model card, for one bundle or for a repository with one bundle for each device."""

import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from olivepress.basics.licences import is_licence_file
from olivepress.bundle import genai_config, plain
from olivepress.bundle.manifest import Manifest

FILE = "README.md"
# The Hub's pipeline tag, what the checks ran on, and what the measurement of memory does.
_TASKS = {
    "text": ("text-generation", "prose, code and chat", "writes a reply"),
    "vision": ("image-text-to-text", "prose, code and chat", "writes a reply to text"),
    "speech": ("automatic-speech-recognition", "clips of synthetic speech", "transcribes a clip"),
    "seq2seq": ("text-generation", "prompts", "writes a reply"),
    "image": ("image-classification", "drawn pictures", "classifies a picture"),
}
_FIGURES = {
    "megabytes": "Size in MB",
    "peak_megabytes": "Peak memory in MB",
    "kl": "KL from the source",
    "same_top_token": "Same top token",
    "top1_agreement": "Same top class",
    "wer": "Word error rate",
    "source_wer": "The source's word error rate",
    "prefill_tokens_per_second": "Prompt tokens a second",
    "decode_tokens_per_second": "New tokens a second",
    "audio_seconds_per_second": "Seconds of audio a second",
    "images_per_second": "Images a second",
    "provider": "Measured on",
    "threads": "Threads",
}


def _text(value: Any) -> str:
    """Stays text, whatever Markdown or HTML it holds."""
    return re.sub(r"([\\`*\[\]<>|&#!~]|\b_|_\b)", r"\\\1", " ".join(str(value).split()))


def usage(bundle: Path) -> str:
    kind: str = plain.task_of(bundle)
    if kind == "speech":
        kind = "qwen3_asr" if genai_config.model_type(bundle) == genai_config.QWEN3_ASR else "whisper"
    return resources.files(__package__).joinpath(f"usage/{kind}.py").read_text(encoding="utf-8")


def render(bundle: Path, bundles: Mapping[str, Manifest]) -> str:
    """`bundles` are by their folder as seen from the card, and are all of the kind and source of `bundle`."""
    import jinja2
    from huggingface_hub import ModelCardData

    (first, made), is_genai, (tag, inputs, job) = (
        next(iter(bundles.items())),
        not plain.is_plain(bundle),
        _TASKS[plain.task_of(bundle)],
    )
    is_on_hub, runtime = (
        not made.source["revision"].startswith("local-"),
        "onnxruntime-genai" if is_genai else "onnxruntime",
    )
    lineage = {"base_model": made.source["model"], "base_model_relation": "quantized"} if is_on_hub else {}
    licence = {key: own for key, own in made.source.items() if key.startswith("license")}
    settings: dict[str, Any] = {**licence, **lineage, "pipeline_tag": tag, "tags": ["onnx", "olivepress"]}
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"), undefined=jinja2.StrictUndefined, keep_trailing_newline=True
    )
    pages.filters |= {"text": _text, "code": lambda value: re.sub(r"[^\w.-]", "", value)}
    return pages.get_template("card.md.jinja").render(
        metadata=ModelCardData(library_name=runtime if is_genai else "onnx", **settings).to_yaml(),
        model=made.source["model"],
        revision=made.source["revision"],
        licence=licence,
        licence_files=[
            f"{first}/{name}".lstrip("/")
            for name in made.files or sorted(p.name for p in bundle.iterdir())
            if is_licence_file(name)
        ],
        bundles=bundles,
        rows=[
            (title, [own.figures.get(key, "") for own in bundles.values()])
            for key, title in _FIGURES.items()
            if key in made.figures
        ],
        versions=sorted(
            {
                f"{name} {version}"
                for own in bundles.values()
                for name, version in own.packages.items()
                if name in (runtime, "onnxruntime", f"{runtime}-cuda", "onnxruntime-gpu")
            }
        ),
        is_genai=is_genai,
        is_borrowed=is_genai and genai_config.model_type(bundle) == genai_config.QWEN3_ASR,
        has_webgpu=any(own.device == "webgpu" for own in bundles.values()),
        usage=usage(bundle).replace('= "."', f'= "{first or "."}"', 1),
        inputs=inputs,
        job=job,
    )
