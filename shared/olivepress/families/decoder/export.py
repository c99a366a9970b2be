"""Export a decoder in float32 with the first exporter whose result matches PyTorch."""

import functools
import inspect
import logging
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from olivepress.basics import cache
from olivepress.basics.checks import Check, require
from olivepress.basics.devices import CPU, Device
from olivepress.basics.errors import OlivepressError, first_line
from olivepress.basics.files import empty_folder, key_of, raise_if_disk_is_full, read_json
from olivepress.basics.progress import doing
from olivepress.basics.source import local_revision, safetensors_files, weight_files
from olivepress.basics.toolchain import toolchain_key
from olivepress.bundle import contents, genai_config, tokenizer
from olivepress.checks import reference
from olivepress.checks.fidelity import parity_check
from olivepress.families.decoder import lengths, mixtures, text_only, widen
from olivepress.families.decoder.assemble import decoder_config
from olivepress.families.decoder.layer_rope import set_rope_by_layer
from olivepress.graph import halved, io
from olivepress.runtime import providers
from olivepress.tasks.text.logits import LONG_PROMPT, Expectations, distance, export_checks, record_logits
from olivepress.tasks.text.model import TextModel
from olivepress.tasks.text.tokens import save_tokenizer

SHORT_POSITIONS = 16
_CONTEXT_IF_UNLIMITED = 4096
_EXPORTERS = ("genai_builder", "mobius")
_OWN_EXPORTER = "olivepress"


def require_decoder(checkpoint: Path) -> None:
    """Needs only the settings, so a model that cannot work is refused before its weights are downloaded."""
    config = read_json(checkpoint / "config.json")
    kind = config.get("model_type")
    classes = config.get("architectures") or []
    name = f"{classes[0]} (model type {kind!r})" if classes else f"The model type {kind!r}"
    if config.get("auto_map") and kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise OlivepressError(f"{name} needs the checkpoint's own code, which olivepress does not run.")
    is_causal = kind in text_only.MODEL_TYPES or all(
        class_name.endswith(("ForCausalLM", "LMHeadModel")) for class_name in classes
    )
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.get("is_encoder_decoder") or not is_causal:
        raise OlivepressError(f"{name} is not supported: this recipe builds decoder-only language models.")
    if quantization := config.get("quantization_config"):
        widen.require_readable(quantization)
    if not weight_files(checkpoint):
        settings = _settings_of(checkpoint)
        _with_first_exporter(settings, _EXPORTERS, partial(_rehearse, settings=settings))


def _rehearse(exporter: str, settings: Any) -> None:
    """What can be known of an export before the weights are downloaded."""
    if exporter == "mobius":
        import mobius

        if settings.model_type not in mobius.registry:
            raise OlivepressError("It does not know this model type.")
    elif exporter == "genai_builder":
        from onnxruntime_genai.models import builder

        # It has no list of its architectures, only a chain of comparisons.
        if settings.architectures and f'"{settings.architectures[0]}"' not in inspect.getsource(builder):
            raise OlivepressError("It does not know this architecture.")
    _prove_lengths(exporter, settings)


def export_decoder(
    checkpoint: Path, folder: Path, exporters: Sequence[str] = _EXPORTERS, halve: bool = False
) -> tuple[str, list[Check]]:
    """With `halve`, a deep model's exporter is proven on the first layers, and then writes them all in float16."""
    settings = _settings_of(checkpoint)
    few = lengths.first_layers(settings) if halve else None

    @functools.cache
    def expected(layers: int | None) -> Expectations:
        doing("Running the source model")
        return record_logits(checkpoint, window=SHORT_POSITIONS, layers=layers)

    def prove(exporter: str, layers: int | None) -> list[Check]:
        long_checks = _prove_lengths(exporter, settings)
        _export_with(exporter, checkpoint, folder, settings, layers)
        describe_tokens(checkpoint, folder, settings)
        return in_first_layers(prove_export(folder, expected(layers)), layers, settings.num_hidden_layers) + long_checks

    def export(exporter: str) -> tuple[str, list[Check]]:
        doing(f"Exporting with {exporter}")
        if not few or exporter == "mobius":
            return exporter, prove(exporter, None)
        key = key_of(local_revision(checkpoint), toolchain_key(), exporter)
        checks = cache.remembered("proof", key, partial(prove, exporter, few))
        doing(f"Exporting all layers with {exporter}")
        _export_with(exporter, checkpoint, folder, settings, halve=True)
        describe_tokens(checkpoint, folder, settings)
        return exporter, checks

    # What is wrong with the source itself is no exporter's fault.
    if few:
        reference.load_model(checkpoint, "auto")
    else:
        expected(None)
    return _with_first_exporter(settings, exporters, export, folder)


