"""Whisper beside its peers: in stock GenAI a clip at a time, and as whole commands.

The faster-whisper rows need `pip install faster-whisper soundfile`.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import peers
from tabulate import tabulate

import olivepress
from olivepress.basics.devices import CPU
from olivepress.basics.progress import logged, track
from olivepress.basics.source import find_source
from olivepress.bundle import contents
from olivepress.runtime import providers
from olivepress.tasks.speech import audio
from olivepress.tasks.speech.proof import Scorer
from olivepress.tasks.speech.samples import HELD_OUT, read_clips

WORK = Path(__file__).parent / "work"
PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
Runner = Callable[[], list[str]]


def in_genai(bundle: Path, paths: Sequence[str], threads: int) -> Runner:
    """What an app does, with nothing of ours."""
    import onnxruntime_genai as og

    model = providers.load_on(bundle, CPU, threads)
    processor = model.create_multimodal_processor()

    def transcribe(path: str) -> str:
        generator = og.Generator(model, og.GeneratorParams(model))
        generator.set_inputs(processor([PROMPT], audios=og.Audios.open(path)))
        while not generator.is_done():
            generator.generate_next_token()
        return processor.decode(generator.get_sequence(0)[4:])

    return lambda: list(map(transcribe, paths))


def as_command(*arguments: object) -> list[str]:
    output = subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line)["text"] for line in output.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument(
        "--clips", type=Path, default=HELD_OUT, help='JSON Lines of {"audio", "text"}: English, to 30 s'
    )
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name holds one of these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=providers.default_threads())
    options = parser.parse_args()

    checkpoint, work = find_source(options.model).fetch(), WORK / Path(options.model).name
    ours, fp32, recipes, converted = (work / name for name in ("olivepress", "fp32", "olive-recipes", "ctranslate2"))
    has_peer = importlib.util.find_spec("faster_whisper") is not None
    makers = {
        ours: partial(olivepress.build, "whisper", "cpu", options.model),
        fp32: partial(peers.stock_whisper, checkpoint),
        recipes: partial(peers.olive_recipes_whisper, fp32),
        **({converted: partial(peers.ctranslate2_whisper, checkpoint)} if has_peer else {}),
    }
    with logged("benchmark"):
        for folder, make in makers.items():
            if not folder.exists():
                make(folder)

    clips = read_clips(options.clips)
    files = [clip.audio for clip in clips]
    seconds = sum(window.seconds for path in files for window in audio.windows(path))
    if options.clips == HELD_OUT:
        files = [as_wav(path, work) for path in files]
    rows = {f"GenAI, {b.name}": (b, in_genai(b, list(map(str, files)), options.threads)) for b in (ours, recipes, fp32)}
    flags = ("--threads", options.threads, "--audio", *files)
    run = partial(as_command, "-m", "olivepress", "run", ours, "--json", "--language", "en", *flags)
    rows |= {"olivepress run": (ours, run), "olivepress run --batch-size 1": (ours, partial(run, "--batch-size", 1))}
    if has_peer:
        peer = partial(as_command, Path(__file__).with_name("faster_whisper_run.py"), converted, *flags)
        rows |= {
            "faster-whisper": (converted, peer),
            "faster-whisper, batched": (converted, partial(peer, "--batch-size", 8)),
        }
    rows = {name: row for name, row in rows.items() if any(part in name for part in options.only)}

    times, texts = {name: [] for name in rows}, {}
    for name in track(list(rows) * options.rounds, "Timing in turns"):
        start, texts[name] = time.perf_counter(), rows[name][1]()
        times[name].append(time.perf_counter() - start)
    score = partial(Scorer(checkpoint).rates, [clip.text for clip in clips], languages=["en"] * len(clips))
    table = [
        {
            "": name,
            "MB": (folder / "model.bin").stat().st_size / 1e6 if folder == converted else contents.megabytes(folder),
            "WER %": 100 * score(texts[name])[0],
            "audio s/s": seconds / statistics.median(times[name]),
        }
        for name, (folder, _) in rows.items()
    ]
    print(tabulate(table, "keys", "github", floatfmt=".2f"))


def as_wav(path: Path, folder: Path) -> Path:
    """GenAI does not read Opus."""
    from olivepress.families.whisper.model import wav_bytes

    (target := folder / f"{path.stem}.wav").write_bytes(wav_bytes(next(audio.windows(path)).samples))
    return target


if __name__ == "__main__":
    main()
