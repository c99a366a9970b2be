"""Failures that the user can act on. The command line prints these without a traceback."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import BaseModel


class OlivepressError(Exception):
    exit_status = 1


class UsageError(OlivepressError):
    """The request itself is wrong: an unknown name, a bad value, a flag that would do nothing."""

    exit_status = 2


class CheckFailed(OlivepressError):
    """A bundle or an export does not match its source."""


class DiskFull(OlivepressError):
    """Names the disk, so nothing further out blames another."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """A hint for a misspelt name."""
    choices = sorted(valid)
    close = difflib.get_close_matches(name.lower(), [choice.lower() for choice in choices], n=1)
    if close:
        return f"Did you mean {next(choice for choice in choices if choice.lower() == close[0])!r}?"
    return f"Valid names: {', '.join(choices) or 'none'}."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def validated[T: BaseModel](model: type[T], given: dict[str, Any], where: str = "") -> T:
    import pydantic

    try:
        return model(**given)
    except pydantic.ValidationError as error:
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        key = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if problem["type"] == "extra_forbidden":
            prefix = f"{where}: " if where else ""
            raise UsageError(f"{prefix}unknown key {key!r}. {nearest(key, model.model_fields)}") from None
        place = ("." if ": " in where else ": ").join(filter(None, (where, key)))
        raise UsageError(f"{place}: {message}." if place else f"{message}.") from None
