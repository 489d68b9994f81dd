"""The model graph. A node's identity is what tells two draws or two parameters apart."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from flatppl.errors import Span
from flatppl.syntax.tree import Statement

_serials = itertools.count()
_CLOSED: frozenset[object] = frozenset()


class Phase(enum.IntEnum):
    FIXED = 0
    PARAMETRIC = 1
    STOCHASTIC = 2


@dataclass(eq=False, slots=True)
class Node:
    """Its value follows from those of `args`."""

    span: Span
    args: tuple[Node, ...]
    #: The first binding whose value it is, or else the one that it is a part of.
    name: str = field(default="", kw_only=True)
    is_named: bool = field(default=False, kw_only=True)
    serial: int = field(init=False)
    phase: Phase = field(init=False)
    #: The scopes of the inputs of enclosing functions that it depends on.
    free: frozenset[object] = field(init=False)

    def __post_init__(self) -> None:
        kind, free = type(self), _CLOSED
        least = phase = _LEAST_PHASE.get(kind, Phase.FIXED)
        for arg in self.args:
            if arg.phase > phase:
                phase = arg.phase
            if arg.free and arg.free is not free:
                free = free | arg.free if free and not free <= arg.free else arg.free
        self.serial, self.phase = next(_serials), least if kind is Parameter or kind is External else phase
        self.free = frozenset([self.scope]) if isinstance(self, Input) else free


@dataclass(eq=False, slots=True)
class Literal(Node):
    """A number, a string or a vector of numbers as it was written, or a value that was bound to an external."""

    value: Any


@dataclass(eq=False, slots=True)
class Builtin(Node):
    """A member of the base module or of a standard module."""

    member: str
    value: Any


@dataclass(eq=False, slots=True)
class Call(Node):
    """`args` are the callee, the positional arguments, then the values of `keywords`."""

    keywords: tuple[str, ...] = ()

    @property
    def builtin(self) -> str | None:
        return self.args[0].member if isinstance(self.args[0], Builtin) else None


@dataclass(eq=False, slots=True)
class Component(Node):
    """One of the `count` names of a statement that takes its value apart."""

    index: int
    count: int


class Parameter(Node):
    """`elementof`; its argument is the set."""


class External(Node):
    """`external`; its argument is the set."""


@dataclass(eq=False, slots=True)
class LoadData(Node):
    """`load_data`; its arguments are the path and the set. `read` finds the file from this module's place."""

    read: Callable[[str], bytes]


@dataclass(eq=False, slots=True)
class Draw(Node):
    """`draw`; its argument is the measure."""

    #: That argument before any boundary was cut, in which parameters still have their declared sets.
    written: Node | None = None


class Substitute(Node):
    """A value that replaces an input of a loaded module; its second argument is that input's set."""


class ValueSet(Node):
    """`valueset`."""


@dataclass(eq=False, slots=True)
class Input(Node):
    """An input of a function or an axis of an aggregation. `stands_for` is the boundary node that it replaced."""

    #: The same object for all inputs of one function.
    scope: object
    stands_for: Node | None = None


@dataclass(frozen=True)
class Body:
    """A part of the graph that is evaluated anew for each set of values of `inputs`.

    `nodes` are those that depend on the inputs, in order. They read all else from `captures`.
    """

    inputs: tuple[Node, ...]
    nodes: tuple[Node, ...]
    captures: tuple[Node, ...]
    output: Node


@dataclass(eq=False, slots=True)
class Function(Node):
    """A reified callable. Its arguments are the values of `body.captures`."""

    body: Body
    inputs: tuple[str, ...]
    ordered: bool = True


@dataclass(eq=False, slots=True)
class Law(Node):
    """`lawof`. The body holds all the draws; its arguments are the values of `body.captures`."""

    body: Body


@dataclass(eq=False, slots=True)
class Aggregation(Node):
    """Its arguments are the reduction or the metric, and then the values of `body.captures`."""

    body: Body
    #: The labels of `body.inputs`, with the `kept` output axes first.
    axes: tuple[str, ...]
    kept: int
    is_metric: bool


_LEAST_PHASE: dict[type, Phase] = {Parameter: Phase.PARAMETRIC, Input: Phase.PARAMETRIC, Draw: Phase.STOCHASTIC}


def arguments(node: Node) -> Sequence[Node]:
    return node.args


def ancestors(roots: Iterable[Node], parents: Callable[[Node], Sequence[Node]] = arguments) -> list[Node]:
    """`roots` and all that they are computed from, arguments first."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for parent in parents(pending.pop()):
            if parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return sorted(seen, key=attrgetter("serial"))


class Substitution(NamedTuple):
    """A keyword of `load_module`: its value, and where that is written."""

    node: Node
    span: Span


class Load(NamedTuple):
    """The range of text that gives `load_module` or `load_data` its path, and that path unless it is computed."""

    start: int
    end: int
    path: str | None
    is_module: bool


@dataclass(eq=False)
class ModuleGraph:
    """The bindings of one module, in source order."""

    bindings: dict[str, Node] = field(default_factory=dict)
    statements: dict[str, Statement] = field(default_factory=dict)
    #: The bindings that hold a loaded or a standard module.
    modules: dict[str, Any] = field(default_factory=dict)
    loaded: list[ModuleGraph] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    #: The bindings that are written `external(...)`, with that range of text.
    externals: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: What is evaluated only to check it: discarded values, and inputs of this module that were replaced.
    unnamed: list[Node] = field(default_factory=list)
    #: Each `kernelof` and `lawof`, with its first argument as it was before any boundary was cut.
    reified: list[tuple[Span, str, Node]] = field(default_factory=list)
    #: Older spellings that were accepted, each with what to write today.
    outdated: dict[Span, str] = field(default_factory=dict)

    def with_loaded(self) -> list[ModuleGraph]:
        """Each module that it loads, directly or not, and then itself."""
        found: dict[ModuleGraph, None] = {}

        def visit(module: ModuleGraph) -> None:
            for loaded in module.loaded:
                if loaded not in found:
                    visit(loaded)
            found[module] = None

        visit(self)
        return list(found)
