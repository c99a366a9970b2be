"""Compare the settings that an app reads from a bundle with the source's."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from olivepress.basics.checks import Check
from olivepress.bundle import genai_config

_LONGEST_SHOWN = 60


def settings_check(subjects: str, faults: Iterable[str]) -> Check:
    found = list(faults)
    return Check("settings", not found, "; ".join(found) or f"{subjects} agree with the source's")


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    """For each of the source's keys."""
    for key, wanted in theirs.items():
        got = ours.get(key)
        if isinstance(wanted, list) and isinstance(got, list) and len(got) == len(wanted) > _LONGEST_SHOWN // 4:
            place = next((index for index in range(len(got)) if got[index] != wanted[index]), None)
            if place is not None:
                yield f"{key}[{place}] is {_shown(got[place])}, and the source's is {_shown(wanted[place])}"
        elif got != wanted:
            yield f"{key} is {_shown(got)}, and the source's is {_shown(wanted)}"


def _shown(setting: Any) -> str:
    text = "missing" if setting is None else repr(setting)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def generator_faults(config: genai_config.Config, source_context: int | None) -> Iterator[str]:
    """In what a generator of GenAI gets by default. A shorter context than the source's does no harm."""
    context = config["model"]["context_length"]
    search = config.get("search", {})
    if source_context and context > source_context:
        yield f"context_length is {context}, and the source has {source_context} positions"
    if search.get("max_length", 0) > context:
        yield f"max_length is {search['max_length']}, above the context_length of {context}, so GenAI refuses it"
