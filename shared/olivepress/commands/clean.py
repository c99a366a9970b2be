"""Empty the cache."""

from olivepress.basics.files import files_in


def clean() -> float:
    """Delete cached exports and statistics, except those of a running build. Returns the MB freed."""
    from olivepress.workflow import runner

    sizes = {work: sum(path.stat().st_size for path in files_in(work).values()) for work in runner.work_folders()}
    return sum(size for work, size in sizes.items() if runner.remove_if_idle(work)) / 1e6
