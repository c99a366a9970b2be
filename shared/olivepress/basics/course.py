"""The time left in a job of several phases, from what each was expected to take and how the earlier ones went."""

import time
from collections.abc import Callable, Sequence

# A short first phase, which is mostly imports, says little about the pace.
_SECONDS_OF_DOUBT = 60


class Course:
    def __init__(self, phases: Sequence[tuple[str, float]], clock: Callable[[], float] = time.monotonic) -> None:
        """Each phase has a name and its expected seconds."""
        self.clock = clock
        self.waiting = list(phases)
        self.started = self.phase_started = clock()
        self.expected = 0.0
        """Of the present phase."""
        self.taken_so_far = self.expected_so_far = float(_SECONDS_OF_DOUBT)
        self.title = ""
        self.loop_ends = 0.0
        """When the innermost loop will end, at its own rate."""

    def begin(self, name: str) -> None:
        """Phases that it passes over had their results in the cache."""
        names = [waiting for waiting, _ in self.waiting]
        if name not in names:
            return
        if self.expected:
            self.taken_so_far += self.clock() - self.phase_started
            self.expected_so_far += self.expected
        self.expected = self.waiting[names.index(name)][1]
        del self.waiting[: names.index(name) + 1]
        self.phase_started = self.clock()

    def seconds_left(self) -> float:
        pace = self.taken_so_far / self.expected_so_far
        ends = max(self.phase_started + pace * self.expected, self.loop_ends, self.clock())
        return ends - self.clock() + pace * sum(seconds for _, seconds in self.waiting)

    def __str__(self) -> str:
        from tqdm import tqdm

        elapsed = self.clock() - self.started
        left = self.seconds_left()
        share = min(0.99, elapsed / (elapsed + left + 1e-9))
        return f"{share:4.0%} [{tqdm.format_interval(elapsed)}, {tqdm.format_interval(left)} left] {self.title}"
