"""A precedence-climbing parser for FlatPPL."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from flatppl import limits
from flatppl.errors import CompilationError, Source, Span
from flatppl.syntax import tree
from flatppl.syntax.tokens import TOO_DEEP, Doc, Token, syntax_error, tokenize

T = TypeVar("T")

_LEVELS = (
    {"||": "lor"},
    {"&&": "land"},
    {"<": "lt", ">": "gt", "<=": "le", ">=": "ge", "==": "equal", "!=": "unequal", "in": "in"},
    {"+": "add", "-": "sub"},
    {"*": "mul", "/": "divide"},
)
_COMPARISON = 2
_BINARY = {
    dot + symbol: (level, function, bool(dot))
    for level, operators in enumerate(_LEVELS)
    for symbol, function in operators.items()
    for dot in ("", ".")
}
_PREFIX = {"-": "neg", "!": "lnot", ".-": "neg", ".!": "lnot"}
_AFTER_ATOM = frozenset({"(", "[", ".", "^", ".^"})
_RESERVED = ("in", "true", "false", "all", "only")


def parse(source: Source) -> list[tree.Statement]:
    return _Parser(source).module()


class _Parser:
    def __init__(self, source: Source) -> None:
        self.source, self.tokens, self.at, self.depth = source, tokenize(source), 0, 0
        self.uses: list[tree.Name] = []
        self.arguments: frozenset[str] = frozenset()  # of the lambdas that are open

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead].kind

    def advance(self) -> Token:
        self.at += 1
        return self.tokens[self.at - 1]

    def accept(self, kind: str) -> bool:
        found = self.tokens[self.at].kind == kind
        self.at += found
        return found

    def error(self, message: str) -> CompilationError:
        return syntax_error(message, self.source, *self.tokens[self.at][2:])

    def expected(self, what: str) -> CompilationError:
        token = self.tokens[self.at]
        text = self.source.text[token.start : token.end]
        found = {"end": "the end of the file", "doc": "a doc comment (`%`)"}.get(token.kind, f"`{text[:20]}`")
        if token.kind == "separator" and text != ";":
            found = "the end of the line"
        if token.kind in _RESERVED:
            found += ", a reserved word"
        if token.kind == "*" and self.peek(-1) == "*":
            found += " (a power is written `^`)"
        return self.error(f"expected {what}, found {found}")

    def expect(self, kind: str, what: str | None = None) -> Token:
        if self.peek() != kind:
            raise self.expected(what or f"`{kind}`")
        return self.advance()

    def span(self, start: int) -> Span:
        """From the character `start` to the end of the last token read."""
        return Span(self.source, start, self.tokens[self.at - 1].end)

    def start(self) -> int:
        return self.tokens[self.at].start

    def deepen(self) -> None:
        self.depth += 1
        if self.depth > limits.NESTING_DEPTH:
            raise self.error(TOO_DEEP)

    def builtin(self, name: str, start: int, args: list[tree.Expression], dotted: bool = False) -> tree.Call:
        span = self.span(start)
        callee = tree.Builtin(span, name)
        return (
            tree.Call(span, tree.Builtin(span, "broadcast"), [callee, *args])
            if dotted
            else tree.Call(span, callee, args)
        )

    def listed(self, item: Callable[[], T], closing: str) -> list[T]:
        items = [item()]
        while self.accept(",") and self.peek() != closing:
            items.append(item())
        self.expect(closing, f"`,` or `{closing}`")
        return items

    # Statements

    def module(self) -> list[tree.Statement]:
        statements: list[tree.Statement] = []
        while True:
            doc = None
            while self.peek() in ("separator", "doc"):
                if self.peek() == "doc" and doc is not None:
                    raise self.error("a binding takes one doc comment; use a `%%%` block for several lines")
                token = self.advance()
                doc = token if token.kind == "doc" else doc
            if self.peek() == "end":
                if doc is not None:
                    raise syntax_error("this doc comment has no binding after it", self.source, doc.start, doc.end)
                return statements
            statements.append(self.statement(doc.value if doc else None))

    def name(self, what: str = "a name") -> tree.Name:
        token = self.expect("name", what)
        return tree.Name(self.span(token.start), token.value)

    def statement(self, doc: Doc | None) -> tree.Statement:
        start, self.uses = self.start(), []
        if self.peek() in _BINARY:
            raise self.error("a line cannot start with an operator; put it at the end of the line before")
        names = [self.name("a statement such as `name = value`")]
        value: tree.Expression
        if self.peek() == "(":
            if (parameters := self.parameter_list("=")) is None:
                raise self.error("a statement must bind a name, as in `x = ...`, `x ~ ...` or `f(a, b) = ...`")
            value = self.function(start, parameters)
        elif self.peek() in ("[", ":"):
            first: tree.Expression = tree.Builtin(names[0].span, "sum")
            if metric := self.accept(":"):
                first, names = names[0], [self.name()]
                self.uses.append(first)
            opening = self.expect("[").start
            axes = self.builtin("vector", opening, [] if self.accept("]") else self.listed(self.axis, "]"))
            self.expect(":=")
            value = self.builtin("metricsum" if metric else "aggregate", start, [first, axes, self.expression()])
        else:
            while self.accept(","):
                names.append(self.name())
            if self.peek() == "[":
                raise self.error("`:=` binds one name, not several")
            if self.accept("~"):
                value = self.builtin("draw", start, [self.expression()])
            else:
                self.expect("=", "`=` or `~`")
                value = self.expression()
        span = self.span(start)
        if self.peek() == "doc":
            if doc is not None or self.tokens[self.at].value.is_block:
                raise self.error("a binding takes one doc comment, and a `%%%` block goes before it")
            doc = self.advance().value
        if self.peek() == "->":
            raise self.error("a lambda starts with one name or `(a, b, ...)`, and needs parentheses as an operand")
        if self.peek() not in ("separator", "end"):
            raise self.expected("an operator or the end of the statement")
        return tree.Statement(span, names, value, self.uses, doc)

    # Expressions

    def parameter_list(self, then: str) -> list[str] | None:
        """Reads `(a, b, ...)` and the token `then`, if that is what comes next."""
        ahead = 1
        while self.peek(ahead) == "name" and self.peek(ahead + 1) == ",":
            ahead += 2
        if (self.peek(ahead), self.peek(ahead + 1)) != ("name", ")") or self.peek(ahead + 2) != then:
            return None
        names = [token.value for token in self.tokens[self.at + 1 : self.at + ahead + 1 : 2]]
        if then == "->" and len(names) == 1:
            raise self.error(f"write a lambda of one argument without parentheses: `{names[0]} -> ...`")
        self.at += ahead + 3
        return names

    def function(self, start: int, parameters: list[str]) -> tree.Lambda:
        outer, self.arguments = self.arguments, self.arguments.union(parameters)
        body = self.expression()
        self.arguments = outer
        return tree.Lambda(self.span(start), parameters, body)

    def expression(self) -> tree.Expression:
        start, depth = self.start(), self.depth
        self.deepen()
        value: tree.Expression
        if self.peek() == "name" and self.peek(1) == "->":
            self.at += 2
            value = self.function(start, [self.tokens[self.at - 2].value])
        elif self.peek() == "(" and (parameters := self.parameter_list("->")):
            value = self.function(start, parameters)
        else:
            value = self.binary(0)
        self.depth = depth
        return value

    def binary(self, lowest: int) -> tree.Expression:
        start, value = self.tokens[self.at].start, self.prefix()
        while (operator := _BINARY.get(self.tokens[self.at].kind)) and (level := operator[0]) >= lowest:
            links: list[tree.Link] = []
            while self.peek() in _BINARY and _BINARY[self.peek()][0] == level:
                _, function, dotted = _BINARY[self.peek()]
                if level == _COMPARISON and links and dotted != links[0].dotted:
                    raise self.error("a chain of comparisons must be all dotted or all plain")
                self.advance()
                links.append(tree.Link(function, dotted, self.binary(level + 1)))
            value = tree.Chain(self.span(start), value, links, level == _COMPARISON)
        return value

    def prefix(self) -> tree.Expression:
        (kind, _, start, _), depth = self.tokens[self.at], self.depth
        value: tree.Expression
        if kind in _PREFIX:
            self.advance()
            self.deepen()
            value = self.builtin(_PREFIX[kind], start, [self.prefix()], kind[0] == ".")
        else:
            value = self.atom()
            if self.tokens[self.at].kind not in _AFTER_ATOM:
                return value
            value = self.suffixes(start, value)
            if self.peek() in ("^", ".^"):
                dotted = self.advance().kind == ".^"
                self.deepen()
                value = self.builtin("pow", start, [value, self.prefix()], dotted)
        self.depth = depth
        return value

    def suffixes(self, start: int, value: tree.Expression) -> tree.Expression:
        first = True
        while self.peek() in ("(", "[", "."):
            if not first:
                self.deepen()
            first = False
            if self.accept("["):
                value = self.builtin("get", start, [value, *self.listed(self.index, "]")])
            elif self.peek() == "." and self.peek(1) != "(":
                self.advance()
                member = self.name("a field name")
                if isinstance(value, tree.Name) and value.name == "self":
                    self.uses.append(member)
                value = tree.Member(self.span(start), value, member.name)
            else:
                dotted = self.accept(".")
                self.advance()
                args, keywords = self.call_arguments()
                if dotted:
                    value, args = tree.Builtin(self.span(start), "broadcast"), [value, *args]
                value = tree.Call(self.span(start), value, args, keywords)
        return value

    def call_arguments(self) -> tuple[list[tree.Expression], dict[str, tree.Expression]]:
        args: list[tree.Expression] = []
        keywords: dict[str, tree.Expression] = {}

        def argument() -> None:
            if self.peek(1) == "=":
                if self.peek() == "name" and self.tokens[self.at].value in keywords:
                    raise self.error(f"`{self.tokens[self.at].value}` is given twice")
                name = self.name().name
                self.advance()
                keywords[name] = self.expression()
            elif keywords:
                raise self.error("a positional argument cannot follow a keyword argument")
            else:
                args.append(self.expression())

        self.listed(argument, ")")
        return args, keywords

    def index(self) -> tree.Expression:
        start = self.start()
        if self.peek() in (":", "!") and self.peek(1) in (",", "]"):
            selector = "all" if self.advance().kind == ":" else "only"
            return tree.Builtin(self.span(start), selector)
        return self.expression()

    def axis(self) -> tree.Expression:
        start = self.expect(".", "an axis such as `.i`").start
        match = re.fullmatch(r"([A-Za-z](?:\w*[A-Za-z0-9])?)(_?)", self.name("an axis name").name)
        if match is None:
            raise CompilationError(
                "an axis name starts with a letter and ends in a letter or a digit", self.span(start), "parse"
            )
        marker = match[2] or ("^" if self.accept("^") else "")
        return tree.Axis(self.span(start), match[1], marker)

    def atom(self) -> tree.Expression:
        kind, value, start, _ = self.tokens[self.at]
        if kind == "name":
            name = self.name()
            if value not in self.arguments:
                self.uses.append(name)
            return name
        if kind == ".":
            return self.axis()
        if kind not in ("literal", "true", "false", "all", "only", "(", "["):
            raise self.expected("a value")
        self.advance()
        if kind == "[":
            return self.builtin("vector", start, [] if self.accept("]") else self.listed(self.expression, "]"))
        if kind in ("all", "only"):
            return tree.Builtin(self.span(start), kind)
        if kind != "(":
            return tree.Literal(self.span(start), value if kind == "literal" else kind == "true")
        args, keywords = self.call_arguments()
        if args and keywords:
            raise CompilationError("name all fields of a record, or none for a tuple", self.span(start), "parse")
        if len(args) == 1 and self.peek(-2) != ",":
            return args[0]
        if len(args) == 1:
            raise CompilationError("a tuple has at least two components", self.span(start), "parse")
        call = self.builtin("tuple" if args else "record", start, args)
        call.keywords = keywords
        return call
