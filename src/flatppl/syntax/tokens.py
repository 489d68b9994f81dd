"""Splits source text into tokens, and decides which line breaks end a statement."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from flatppl import limits
from flatppl.errors import CompilationError, Source, Span

_D = r"[0-9](?:_?[0-9])*+"
_TOKEN = re.compile(
    rf"""[ \t]*+(?:
      (?P<name>[A-Za-z_][A-Za-z0-9_]*)
    | (?P<number>0[xX][0-9a-fA-F](?:_?[0-9a-fA-F])* | (?:{_D}(?:\.(?:{_D})?)? | \.{_D})(?:[eE][+-]?{_D})?)
    | (?P<symbol>:=|->|\.?(?:<=|>=|==|!=|&&|\|\||[-+*/^<>!])|[()\[\],;.:=~])
    | (?P<newline>\r\n|\r|\n)
    | (?P<string>"(?:[^"\\]++|\\.)*+")
    | (?P<comment>\#[^\r\n]*)
    | (?P<doc>%[^\r\n]*)
    | (?P<end>\Z)
    | (?P<other>.))""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
# Data written into a model: one match for a whole vector of plain numbers.
_PLAIN = r"[ \t\r\n]*+-?+(?:[0-9]++\.[0-9]*+(?:[eE][+-]?[0-9]++)?|[0-9]++[eE][+-]?[0-9]++|[0-9]{1,18}+)[ \t\r\n]*+"
_NUMBERS = re.compile(rf"\[({_PLAIN}(?:,{_PLAIN})*+),?[ \t\r\n]*\]")
ESCAPES = {'"': '"', "\\": "\\", "n": "\n", "t": "\t", "r": "\r", "0": "\0"}
TOO_DEEP = f"this expression is nested more than {limits.NESTING_DEPTH} deep, which is the limit; give its parts names"
_KEYWORDS = frozenset({"in", "true", "false", "all", "only"})
_OPERAND_ENDS = frozenset({"name", "literal", "true", "false", "all", "only", ")", "]"})
_LINE_ENDS = _OPERAND_ENDS | {"!", ".!", ".", ",", "doc"}


class Token(NamedTuple):
    #: "name", "literal", "doc", "separator", "end", or the text of a keyword or a symbol.
    kind: str
    value: Any
    start: int
    end: int


class Doc(NamedTuple):
    text: str
    markup: str
    is_block: bool


def syntax_error(message: str, source: Source, start: int, end: int) -> CompilationError:
    return CompilationError(message, Span(source, start, end), "parse")


def tokenize(source: Source) -> list[Token]:
    text = source.text
    if len(text) > limits.SOURCE_CHARACTERS:
        message = f"the source has {len(text):,} characters; the limit is {limits.SOURCE_CHARACTERS:,}"
        raise CompilationError(f"{message}. Keep data in a data file", stage="parse", source=source.name)
    tokens = [Token("separator", None, 0, 0)]
    brackets: list[Token] = []
    position = 1 if text.startswith("\ufeff") else 0
    while True:
        match = _TOKEN.match(text, position)
        assert match is not None and match.lastgroup is not None
        kind = match.lastgroup
        value: Any = match[kind]
        start, position = match.span(kind)
        if kind == "name":
            kind = value if value in _KEYWORDS else kind
        elif kind == "symbol":
            kind = "separator" if value == ";" else value
            if kind == "[" and tokens[-1].kind not in _OPERAND_ENDS and (numbers := _NUMBERS.match(text, start)):
                is_real = re.search("[.eE]", numbers[1])
                kind, position = "literal", numbers.end()
                value = np.array(list(map(float if is_real else int, numbers[1].split(","))))
            elif kind in "([":
                brackets.append(Token(kind, value, start, position))
                if len(brackets) > limits.NESTING_DEPTH:
                    raise syntax_error(TOO_DEEP, source, start, position)
            elif kind in ")]" and brackets:
                brackets.pop()
        elif kind == "number":
            kind, value = "literal", _number(source, start, position)
        elif kind == "string":
            kind, value = "literal", _string(source, start, position)
        elif kind == "newline":
            if brackets or tokens[-1].kind not in _LINE_ENDS:
                continue
            kind = "separator"
        elif kind in ("comment", "doc"):
            value, position = _comment(source, start, position)
            if kind == "comment":
                continue
        elif kind == "end":
            if brackets:
                raise syntax_error(f"this `{brackets[-1].kind}` is never closed", source, *brackets[-1][2:])
            return [*tokens, *[Token("end", None, start, start)] * 3]
        else:
            message = "this string is never closed" if value == '"' else f"unexpected character {value!r}"
            raise syntax_error(message, source, start, position)
        tokens.append(Token(kind, value, start, position))
        if len(tokens) > limits.SOURCE_TOKENS:
            raise syntax_error(
                f"the source is past the limit of {limits.SOURCE_TOKENS:,} tokens", source, start, position
            )


def _number(source: Source, start: int, end: int) -> int | float:
    text = source.text[start:end]
    if (after := source.text[end : end + 1]).isalnum() or after == "_":
        raise syntax_error("malformed number", source, start, end + 1)
    hexadecimal = text[:2] in ("0x", "0X")
    if not hexadecimal and not text.replace("_", "").isdigit():
        return float(text)
    if len(text) > 100 or (value := int(text, 16 if hexadecimal else 10)) >= 2**63:
        raise syntax_error("this integer does not fit in 64 bits; write it as a real", source, start, end)
    return value


def _string(source: Source, start: int, end: int) -> str:
    def unescape(match: re.Match[str]) -> str:
        if match[1] not in ESCAPES:
            at = start + 1 + match.start()
            raise syntax_error(f"unknown escape `{match[0]}`", source, at, at + 2)
        return ESCAPES[match[1]]

    return re.sub(r"\\(.)", unescape, source.text[start + 1 : end - 1], flags=re.DOTALL)


def _comment(source: Source, start: int, end: int) -> tuple[Doc, int]:
    """The comment or doc comment that starts on this line, and where it ends."""
    text, line = source.text, source.text[start:end].rstrip(" \t")
    fence = re.fullmatch(r"(###)()|(%%%)(\w*)", line)
    before = start
    while fence and before and text[before - 1] in " \t\ufeff":
        before -= 1
    if fence and (not before or text[before - 1] in "\r\n"):
        mark, tag = fence[1] or fence[3], fence[4] or ""
        closing = re.compile(rf"(?:\r\n|\r|\n)[ \t]*{mark}[ \t]*(?=[\r\n]|\Z)").search(text, end)
        if closing is None:
            raise syntax_error(f"this `{mark}` block is never closed", source, start, end)
        doc, end = Doc(re.sub(r"\A(?:\r\n|\r|\n)", "", text[end : closing.start()]), tag or "md", True), closing.end()
    else:
        tag = re.split(r"\W", line[1:], maxsplit=1)[0] if line[0] == "%" else ""
        doc = Doc(line[1 + len(tag) :].strip(), tag or "md", False)
    if doc.markup not in ("md", "typ"):
        message = f"unknown doc comment tag `{tag}`; put a space after the `%`. (There is no `%` operator: use `mod`)"
        raise syntax_error(message, source, start, start + 1 + len(tag))
    return doc, end
