"""The syntax tree. Operators and brackets are already calls of built-ins."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from flatppl.errors import Span
from flatppl.syntax.tokens import Doc


@dataclass(slots=True)
class Expression:
    span: Span


@dataclass(slots=True)
class Literal(Expression):
    """A bool, an integer, a real, a string, or a NumPy vector of numbers."""

    value: Any


@dataclass(slots=True)
class Name(Expression):
    name: str


@dataclass(slots=True)
class Builtin(Expression):
    """The built-in behind an operator or a bracket, which no binding can shadow."""

    name: str


@dataclass(slots=True)
class Axis(Expression):
    name: str
    #: "^", "_" or "".
    marker: str


@dataclass(slots=True)
class Member(Expression):
    owner: Expression
    name: str


@dataclass(slots=True)
class Call(Expression):
    callee: Expression
    args: list[Expression]
    keywords: dict[str, Expression] = field(default_factory=dict)


@dataclass(slots=True)
class Link:
    """One operator of a chain, with its right operand."""

    function: str
    dotted: bool
    operand: Expression


@dataclass(slots=True)
class Chain(Expression):
    """Operators of one level, kept flat so that a long sum does not make a deep tree."""

    first: Expression
    links: list[Link]
    compares: bool


@dataclass(slots=True)
class Lambda(Expression):
    parameters: list[str]
    body: Expression


@dataclass(slots=True)
class Statement:
    span: Span
    #: Several names take the value apart.
    names: list[Name]
    value: Expression
    #: The names of bindings that the value may refer to.
    uses: list[Name]
    doc: Doc | None

    @property
    def documented_text(self) -> str:
        if self.doc is None:
            return self.span.text
        text, tag = self.doc.text, self.doc.markup.replace("md", "")
        return f"%%%{tag}\n{text}\n%%%\n{self.span.text}" if self.doc.is_block else f"%{tag} {text}\n{self.span.text}"

    def place_of(self, name: str) -> int:
        """Where one of its names is written."""
        return next(target.span.start for target in self.names if target.name == name)
