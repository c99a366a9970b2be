"""Transcribe audio files with a bundle."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError, nearest
from olivepress.basics.ownership import write_output
from olivepress.basics.progress import logged, say
from olivepress.commands.bundles import found_bundle
from olivepress.tasks.speech import Speech
from olivepress.tasks.speech.transcriber import FORMATS, Transcriber, Transcript, as_timed_text


def transcripts(
    bundle: str | Path,
    *audio: str | Path,
    language: str | None = None,
    translate: bool = False,
    timestamps: bool = False,
    batch_size: int | None = None,
    provider: str | None = None,
    threads: int | None = None,
    context: str | None = None,
    recipe: str | Path | None = None,
) -> Iterator[Transcript]:
    """Yields each file's transcript as it is finished, in the order given."""
    if batch_size is not None and batch_size < 1:
        raise UsageError("batch_size must be at least 1.")
    with found_bundle(bundle, provider, recipe) as (folder, family), logged("run"):
        if not isinstance(family.task, Speech):
            raise UsageError(f"{bundle} is no speech model, so it takes no audio.")
        model = family.open(folder, provider, threads, context=context, batch_size=batch_size)
    transcriber = Transcriber(model, translate, timestamps, batch_size)
    return transcriber.transcribe(list(map(Path, audio)), [language] * len(audio))


def transcribe(bundle: str | Path, audio: str | Path, **options: Any) -> Transcript:
    """One file. Takes the options of `transcripts`."""
    (transcript,) = transcripts(bundle, audio, **options)
    return transcript


def write_transcripts(
    bundle: str | Path,
    audio: Sequence[str | Path],
    format: str = "text",
    output_dir: str | Path | None = None,
    timestamps: bool = False,
    **options: Any,
) -> Iterator[str]:
    """Yields the text to show for each file: its transcript, or with `output_dir` the file that was written."""
    if format not in FORMATS:
        raise UsageError(f"Unknown format {format!r}. {nearest(format, FORMATS)}")
    is_subtitles = format in ("srt", "vtt")
    if is_subtitles and len(audio) > 1 and output_dir is None:
        raise UsageError("Subtitles are one file for each recording. Give --output-dir.")
    render = as_timed_text if timestamps and format == "text" else FORMATS[format]
    targets = [] if output_dir is None else _targets(audio, Path(output_dir), "txt" if format == "text" else format)
    for index, transcript in enumerate(transcripts(bundle, *audio, timestamps=timestamps or is_subtitles, **options)):
        text = render(transcript)
        if format != "json" and transcript.language and not options.get("language"):
            say(f"{transcript.audio}: language {transcript.language}")
        if targets:
            write_output(targets[index], text)
            yield f"{targets[index]}\n"
        elif format == "text" and len(audio) > 1:
            yield "".join(f"{transcript.audio}: {line}" for line in text.splitlines(keepends=True))
        else:
            yield text


def _targets(audio: Sequence[str | Path], folder: Path, suffix: str) -> list[Path]:
    """A transcript that is there may have been corrected by hand, so none is replaced."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--output-dir {folder} is a file, not a folder.")
    targets = [folder / f"{Path(path).stem}.{suffix}" for path in audio]
    sources: dict[str, str | Path] = {}
    for path, target in zip(audio, targets, strict=True):
        if target.exists():
            raise UsageError(f"{target} exists. Move it, or choose another --output-dir.")
        if (name := target.name.lower()) in sources:
            raise UsageError(f"{sources[name]} and {path} would both be written to {target}.")
        sources[name] = path
    return targets