def in_first_layers(checks: list[Check], layers: int | None, depth: int) -> list[Check]:
    scope = f", in the first {layers} of {depth} layers and the head" if layers else ""
    return [replace(check, detail=check.detail + scope) for check in checks]


def _with_first_exporter[Result](
    settings: Any, exporters: Sequence[str], attempt: Callable[[str], Result], folder: Path | None = None
) -> Result:
    failures = []
    for exporter in [_OWN_EXPORTER] if settings.model_type in mixtures.MODEL_TYPES else exporters:
        try:
            return attempt(exporter)
        except Exception as error:  # Exporters signal what they cannot do with any kind of error.
            raise_if_disk_is_full(error, folder or Path(tempfile.gettempdir()))
            logging.getLogger(__name__).warning("%s failed", exporter, exc_info=True)
            reason = str(error).replace("\n", "\n  ") if isinstance(error, OlivepressError) else first_line(error)
            if settings.name_or_path:
                reason = reason.replace(settings.name_or_path, settings.model_type)
            failures.append(f"\n  {exporter}: {reason[:400]}")
    raise OlivepressError(f"No exporter handles the {settings.model_type} architecture correctly:{''.join(failures)}")


def _settings_of(checkpoint: Path) -> Any:
    return reference.load_config(checkpoint).get_text_config()


def _export_with(
    exporter: str, checkpoint: Path, folder: Path, settings: Any, layers: int | None = None, halve: bool = False
) -> None:
    if exporter == "genai_builder":
        export_with_genai_builder(checkpoint, empty_folder(folder), layers, halve)
    elif exporter == _OWN_EXPORTER:
        mixtures.export_mixture(checkpoint, empty_folder(folder), layers, halve)
    else:
        context = getattr(settings, "max_position_embeddings", _CONTEXT_IF_UNLIMITED)
        export_with_mobius(checkpoint, empty_folder(folder), context)
        set_rope_by_layer(folder / io.GRAPH_FILE, settings)
    lengths.set_windows(folder / io.GRAPH_FILE, settings, layers)


def _prove_lengths(exporter: str, settings: Any) -> list[Check]:
    """On a miniature, for the lengths that the long prompt does not pass by far."""
    turning_points = lengths.turning_points(settings)
    if max(turning_points.values(), default=0) <= LONG_PROMPT // 2:
        return []
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        export = Path(scratch, "export")
        miniature, passage = lengths.save_miniature(settings, source)
        _export_with(exporter, source, export, miniature)
        tokenizer.save(reference.load_tokenizer(source), export)
        model = TextModel(export, providers.load_on(export, CPU, None))
        gap = distance(model, [passage], "Checking long positions")
        check = parity_check(f"export parity past {' and '.join(turning_points)}, in miniature", gap, model.provider)
        del model  # Windows deletes no file that is mapped.
    require([check], "The export")
    return [check]


def prove_export(folder: Path, expected: Expectations) -> list[Check]:
    # Unpacked weights stay on disk, so that the float32 model need not fit in memory.
    loaded = providers.load_on(folder, CPU, None, **{"session.disable_prepacking": "1"})
    checks = export_checks(TextModel(folder, loaded), expected)
    require(checks, "The export")
    return checks


def adopt_decoder(graph: Path, checkpoint: Path, folder: Path, device: Device) -> list[Check]:
    """ModelBuilder leaves settings beside its graph, and OnnxConversion none. Only float32 can be proven here."""
    model = io.load(graph)
    io.save(model, folder / io.GRAPH_FILE)
    settings = _settings_of(checkpoint)
    checks = []
    if graph.with_name(genai_config.FILE).exists():
        checks = _prove_lengths("genai_builder", settings)
        lengths.set_windows(folder / io.GRAPH_FILE, settings)
        config = genai_config.read(graph.parent)
    else:
        config = decoder_config(settings, "decoder")
        config["search"]["past_present_share_buffer"] = False
    given_search = dict(config["search"])
    config["model"]["decoder"]["filename"] = io.GRAPH_FILE
    genai_config.write(folder, config)
    describe_tokens(checkpoint, folder, settings)
    config = genai_config.read(folder)
    config["search"] |= given_search
    # The builder's default is the whole context, whose cache no phone holds.
    is_chosen = given_search.get("max_length", math.inf) < config["model"]["context_length"]
    genai_config.fit_decoder(config, model.graph, device, given_search["max_length"] if is_chosen else None)
    genai_config.write(folder, config)
    if not contents.is_float32(folder):
        return checks
    return prove_export(folder, record_logits(checkpoint, window=SHORT_POSITIONS)) + checks


