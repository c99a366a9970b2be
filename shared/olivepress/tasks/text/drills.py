"""Generated questions, for measuring accuracy without samples. Each shows a pattern twice, so any model can try."""

import random
import string
from collections.abc import Callable

from olivepress.tasks.text.questions import Question

_OF_EACH_KIND = 12
_NAMES = ("Ada", "Ben", "Chen", "Dana", "Emil", "Farah", "Gus", "Hana", "Ivan", "Jo", "Kofi", "Lena")
_CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Quito", "Rome", "Seoul", "Tunis", "Paris", "Delhi")


def _arithmetic(rng: random.Random) -> tuple[str, str]:
    large = rng.randrange(11, 40)
    small = rng.randrange(2, 10)
    return f"{large} - {small} =", str(large - small)


def _copying(rng: random.Random) -> tuple[str, str]:
    ticket = "".join(rng.choices(string.ascii_uppercase, k=2) + rng.choices(string.digits, k=2))
    return f"Ticket {ticket}, again:", ticket


def _extraction(rng: random.Random) -> tuple[str, str]:
    homes = list(zip(rng.sample(_NAMES, 2), rng.sample(_CITIES, 2), strict=True))
    name, city = rng.choice(homes)
    return " ".join(f"{person} is in {place}." for person, place in homes) + f" {name}:", city


def _formats(rng: random.Random) -> tuple[str, str]:
    name = rng.choice(_NAMES)
    age = rng.randrange(2, 10)
    return f"{name}, {age} ->", f"{age}-{name}"


def _question(kind: Callable[[random.Random], tuple[str, str]], rng: random.Random) -> Question:
    shown = [" ".join(kind(rng)) for _ in range(2)]
    asked, answer = kind(rng)
    return Question("\n".join([*shown, asked]), answer)


def drills() -> list[Question]:
    rng = random.Random(0)
    kinds = (_arithmetic, _copying, _extraction, _formats)
    return [_question(kind, rng) for kind in kinds for _ in range(_OF_EACH_KIND)]
