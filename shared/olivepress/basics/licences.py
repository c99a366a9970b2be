"""Licence files go into a bundle. Their names are listed, because license_key.txt is a secret and no licence."""

import itertools

_STEMS = ("license", "licence", "notice", "copying", "use_policy")
_KINDS = ("apache", "apache-2.0", "bsd", "code", "data", "lesser", "mit", "model", "third-party", "weights")
_ENDINGS = ("", *(separator + kind for separator in "-_." for kind in _KINDS))
_NAMES = frozenset(map("".join, itertools.product(_STEMS, _ENDINGS, ("", ".md", ".pdf", ".rst", ".txt"))))
OF_ADAPTER = "-adapter"
"""In the name of an adapter's licence, beside that of its base."""
LICENCE_PATTERNS = [f"{spell(stem)}*" for stem in _STEMS for spell in (str.upper, str.title, str.lower)]


def is_licence_file(name: str) -> bool:
    return name.lower().replace(OF_ADAPTER, "", 1) in _NAMES


def resembles_licence_file(name: str) -> bool:
    return name.lower().startswith(_STEMS) and not is_licence_file(name)
