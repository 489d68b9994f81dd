"""Translates the formulas of `generic_function` and `generic_dist`. They are parsed here, and never run."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from flatppl.errors import CompilationError, suggestion
from flatppl.importers.documents import Json
from flatppl.importers.writer import Writer

NAME = r"[A-Za-z_]\w*(?:::\w+)*"
_TOKEN = re.compile(rf"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|{NAME}|[=!]==?|[<>]=?|&&|\|\||\*\*|\S", re.ASCII)
_CONSTANTS = {"PI": math.pi, "EULER": math.e, "TRUE": 1.0, "FALSE": 0.0}
_OF_ONE = "exp log log10 sqrt abs sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc gamma loggamma"
_ARITIES = dict.fromkeys(_OF_ONE.split(), 1) | dict.fromkeys(("pow", "min", "max", "atan2"), 2) | {"pi": 0}
_SPELLINGS = {"power": "pow", "fabs": "abs", "lngamma": "loggamma", "lgamma": "loggamma", "tgamma": "gamma"}
#: Loosest first. FlatPPL gives them the same order.
_LEVELS = (("||",), ("&&",), ("<", "<=", ">", ">="), ("+", "-"), ("*", "/"))
_COMPARISON = 2
#: Low enough that the translation stays within the language's own limit.
_DEEPEST = 30


class _Part(NamedTuple):
    text: str
    is_condition: bool = False


def translate(formula: Json, writer: Writer, variable: Callable[[str], str]) -> str:
    """A real expression. `variable` gives the binding for a name."""
    parser = _Parser(formula, writer, variable)
    result = parser.real(parser.conditional())
    if parser.next:
        raise parser.error("expected an operator")
    return result


class _Parser:
    def __init__(self, formula: Json, writer: Writer, variable: Callable[[str], str]) -> None:
        self.formula, self.writer, self.variable = formula, writer, variable
        self.tokens = list(_TOKEN.finditer(formula.text))
        self.at = self.depth = 0

    @property
    def next(self) -> str:
        return self.tokens[self.at][0] if self.at < len(self.tokens) else ""

    def accept(self, *symbols: str) -> str:
        found = self.next if self.next in symbols else ""
        self.at += bool(found)
        return found

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            raise self.error(f"expected `{symbol}`")

    def error(self, message: str) -> CompilationError:
        if self.next in ("==", "===", "!=", "!=="):
            message = "FlatPPL does not compare reals for equality"
        place = f"`{self.next[:20]}` (character {self.tokens[self.at].start() + 1})" if self.next else "the end"
        return self.formula.error(f"{message}, at {place}")

    def real(self, part: _Part) -> str:
        return self.writer.call("ifelse", part.text, "1.0", "0.0") if part.is_condition else part.text

    def condition(self, part: _Part) -> str:
        return part.text if part.is_condition else f"!{self.writer.call('iszero', part.text)}"

    def nested(self, parse: Callable[[], _Part]) -> _Part:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise self.error(f"the expression is nested more than {_DEEPEST} deep")
        part = parse()
        self.depth -= 1
        return part

    def conditional(self) -> _Part:
        part = self.binary(0)
        if not self.accept("?"):
            return part
        first = self.real(self.nested(self.conditional))
        self.expect(":")
        return _Part(self.writer.call("ifelse", self.condition(part), first, self.real(self.nested(self.conditional))))

    def binary(self, level: int) -> _Part:
        if level == len(_LEVELS):
            return self.prefix()
        first = self.binary(level + 1)
        links: list[tuple[str, _Part]] = []
        while self.next in _LEVELS[level]:
            if level == _COMPARISON and links:
                raise self.error("comparisons cannot be chained")
            links.append((self.accept(self.next), self.binary(level + 1)))
        if not links:
            return first
        operand = self.condition if level < _COMPARISON else self.real
        return _Part(operand(first) + "".join(f" {op} {operand(part)}" for op, part in links), level <= _COMPARISON)

    def prefix(self) -> _Part:
        if self.accept("!"):
            return _Part(f"!{self.condition(self.nested(self.prefix))}", True)
        if sign := self.accept("-", "+"):
            return _Part(sign.strip("+") + self.real(self.nested(self.prefix)))
        part = self.atom()
        return _Part(f"{self.real(part)} ^ {self.real(self.nested(self.prefix))}") if self.accept("^", "**") else part

    def atom(self) -> _Part:
        if self.accept("("):
            part = self.nested(self.conditional)
            self.expect(")")
            return _Part(f"({part.text})", part.is_condition)
        if re.match(r"\.?[0-9]", self.next):
            return _Part(repr(float(self.accept(self.next))))
        if not re.fullmatch(NAME, self.next, re.ASCII):
            raise self.error("expected a value")
        name = self.accept(self.next)
        if self.accept("("):
            return _Part(self.call(name))
        return _Part(repr(_CONSTANTS[name]) if name in _CONSTANTS else self.variable(name))

    def call(self, written: str) -> str:
        name = written.removeprefix("TMath::").removeprefix("std::").lower()
        name = _SPELLINGS.get(name, name)
        if name not in _ARITIES:
            raise self.formula.error(f"the function `{written}` is not supported{suggestion(name, _ARITIES)}")
        args = []
        for index in range(_ARITIES[name]):
            if index:
                self.expect(",")
            args.append(self.real(self.nested(self.conditional)))
        self.expect(")")
        if name in ("erf", "erfc"):
            return f"{self.writer.member(name, 'special-functions')}({args[0]})"
        return repr(math.pi) if name == "pi" else self.writer.call(name, *args)
