"""What differs between text, speech and vision-language bundles, from the first check to the last."""

from collections.abc import Callable
from pathlib import Path

from olivepress.basics.checks import Verdict
from olivepress.basics.devices import Device
from olivepress.basics.errors import UsageError
from olivepress.basics.files import copy_plain
from olivepress.bundle import contents, genai_config, vision_files
from olivepress.graph import io
from olivepress.methods.image.verify import verify_image
from olivepress.methods.seq2seq.verify import verify_seq2seq
from olivepress.methods.speech.verify import verify_speech
from olivepress.methods.verify_text import verify_text
from olivepress.methods.vision.verify import verify_vision
from olivepress.workflow import export_ministral
from olivepress.workflow.plan import Plan, Task

VERIFIERS: dict[Task, Callable[..., Verdict]] = {
    "text": verify_text,
    "speech": verify_speech,
    "vision": verify_vision,
    "seq2seq": verify_seq2seq,
    "image": verify_image,
}


def gather(plan: Plan, folders: dict[str, Path], checkpoint: Path, bundle: Path) -> None:
    """Copy what the configs made into the bundle."""
    main = folders[plan.main.path.stem]
    if plan.task != "vision":
        contents.copy_needed(main, bundle)
        return
    for part in vision_files.PARTS:
        if part != "decoder" and part not in folders:
            raise UsageError(f"The recipe runs no {part}.json, which a vision-language bundle needs.")
        contents.copy_graph(folders.get(part, main), bundle / part)
    for name in contents.settings_files(main):
        copy_plain(main / name, bundle / name)
    vision_files.add_images(bundle, checkpoint)


def reconfigure(plan: Plan, device: Device, old: Path, checkpoint: Path, bundle: Path) -> None:
    """The graphs of a vision-language bundle, with every other file written afresh."""
    for part in vision_files.PARTS:
        contents.copy_graph(old / part, bundle / part)
    export_ministral.write_settings(checkpoint, bundle)
    config, graph = genai_config.read(bundle), io.load(bundle / "decoder" / io.GRAPH_FILE).graph
    wanted = next((step.get("max_length") for step in plan.main.passes_of_type("ConfigureGenAI")), None)
    genai_config.fit_decoder(config, graph, device, wanted)
    genai_config.write(bundle, config)
    vision_files.add_images(bundle, checkpoint)
