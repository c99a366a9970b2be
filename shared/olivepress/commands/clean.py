"""Empty the cache."""

from olivepress.basics import cache


def clean() -> float:
    """Delete cached exports and statistics, except those that a running command uses. Returns the MB freed."""
    return cache.remove_unused(days=0) / 1e6
