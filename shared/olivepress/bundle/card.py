"""README.md, the model card, for one bundle or for a repository with one bundle for each device."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olivepress.basics.files import read_text
from olivepress.basics.licences import is_licence_file
from olivepress.bundle import plain
from olivepress.bundle.manifest import Manifest

if TYPE_CHECKING:
    from olivepress.interfaces.family import Family

FILE = "README.md"
_FIRST_FIGURES = {"megabytes": "Size in MB", "peak_megabytes": "Peak memory in MB", "kl": "KL from the source"}
_LAST_FIGURES = {"provider": "Measured on", "threads": "Threads"}


def _text(value: Any) -> str:
    """Stays text, whatever Markdown or HTML it holds."""
    return re.sub(r"([\\`*\[\]<>|&#!~]|\b_|_\b)", r"\\\1", " ".join(str(value).split()))


def usage(family: Family) -> str:
    """The usage.py beside the family's class or one that it derives from, or else beside its task's."""
    classes = (kind for part in (family, family.task) for kind in type(part).__mro__ if kind is not object)
    paths = (Path(inspect.getfile(kind)).with_name("usage.py") for kind in classes)
    return read_text(next(path for path in paths if path.is_file()))


def render(bundle: Path, bundles: Mapping[str, Manifest], family: Family) -> str:
    """`bundles` are by their folder as seen from the card, and are all of the family and source of `bundle`."""
    import jinja2
    from huggingface_hub import ModelCardData

    first_folder, first = next(iter(bundles.items()))
    is_genai = not plain.is_plain(bundle)
    runtime = "onnxruntime-genai" if is_genai else "onnxruntime"
    licence = {key: value for key, value in first.source.items() if key.startswith("license")}
    metadata: dict[str, Any] = dict(licence)
    if not first.source["revision"].startswith("local-"):
        metadata |= {"base_model": first.source["model"], "base_model_relation": "quantized"}
    metadata |= {"pipeline_tag": family.task.pipeline_tag, "tags": ["onnx", "olivepress"]}
    names = first.files or sorted(path.name for path in bundle.iterdir())
    titles = {**_FIRST_FIGURES, **family.task.figure_titles, **_LAST_FIGURES}
    runtimes = (runtime, "onnxruntime", f"{runtime}-cuda", "onnxruntime-gpu")
    packages = (package for manifest in bundles.values() for package in manifest.packages.items())
    rows = [
        (title, [manifest.figures.get(key, "") for manifest in bundles.values()])
        for key, title in titles.items()
        if key in first.figures
    ]
    loader = jinja2.PackageLoader(__package__, "pages")
    pages = jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    pages.filters |= {"text": _text, "code": lambda value: re.sub(r"[^\w.-]", "", value)}
    return pages.get_template("card.md.jinja").render(
        metadata=ModelCardData(library_name=runtime if is_genai else "onnx", **metadata).to_yaml(),
        model=first.source["model"],
        revision=first.source["revision"],
        source=first.source,
        licence=licence,
        licence_files=[f"{first_folder}/{name}".lstrip("/") for name in names if is_licence_file(name)],
        bundles=bundles,
        rows=rows,
        versions=sorted({f"{name} {version}" for name, version in packages if name in runtimes}),
        is_genai=is_genai,
        has_webgpu=any(manifest.device == "webgpu" for manifest in bundles.values()),
        usage=usage(family).replace('= "."', f'= "{first_folder or "."}"', 1),
        family=family,
    )
