"""Peak memory and time of a build: as samples grow, and for a random-weight model of 4 billion parameters."""

import argparse
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import transformers

from olivepress.basics.files import read_json, write_json
from olivepress.recipes import load_recipe

WORK = Path(__file__).parent / "work" / "memory"
# The layers of Qwen3-4B. The short context keeps the checks quick.
LARGE = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 128,
}


def save_random(model: transformers.PreTrainedModel, folder: Path) -> None:
    """Cutting every matrix out of one pool of noise is many times quicker than drawing them all."""
    model.to_empty(device="cpu").tie_weights()
    noise = (0.01 * torch.randn(max(map(torch.numel, model.parameters())) + 1000)).bfloat16()
    for at, weight in enumerate(model.parameters()):
        weight.data.copy_(noise[at : at + weight.numel()].view_as(weight) + (weight.ndim == 1))
    model.save_pretrained(folder)


def timed_build(*arguments: str | Path) -> None:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "olivepress", "build", *arguments], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"build: {time.perf_counter() - start:.0f} s, peak {peak:.1f} GB with mapped files")


def random_checkpoint(layers: int) -> Path:
    folder = WORK / f"random-{layers}"
    if not folder.exists():
        config = transformers.Qwen3Config(num_hidden_layers=layers, vocab_size=50257, tie_word_embeddings=True, **LARGE)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        save_random(model, folder)
        transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    return folder


def measure(model: str | Path, windows: int, flags: list[str]) -> None:
    recipe = shutil.copytree(load_recipe("llm").path, WORK / "recipe", dirs_exist_ok=True)
    config = read_json(recipe / "cpu_and_mobile/text.json")
    config["passes"]["quantize"] |= {"calibration_windows": windows} if windows else {"effort": "quick"}
    write_json(recipe / "cpu_and_mobile/text.json", config)
    command = [
        sys.executable,
        "-m",
        "olivepress",
        "build",
        recipe,
        "--model",
        model,
        "--output",
        WORK / "bundle",
        *flags,
    ]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as build:
        while build.poll() is None:
            # Mapped files do not count: the system drops their pages when it needs the room.
            memory = build.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.1)
    print(f"{windows} windows: exit {build.returncode}, {time.perf_counter() - start:.0f} s, peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `olivepress build`.")
    parser.add_argument("--layers", type=int, help="of a random model; 38 make 4 billion")
    parser.add_argument("--model", default="EleutherAI/pythia-70m", help="to build when --layers is not given")
    parser.add_argument("--windows", type=int, nargs="+", default=[8, 128], help="0 is --effort quick")
    options, rest = parser.parse_known_args()
    source = random_checkpoint(options.layers) if options.layers else options.model
    for count in options.windows:
        measure(source, count, rest)
