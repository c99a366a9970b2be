"""An image classifier that is no checkpoint, but an ONNX file or a PyTorch module, made to look like one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from olivepress.basics import cache
from olivepress.basics.errors import OlivepressError, UsageError, first_line
from olivepress.basics.files import copy_plain, files_in, key_of, read_json, remembered_digest, write_json
from olivepress.basics.source import GIVEN_GRAPH, Source
from olivepress.basics.toolchain import toolchain_key

_CONFIG = "config.json"
_PROCESSOR = "preprocessor_config.json"
_PARITY = 1e-3


@dataclass(frozen=True)
class _Given(Source):
    convert: Callable[[Path], None] | None = None
    home: Path = Path()
    """Where its settings are, if it has any."""

    def describe(self) -> Path:
        return cache.made_once("given", key_of(self.revision, toolchain_key()), self._write)

    def _write(self, folder: Path) -> None:
        assert self.convert is not None
        self.convert(folder / GIVEN_GRAPH)
        config = read_json(self.home / _CONFIG) if (self.home / _CONFIG).exists() else {}
        kept = {key: config[key] for key in ("id2label", "label_names") if key in config}
        write_json(folder / _CONFIG, {"architectures": ["OnnxForImageClassification"], **kept})
        if (self.home / _PROCESSOR).exists():
            copy_plain(self.home / _PROCESSOR, folder / _PROCESSOR)

    def has_changed(self) -> bool:
        """It was converted once, and is not read again."""
        return False

    def fetch(self) -> Path:
        return self.describe()


def given_source(model: str | dict[str, Any]) -> Source | None:
    """For an ONNX file, or a config's PyTorchModel with absolute paths."""
    if isinstance(model, dict):
        named = [Path(model[key]) for key in ("model_script", "model_path") if model.get(key)]
        missing = [path for path in named if not path.exists()]
        if missing or not named:
            raise UsageError(f"input_model: {missing[0] if missing else 'model_script'} is missing.")
        folders = [Path(model[key]) for key in ("script_dir", "model_path") if model.get(key)]
        inner = [file for folder in folders if folder.is_dir() for file in files_in(folder).values()]
        return _given(named[0], [*named, *named[0].parent.glob("*.py"), *inner], partial(_export_module, model), model)
    path = Path(model).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        return None
    if not path.is_file():
        raise UsageError(f"There is no graph {path}.")
    from olivepress.graph import io
    from olivepress.graph.tree import load_with_files

    loaded, files = load_with_files(path)
    return _given(path, files, partial(io.save_as_it_is, loaded))


def _given(main: Path, files: list[Path], convert: Callable[[Path], None], *settings: Any) -> Source:
    paths = sorted({*files, main.parent / _CONFIG, main.parent / _PROCESSOR})
    digests = [remembered_digest(path) for path in paths if path.is_file() and path.suffix != ".pyc"]
    return _Given(main.name, f"local-{key_of(digests, settings)}", main.resolve(), convert, main.parent)


def _export_module(described: dict[str, Any], path: Path) -> None:
    import torch

    from olivepress.families.cnn.export import trace_module
    from olivepress.graph import io
    from olivepress.runtime.sessions import Session
    from olivepress.workflow import upstream

    try:
        settings = {key: value for key, value in described.items() if key != "type"}
        handler = upstream.import_olive().model.PyTorchModelHandler(**settings)
        module = handler.load_model().eval()
        shapes = (handler.io_config or {}).get("input_shapes")
    except Exception as error:  # The user's own code runs here.
        raise OlivepressError(f"The PyTorchModel does not load: {type(error).__name__}: {first_line(error)}") from error
    if not shapes:
        raise UsageError(
            'input_model: a PyTorchModel needs "io_config" with "input_shapes", such as [[1, 3, 224, 224]].'
        )
    io.save(trace_module(module, shapes[0]), path)
    pixels = torch.randn(shapes[0], generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        want = module(pixels)
    got = next(iter(Session(path).run({"pixel_values": pixels.numpy()}).values()))
    if not isinstance(want, torch.Tensor) or not (want - torch.tensor(got)).abs().max() <= _PARITY * want.abs().max():
        raise OlivepressError("The module must return one tensor, and its export must match it. This one does not.")
