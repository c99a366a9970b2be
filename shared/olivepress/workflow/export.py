"""Export a decoder in float32 with the first exporter whose result matches PyTorch."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from olivepress.basics.checks import Check, require
from olivepress.basics.devices import CPU
from olivepress.basics.errors import OlivepressError, first_line
from olivepress.basics.files import empty_folder, raise_if_disk_is_full, read_json
from olivepress.basics.progress import say
from olivepress.bundle import genai_config, tokenizer
from olivepress.methods import fidelity, reference
from olivepress.methods.expectations import record_logits
from olivepress.runtime import providers
from olivepress.runtime.text import TextModel
from olivepress.workflow import upstream

Exporter = Literal["genai_builder", "mobius"]
SHORT_POSITIONS = 16
_CONTEXT_IF_UNLIMITED = 4096


def require_decoder(checkpoint: Path) -> None:
    """Needs only config.json, so a model that cannot work is refused before its weights are downloaded."""
    config = read_json(checkpoint / "config.json")
    kind, classes = config.get("model_type"), config.get("architectures") or []
    name = f"{classes[0]} (model type {kind!r})" if classes else f"The model type {kind!r}"
    if config.get("auto_map") and kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise OlivepressError(f"{name} needs the checkpoint's own code, which olivepress does not run.")
    is_causal = all(name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.get("is_encoder_decoder") or not is_causal:
        raise OlivepressError(f"{name} is not supported: this recipe builds decoder-only language models.")
    if config.get("quantization_config"):
        raise OlivepressError("This checkpoint is already quantized. Build from the float checkpoint it came from.")


def export_decoder(
    checkpoint: Path, folder: Path, exporters: Sequence[Exporter] = ("genai_builder", "mobius")
) -> tuple[Exporter, list[Check]]:
    say("Running the source model")
    expected = record_logits(checkpoint, window=SHORT_POSITIONS)
    settings = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    failures = []
    for exporter in exporters:
        say(f"Exporting with {exporter}")
        try:
            if exporter == "genai_builder":
                upstream.export_with_genai_builder(checkpoint, empty_folder(folder))
            else:
                context = getattr(settings, "max_position_embeddings", _CONTEXT_IF_UNLIMITED)
                upstream.export_with_mobius(checkpoint, empty_folder(folder), context)
            describe_tokens(checkpoint, folder, settings)
            # Unpacked weights stay on disk, so that the float32 model need not fit in memory.
            loaded = providers.load_on(folder, CPU, None, **{"session.disable_prepacking": "1"})
            checks = fidelity.export_checks(TextModel(folder, loaded), expected)
            require(checks, "the export")
        except Exception as error:  # Exporters signal what they cannot do with any kind of error.
            raise_if_disk_is_full(error, folder)
            logging.getLogger(__name__).warning("%s failed", exporter, exc_info=True)
            reason = str(error).replace("\n", "\n  ") if isinstance(error, OlivepressError) else first_line(error)
            failures.append(f"\n  {exporter}: {reason.replace(str(checkpoint), settings.model_type)[:400]}")
        else:
            return exporter, checks
    raise OlivepressError(f"No exporter handles the {settings.model_type} architecture correctly:{''.join(failures)}")


def describe_tokens(checkpoint: Path, folder: Path, settings: Any) -> None:
    source = reference.load_tokenizer(checkpoint)
    tokenizer.save(source, folder)
    config, generation = genai_config.read(folder), checkpoint / "generation_config.json"
    bos = getattr(settings, "bos_token_id", None) if source.bos_token_id is None else source.bos_token_id
    genai_config.set_token_ids(config, bos, reference.stop_ids(checkpoint, source), source.pad_token_id)
    genai_config.set_sampling(config, read_json(generation) if generation.exists() else {})
    genai_config.write(folder, config)
