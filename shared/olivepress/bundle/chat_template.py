"""Rewrite a chat template so that GenAI's Jinja renders it as Python's does. It means the same in Python afterwards.

GenAI's finds no string in another with `in`, lacks several methods of strings, keeps other white space around tags,
and passes `tools` in another form.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import jinja2

_KEYWORDS = {"and", "or", "not", "in", "is", "if", "elif", "else", "for", "set"}
_TOOLS_AS_GIVEN = (
    "{#- GenAI reshapes the tools unless a template holds the words tool.function -#}\n"
    "{%- if tools is not defined -%}{%- set tools = none -%}{%- endif -%}\n"
)


@dataclass
class _Piece:
    """A token, a pair of brackets with its contents, or a whole operand."""

    gap: str
    """The white space before it."""
    text: str
    is_operand: bool = False
    contents: list[_Piece] = field(default_factory=list)


def for_genai(template: str) -> str:
    tokens = _tokens(template)
    rewritten = _TOOLS_AS_GIVEN if re.search(r"""(?<![.'"])\btools\b""", template) else ""
    for kind, piece in tokens:
        if kind == "data" and (piece.text != piece.text.strip() or "{" in piece.text):
            piece.text = "{{- " + json.dumps(piece.text, ensure_ascii=False) + " -}}"
        if not kind.startswith("raw"):
            rewritten += _spell([piece])
        if kind in ("block_begin", "variable_begin"):
            rewritten += _spell(_expression(tokens))
    return rewritten


def _tokens(template: str) -> Iterator[tuple[str, _Piece]]:
    """Every tag strips the white space around it. The lexer drops some, so each token is found again in the text."""
    end = 0
    for _, kind, text in jinja2.Environment(trim_blocks=True, lstrip_blocks=True).lex(template):
        if kind == "whitespace":
            continue
        start = template.index(text, end)
        gap = template[end:start]
        end = start + len(text)
        if kind.endswith("_begin"):
            text = text[:2] + "-"
        elif kind.endswith("_end"):
            text = "-" + text.lstrip("+-")
        yield kind, _Piece(gap, text, kind in ("name", "string", "integer", "float") and text not in _KEYWORDS)


def _spell(pieces: list[_Piece]) -> str:
    return "".join(piece.gap + piece.text for piece in pieces)


def _expression(tokens: Iterator[tuple[str, _Piece]]) -> list[_Piece]:
    """Up to and with the closing bracket, or the end of the tag."""
    pieces: list[_Piece] = []
    for kind, piece in tokens:
        if kind == "operator" and piece.text in "([{":
            piece.contents = _expression(tokens)
            piece.text += _spell(piece.contents)
            piece.is_operand = True
        _attach(pieces, piece)
        if kind.endswith("_end") or (kind == "operator" and piece.text in ")]}"):
            break
    return _mend_membership(_join_sums(pieces))


def _attach(pieces: list[_Piece], piece: _Piece) -> None:
    """Attributes, filters, calls and subscripts become part of the operand before them."""
    if len(pieces) > 1 and pieces[-1].text in (".", "|"):
        separator = pieces.pop()
        if separator.text == "." and re.fullmatch(r"\w+\(.*\)", pieces[-1].text, re.DOTALL):
            pieces[-1].text = f"({pieces[-1].text})"
        pieces[-1].text += _spell([separator, piece])
    elif pieces and pieces[-1].is_operand and piece.text[0] in "([":
        pieces[-1].text = _call(pieces[-1].text, piece)
    else:
        pieces.append(piece)


def _call(callee: str, brackets: _Piece) -> str:
    arguments = [piece.text for piece in brackets.contents]
    if found := re.fullmatch(r"(.*?)\s*([.|])\s*(\w+)", callee, re.DOTALL):
        subject, separator, method = found.groups()
        match method, arguments:
            case "replace", [old, ",", new, ")"] if old not in ("''", '""'):
                subject = f"({subject}|string)" if separator == "|" else subject
                return f"({subject}.split({old})|join({new}))"
            case "lower", [")"]:
                return f"({subject}|lower)"
            case "split", [mark, ",", "1", ")"]:
                parts = f"{subject}.split({mark})"
                return f"([{parts}[0], {parts}[1:]|join({mark})] if {parts}|length > 1 else {parts})"
            case "tojson", ["ensure_ascii", "=", "false" | "False", ")"]:
                return callee
    return callee + _spell([brackets])


def _join_sums(pieces: list[_Piece]) -> list[_Piece]:
    """They bind more tightly than `in`."""
    joined: list[_Piece] = []
    for piece in pieces:
        if len(joined) > 1 and joined[-2].is_operand and joined[-1].text in ("+", "~", "-", "*", "/", "//", "%"):
            operator = joined.pop()
            joined[-1].text += _spell([operator, piece])
        else:
            joined.append(piece)
    return joined


def _mend_membership(pieces: list[_Piece]) -> list[_Piece]:
    mended: list[_Piece] = []
    for piece in pieces:
        mended.append(piece)
        before = [earlier.text for earlier in mended[:-1]]
        is_loop = before[:1] == ["for"] and before.count("in") == 1 and "if" not in before
        if before[-1:] != ["in"] or is_loop or not piece.is_operand or piece.text[0] == "[":
            continue
        is_negated = before[-2] == "not"
        start = -4 if is_negated else -3
        part = mended[start]
        if part.is_operand:
            whole = piece.text
            test = f"(({whole}).split({part.text})|length > 1 if ({whole}) is string else {part.text} in {whole})"
            mended[start:] = [_Piece(part.gap, f"(not {test})" if is_negated else test, is_operand=True)]
    return mended
