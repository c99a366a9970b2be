"""Run trials in other processes or on a Dask cluster, and remember each answer so that a killed run can resume."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from olivepress.basics.errors import OlivepressError, UsageError, first_line
from olivepress.basics.files import atomic_file, files_in, flush_to_disk, key_of, read_json, write_text
from olivepress.basics.progress import track
from olivepress.runtime.sessions import default_threads

STATE_VERSION = 1
_MOST_WORKERS = 8
_IDLE_SECONDS = 30
# A worker holds the weights, the runtime's packed copy, and the outputs to compare with.
_MEMORY_PER_BYTE = 4
Trial = Callable[..., Any]
Questions = dict[str, dict[str, Any]]
Answers = Iterator[tuple[str, Any]]
"""Each with its question's key, in the order in which they finish."""
_opened: dict[tuple[Callable[[Path], Any], Path], Any] = {}


class Workers:
    """`folder` holds all that a trial needs. A trial is a function of that folder and of plain JSON values."""

    def __init__(self, folder: Path, state: Path | None, count: int | None, scheduler: str | None = None) -> None:
        self._folder = folder
        self._state = state
        self._scheduler = scheduler
        saved = read_json(state) if state and state.exists() else {}
        self._answers: dict[str, Any] = saved["answers"] if saved.get("format_version") == STATE_VERSION else {}
        self.resumed = len(self._answers)
        self.trials = 0
        size = sum(path.stat().st_size for path in files_in(folder).values())
        fitting = psutil.virtual_memory().available // (_MEMORY_PER_BYTE * size + 1)
        self.count = count or max(1, min(default_threads(), fitting, _MOST_WORKERS))
        self._closing = contextlib.ExitStack()
        self._pool: Any = None

    def close(self) -> None:
        self._closing.close()
        _opened.clear()

    def ask(self, trial: Trial, questions: Sequence[dict[str, Any]], title: str | None = None) -> list[Any]:
        keys = [key_of(trial.__name__, question) for question in questions]
        missing = {key: question for key, question in zip(keys, questions, strict=True) if key not in self._answers}
        run = self._on_cluster if self._scheduler else self._in_processes if self.count > 1 else self._here
        try:
            answers = run(trial, missing) if missing else iter(())
            for _ in track(list(missing), title) if title else missing:
                key, answer = next(answers)
                self._answers[key] = answer
                self.trials += 1
                self._save()
        except OlivepressError:
            raise
        except Exception as error:  # Whatever a worker died of.
            raise OlivepressError(f"A trial crashed: {type(error).__name__}: {first_line(error)}") from error
        return [self._answers[key] for key in keys]

    def _save(self) -> None:
        if self._state:
            with atomic_file(self._state) as new:
                write_text(new, json.dumps({"format_version": STATE_VERSION, "answers": self._answers}))
                flush_to_disk(new)

    def _here(self, trial: Trial, questions: Questions) -> Answers:
        return ((key, trial(self._folder, **question)) for key, question in questions.items())

    def _in_processes(self, trial: Trial, questions: Questions) -> Answers:
        import loky

        if self._pool is None:
            # The timeout also ends the workers of a parent that was killed.
            single = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
            self._pool = loky.ProcessPoolExecutor(self.count, timeout=_IDLE_SECONDS, env=single)
            self._closing.callback(self._pool.shutdown, kill_workers=True)
        futures = {self._pool.submit(trial, self._folder, **question): key for key, question in questions.items()}
        return ((futures[future], future.result()) for future in as_completed(futures))

    def _on_cluster(self, trial: Trial, questions: Questions) -> Answers:
        try:
            import distributed
        except ImportError:
            raise UsageError("--scheduler needs Dask. Install olivepress with the extra `dask`.") from None
        if self._pool is None:
            try:
                self._pool = distributed.Client(self._scheduler, timeout=10, set_as_default=False)
            except (OSError, ValueError) as error:
                raise OlivepressError(f"No Dask scheduler answers at {self._scheduler}: {first_line(error)}") from None
            self._closing.enter_context(self._pool)
            plugin = _folder_copy(distributed, self._folder)
            self._pool.register_plugin(plugin)
            self._closing.callback(self._pool.unregister_worker_plugin, plugin.name)
            self._copy_name = plugin.name
        submit = partial(self._pool.submit, _remotely, trial, self._copy_name, pure=False)
        futures = {submit(question): key for key, question in questions.items()}
        finished = distributed.as_completed(futures, loop=self._pool.loop)
        return ((futures[future], future.result()) for future in finished)


def _folder_copy(distributed: Any, folder: Path) -> Any:
    """Workers need share no disk with us, and one that joins later gets the files too."""

    class FolderCopy(distributed.WorkerPlugin):
        name = f"olivepress-{os.urandom(8).hex()}"

        def __init__(self, files: dict[str, bytes]) -> None:
            self.files = files

        def setup(self, worker: Any) -> None:
            for name, content in self.files.items():
                path = Path(worker.local_directory, self.name, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

        def teardown(self, worker: Any) -> None:
            _forget(Path(worker.local_directory, self.name))

    return FolderCopy({name: path.read_bytes() for name, path in files_in(folder).items()})


def _forget(folder: Path) -> None:
    for key in [key for key in _opened if key[1] == folder]:
        del _opened[key]
    shutil.rmtree(folder, ignore_errors=True)


def _remotely(trial: Trial, copy_name: str, question: dict[str, Any]) -> Any:
    import distributed

    return trial(Path(distributed.get_worker().local_directory, copy_name), **question)


def opened(load: Callable[[Path], Any], folder: Path) -> Any:
    """What a worker keeps between its trials."""
    if (load, folder) not in _opened:
        _opened[load, folder] = load(folder)
    return _opened[load, folder]
