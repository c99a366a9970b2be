"""Progress on standard error, with everything that libraries print sent to a log file."""

import contextlib
import io
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from olivepress.basics.course import Course
from olivepress.basics.errors import OlivepressError, first_line
from olivepress.basics.files import cache_root, raise_if_disk_is_full

_BAR = "{desc}: {percentage:3.0f}% [{elapsed}, {remaining} left]"
_SECONDS_BETWEEN_LINES = 15
_SECONDS_BETWEEN_FRAMES = 0.5
_consoles: list[TextIO] = []
_courses: list[Course] = []
_writing = threading.RLock()


def _console() -> TextIO:
    return _consoles[-1] if _consoles else sys.stderr


def say(message: str) -> None:
    """A line that stays."""
    with _writing:
        if _courses and _console().isatty():
            _show("")
        print(message, file=_console(), flush=True)


def doing(title: str) -> None:
    """Name the present step."""
    if _courses:
        _courses[-1].title = title
    if not (_courses and _console().isatty()):
        say(title)


def begin(phase: str) -> None:
    if _courses:
        _courses[-1].begin(phase)


def _show(line: str) -> None:
    width = shutil.get_terminal_size().columns - 1
    print(f"\r{line[:width]:{width}}", end="\r", file=_console(), flush=True)


@contextlib.contextmanager
def following(course: Course) -> Iterator[None]:
    """One line for all the work in the block: a live one on a terminal, an occasional one elsewhere."""
    is_live = _console().isatty()
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(_SECONDS_BETWEEN_FRAMES if is_live else _SECONDS_BETWEEN_LINES):
            with _writing:
                (_show if is_live else say)(str(course))

    reporter = threading.Thread(target=report, daemon=True)
    _courses.append(course)
    reporter.start()
    try:
        yield
    finally:
        _courses.pop()
        ended.set()
        reporter.join()
        if is_live:
            _show("")


def track[T](items: Sequence[T], title: str) -> Iterator[T]:
    """Iterate with the time left on show, by itself or as part of the course that is followed."""
    from tqdm import tqdm

    if _console().isatty() and not _courses:
        yield from tqdm(items, desc=title, file=_console(), bar_format=_BAR, smoothing=0)
        return
    doing(title)
    start = shown = time.monotonic()
    for done, item in enumerate(items):
        now = time.monotonic()
        if _courses:
            # The first items, such as a long prompt, may be unlike the rest.
            is_steady = done > len(items) / 4
            _courses[-1].loop_ends = start + (now - start) * len(items) / done if is_steady else now
        elif now - shown > _SECONDS_BETWEEN_LINES:
            say(tqdm.format_meter(done, len(items), now - start, prefix=f"  {title}", bar_format=_BAR))
            shown = now
        yield item


@contextlib.contextmanager
def _noise_to(log: Path) -> Iterator[None]:
    """Redirect the file descriptors as well as the streams, because ONNX Runtime logs from C++."""
    log.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    with contextlib.ExitStack() as stack:
        console = _console()
        if console is sys.__stderr__:
            console = stack.enter_context(open(os.dup(2), "w", encoding=console.encoding, errors="replace"))
        sink = stack.enter_context(log.open("w", encoding="utf-8", buffering=1))
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        # Loggers keep the stream they first saw, so these must outlive the block. A buffer would outlive a full disk.
        for descriptor, redirect in ((1, contextlib.redirect_stdout), (2, contextlib.redirect_stderr)):
            raw = io.FileIO(descriptor, "w", closefd=False)
            stack.enter_context(redirect(io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)))
        _consoles.append(console)
        stack.callback(_consoles.pop)
        yield


@contextlib.contextmanager
def logged(name: str) -> Iterator[None]:
    """Send library output to a log in the cache, and turn any failure into one message."""
    log = cache_root() / "logs" / f"olivepress-{name}.log"
    try:
        with _noise_to(log):
            try:
                yield
            except Exception:
                with contextlib.suppress(OSError):
                    traceback.print_exc()
                raise
    except Exception as error:
        raise_if_disk_is_full(error, log.parent)
        if isinstance(error, OlivepressError):
            raise
        raise OlivepressError(f"{type(error).__name__}: {first_line(error)}\nThe full log is {log}") from error
