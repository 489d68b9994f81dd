"""Turns Python functions into built-ins. A parameter's annotation says what its argument must be."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from flatppl.errors import CompilationError, quoted
from flatppl.measures.base import Measure
from flatppl.measures.likelihood import Likelihood
from flatppl.program import Kind, Node, Shape
from flatppl.values.data import Tensor, Text, Value, expect, known, known_integer, numbers, shape_from, tensor
from flatppl.values.functions import Arguments, Function, Keywords, operation
from flatppl.values.sets import Set

F = TypeVar("F", bound=Callable[..., Any])

type Scalar = Node
type Real = Node
type Integer = Node
type Boolean = Node
type Vector = Node
type RealVector = Node
type Matrix = Node
type RealMatrix = Node
type Square = Node
type Size = Shape


def _square(value: Value, what: str) -> Node:
    node = numbers(value, what, 2)
    if node.shape[0] != node.shape[1]:
        raise CompilationError(f"{what} must be square, not {value.describe()}")
    return node


def _function(value: Value, what: str) -> Function:
    return expect(value, Function, what, "a function or a kernel")


_CONVERSIONS: dict[str, Callable[[Value, str], Any]] = {
    "Value": lambda value, what: value,
    "Scalar": partial(numbers, rank=0),
    "Real": partial(numbers, rank=0, kind=Kind.REAL),
    "Integer": partial(numbers, rank=0, kind=Kind.INT),
    "Boolean": partial(numbers, rank=0, kind=Kind.BOOL),
    "Vector": partial(numbers, rank=1),
    "RealVector": partial(numbers, rank=1, kind=Kind.REAL),
    "Matrix": partial(numbers, rank=2),
    "RealMatrix": partial(numbers, rank=2, kind=Kind.REAL),
    "Square": _square,
    "Size": shape_from,
    # These three must be known before the program runs.
    "int": known_integer,
    "bool": lambda value, what: bool(known(numbers(value, what, 0, Kind.BOOL), what)),
    "str": lambda value, what: expect(value, Text, what, "a string").text,
    "Tensor": lambda value, what: expect(value, Tensor, what, "a number or an array"),
    "Set": lambda value, what: expect(value, Set, what),
    "Function": _function,
    "Measure": lambda value, what: expect(value, Measure, what),
    "Likelihood": lambda value, what: expect(value, Likelihood, what),
}


def as_value(result: Any) -> Value:
    return result if isinstance(result, Value) else tensor(result)


def wrap(name: str, function: Callable[..., Any], inputs: tuple[str, ...] | None = None) -> Function:
    """The built-in that `function` implements.

    Plain parameters make an ordinary callable, and their names, less a trailing `_`, are its keywords.
    Positional-only or variadic parameters make a special operation, which never splats.
    """
    code, label = function.__code__, f"`{name}`"
    names = code.co_varnames[: code.co_argcount]

    def convert(parameter: str, value: Value, shown: str) -> Any:
        annotation = function.__annotations__[parameter].removesuffix(" | None")
        return _CONVERSIONS[annotation](value, f"`{shown}` of {label}")

    if not code.co_posonlyargcount and not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        keywords = dict(zip(inputs or (parameter.rstrip("_") for parameter in names), names, strict=True))

        def run(bound: dict[str, Value]) -> Value:
            return as_value(
                function(**{keywords[key]: convert(keywords[key], item, key) for key, item in bound.items()})
            )

        return Function(label, tuple(keywords), run, optional=len(function.__defaults__ or ()))

    rest = iter(code.co_varnames[code.co_argcount :])
    more_args = next(rest) if code.co_flags & inspect.CO_VARARGS else None
    more_keywords = next(rest) if code.co_flags & inspect.CO_VARKEYWORDS else None

    def apply(args: Arguments, given: Keywords) -> Value:
        if given and more_keywords is None:
            raise CompilationError(f"{label} takes no keyword arguments")
        if len(args) < len(names) - len(function.__defaults__ or ()) or (len(args) > len(names) and more_args is None):
            wanted = f"the positional arguments {quoted(names)}" if names else "only keyword arguments"
            raise CompilationError(f"{label} takes {wanted}, but is given {len(args)}")
        parameters = [*names, *[more_args or ""] * (len(args) - len(names))]
        positional = [convert(parameter, item, parameter) for parameter, item in zip(parameters, args, strict=False)]
        return as_value(
            function(*positional, **{key: convert(more_keywords or "", item, key) for key, item in given.items()})
        )

    return operation(label, apply)


class Library(dict[str, Value]):
    """The members of a module, by name."""

    def function(self, function: F) -> F:
        """A decorator that adds a built-in under its Python name, less a trailing `_`."""
        self.add(function.__name__.rstrip("_"), function)
        return function

    def add(self, name: str, function: Callable[..., Any], inputs: tuple[str, ...] | None = None) -> None:
        self[name] = replace(wrap(name, function, inputs), implementation=function)


BASE = Library()
builtin = BASE.function