def describe_tokens(checkpoint: Path, folder: Path, settings: Any) -> None:
    source = reference.load_tokenizer(checkpoint)
    save_tokenizer(source, folder)
    config = genai_config.read(folder)
    generation = checkpoint / "generation_config.json"
    bos = getattr(settings, "bos_token_id", None) if source.bos_token_id is None else source.bos_token_id
    genai_config.set_token_ids(config, bos, reference.stop_ids(checkpoint, source), source.pad_token_id)
    genai_config.set_sampling(config, read_json(generation) if generation.exists() else {})
    genai_config.write(folder, config)


def export_with_genai_builder(checkpoint: Path, folder: Path, layers: int | None = None, halve: bool = False) -> None:
    """Olive's ModelBuilder pass fails on current GenAI, so the builder is called directly."""
    from onnxruntime_genai.models import builder

    with tempfile.TemporaryDirectory() as scratch:
        arguments = (str(checkpoint), str(checkpoint), str(folder), "fp32", "cpu", os.path.join(scratch, "cache"))
        # A window-sized cache is not available on WebGPU, and one export serves every device.
        given = ["hf_token=false", "windowed_kv_cache=false", "exclude_mtp=true"]
        options = builder.parse_extra_options(*arguments, given + [f"num_hidden_layers={layers}"] * bool(layers))
        _spell_rope_for_builder(options["hf_details"]["hf_config"])
        with _norms_in_float32(), _local_rope_unscaled(builder.Gemma3Model), _saved_halved(halve):
            builder.create_model(*arguments, **options)


def _saved_halved(halve: bool) -> AbstractContextManager[Any]:
    save = ir.save

    def halve_and_save(model: ir.Model, *arguments: Any, **options: Any) -> None:
        halved.halve(model.graph)
        save(model, *arguments, **options)

    return mock.patch.object(ir, "save", halve_and_save if halve else save)


def _local_rope_unscaled(gemma3: Any) -> AbstractContextManager[Any]:
    """Gemma 3 of 4B and up scales RoPE in its global layers alone. The builder scales its second, local table too."""
    make_table = gemma3.make_rotary_embedding_caches_from_scratch

    def make_and_reset(self: Any) -> Any:
        table = make_table(self)
        self.rope_attrs["rescale_factors"] = 1
        return table

    return mock.patch.object(gemma3, "make_rotary_embedding_caches_from_scratch", make_and_reset)


def _norms_in_float32() -> AbstractContextManager[Any]:
    """The builder adds 1 to Gemma's norm weights in the checkpoint's own type, and bfloat16 rounds the sum."""
    load = transformers.AutoModelForCausalLM.from_pretrained

    def load_widened(*arguments: Any, **options: Any) -> Any:
        if layers := options.pop("num_hidden_layers", None):
            options["config"] = reference.load_config(arguments[0], layers)
        model = load(*arguments, **options)
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.data = weight.data.float()
        return model

    return mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", load_widened)


def _spell_rope_for_builder(config: Any) -> None:
    """It expects the settings of LongRoPE and Gemma 3 as they were before transformers 5."""
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        config.rope_parameters["type"] = "longrope"
    if config.model_type == "gemma3_text":
        nested = config.rope_parameters
        config.rope_local_base_freq = nested["sliding_attention"]["rope_theta"]
        config.rope_parameters = nested["full_attention"]


def export_with_mobius(checkpoint: Path, folder: Path, context_length: int) -> None:
    """Olive's MobiusBuilder pass fails on a local folder, so mobius is called directly."""
    import mobius
    from mobius.integrations.ort_genai import write_ort_genai_config

    with cache.scratch_folder() as scratch:
        if not safetensors_files(checkpoint):
            reference.load_model(checkpoint, "auto").save_pretrained(scratch)
        # mobius refuses symbolic links, which is what the Hub's cache is made of.
        weights = list(map(str, safetensors_files(checkpoint) or safetensors_files(scratch)))
        with mock.patch("mobius._weight_loading._local_weight_paths", return_value=weights):
            package = mobius.build(str(checkpoint), dtype="f32", execution_provider="cpu")
        package.save(str(folder), progress_bar=False)
    write_ort_genai_config(package, str(folder), local_config_dir=str(checkpoint))
    config = genai_config.read(folder)
    # mobius names model types that GenAI lacks or runs differently, and claims 4096 positions for shorter models.
    config["model"].update(type="decoder", context_length=context_length)
    genai_config.write(folder, config)
