"""The outcome of comparing a bundle with its source."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from olivepress.basics.errors import CheckFailed


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    provider: str | None = None
    """The execution provider that really ran; None where no graph did."""

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}" + (f" [{self.provider}]" if self.provider else "")


@dataclass
class Verdict:
    checks: list[Check]
    figures: dict[str, Any] = field(default_factory=dict)
    replies: list[dict[str, str]] = field(default_factory=list)
    flips: list[dict[str, str]] = field(default_factory=list)
    """The questions that only one of bundle and source gets right."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def require(checks: Iterable[Check], subject: str) -> None:
    failed = [f"\n  {check}" for check in checks if not check.passed]
    if failed:
        raise CheckFailed(f"{subject} does not match its source:{''.join(failed)}")
