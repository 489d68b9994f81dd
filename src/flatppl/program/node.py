"""The nodes of an array program, and the walks that every pass shares.

Nodes are immutable and interned: equal expressions are one object, so common subexpressions are
shared for free. An operation on constants is evaluated as it is built, which hoists all work on
bound data out of a fit.
"""

from __future__ import annotations

import enum
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np

Shape = tuple[int, ...]


class Kind(enum.IntEnum):
    """Element types, in the order of promotion."""

    BOOL = 0
    INT = 1
    REAL = 2
    COMPLEX = 3

    @property
    def dtype(self) -> type:
        return _DTYPES[self]


_DTYPES = (np.bool_, np.int64, np.float64, np.complex128)
_KINDS = {"b": Kind.BOOL, "i": Kind.INT, "u": Kind.INT, "f": Kind.REAL, "c": Kind.COMPLEX}
_LARGEST_INTERNED_ARRAY = 2048


class NotStaged(Exception):
    """A primitive has no derivative rule of ours, so JAX has to differentiate the program."""


class Op:
    """A primitive with its static attributes. Instances that compare equal are the same operation."""

    #: Linear in its real arguments, so that `batch` also carries Jacobians through it.
    linear: ClassVar[bool] = False
    #: Only moves elements about, so that it also carries a sparsity pattern.
    moves: ClassVar[bool] = False
    #: Its result in NumPy never shares memory with an argument.
    copies: ClassVar[bool] = False

    def evaluate(self, xp: Any, *args: Any) -> Any:
        """The value, with `xp` either `numpy` or `jax.numpy`."""
        raise NotImplementedError

    def numpy(self, node: Node) -> Callable[..., Any]:
        return partial(self.evaluate, np)

    def jax(self, node: Node) -> Callable[..., Any]:
        import jax.numpy as jnp

        return partial(self.evaluate, jnp)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        """The same operation on other arguments of the same shapes."""
        return make(self, args, node.shape, node.kind)

    def batch(self, node: Node, args: Sequence[Node], mapped: Sequence[bool], size: int) -> Node:
        """The operation over a new leading axis, which the `mapped` arguments already have."""
        raise NotImplementedError

    def pull_back(self, node: Node, adjoint: Node, index: int) -> Node:
        """The adjoint of argument `index`, given that of the result."""
        raise NotStaged(type(self).__name__)


class Constant(Op):
    """A known array."""


@dataclass(frozen=True, eq=False)
class Variable(Op):
    """An input. `low` and `high` are its declared range, which nothing enforces at run time."""

    name: str
    low: float = -math.inf
    high: float = math.inf
    is_simplex: bool = False


_CONSTANT = Constant()
_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
#: Elementwise primitives by name. It lets `Node` overload operators that are defined later.
ELEMENTWISE: dict[str, Any] = {}


def _operator(name: str, swap: bool = False) -> Callable[[Node, Operand], Node]:
    def apply(self: Node, other: Operand) -> Node:
        result: Node = ELEMENTWISE[name](other, self) if swap else ELEMENTWISE[name](self, other)
        return result

    return apply


class Node:
    """One array-valued expression. `value` is its content if that is known, else None."""

    __slots__ = ("__weakref__", "args", "extremes", "kind", "ndim", "op", "serial", "shape", "size", "value")
    __array_ufunc__ = None  # NumPy operands defer to our reflected operators

    def __init__(self, op: Op, args: tuple[Node, ...], shape: Shape, kind: Kind, value: Any = None) -> None:
        self.op, self.args, self.shape, self.kind, self.value = op, args, shape, kind, value
        self.serial = next(_serials)  # rises from arguments to results, so it is a topological order
        self.extremes: tuple[float, float] | None = None
        self.size, self.ndim = math.prod(shape), len(shape)

    def __repr__(self) -> str:
        name = getattr(self.op, "name", type(self.op).__name__)
        return f"<{name} {self.kind.name.lower()}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("a program node has no truth value")

    def __neg__(self) -> Node:
        result: Node = ELEMENTWISE["neg"](self)
        return result

    def __invert__(self) -> Node:
        result: Node = ELEMENTWISE["logical_not"](self)
        return result

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")


type Operand = Node | bool | int | float | complex | np.ndarray | np.generic


def constant(value: Any) -> Node:
    """A node for a number or an array, which must not change afterwards. A node is returned as it is."""
    if type(value) is Node:
        return value
    array = np.asarray(value)
    kind = _KINDS[array.dtype.kind]
    array = array.astype(kind.dtype, copy=False)
    if array.size > _LARGEST_INTERNED_ARRAY:
        return Node(_CONSTANT, (), array.shape, kind, array)
    key = (kind, array.shape, array.tobytes())
    node = _interned.get(key)
    if node is None:
        node = _interned[key] = Node(_CONSTANT, (), array.shape, kind, array[()])
    return node


def variable(
    name: str,
    shape: Shape = (),
    kind: Kind = Kind.REAL,
    low: float = -math.inf,
    high: float = math.inf,
    is_simplex: bool = False,
) -> Node:
    """A new input, distinct from every other."""
    return Node(Variable(name, low, high, is_simplex), (), tuple(shape), kind)


def make(op: Op, args: Sequence[Node], shape: Shape, kind: Kind, fold: bool = True) -> Node:
    """The interned node of `op`, or its value if all arguments are known."""
    key = (op, *[arg.serial for arg in args])
    node = _interned.get(key)
    if node is None:
        node = Node(op, tuple(args), shape, kind)
        if fold and all(arg.value is not None for arg in args):
            with np.errstate(all="ignore"):
                node = constant(np.asarray(op.numpy(node)(*[arg.value for arg in args]), kind.dtype))
        _interned[key] = node
    return node


def ancestors(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """All nodes that `outputs` are computed from, arguments first. `stop` nodes are listed but not entered."""
    seen = set(outputs)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            for arg in node.args:
                if arg not in seen:
                    seen.add(arg)
                    pending.append(arg)
    return sorted(seen, key=attrgetter("serial"))


def variables(outputs: Iterable[Node]) -> list[Node]:
    return [node for node in ancestors(outputs) if isinstance(node.op, Variable)]


def dependents(outputs: Iterable[Node], sources: Iterable[Node]) -> list[Node]:
    """The ancestors of `outputs` that are among `sources` or computed from them, arguments first."""
    reached = set(sources)
    if not reached:
        return []
    oldest = min(node.serial for node in reached)
    found = []
    for node in ancestors(outputs, lambda node: node.serial <= oldest):
        if node in reached or not reached.isdisjoint(node.args):
            reached.add(node)
            found.append(node)
    return found


def depends(node: Node, sources: Iterable[Node]) -> bool:
    return bool(dependents([node], sources))


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`outputs` with nodes replaced, all at once, by others of the same shape."""
    new = dict(replacements)
    for node in dependents(outputs, replacements):
        if node not in new:
            new[node] = node.op.rebuild(node, [new.get(arg, arg) for arg in node.args])
    return [new.get(node, node) for node in outputs]


def rewrite(outputs: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """`outputs` with `rule` applied to every node, after its arguments have been rewritten."""
    new: dict[Node, Node] = {}
    for node in ancestors(outputs):
        args = tuple(new[arg] for arg in node.args)
        new[node] = rule(node if args == node.args else node.op.rebuild(node, args))
    return [new[node] for node in outputs]


def frontier(outputs: Sequence[Node], sources: Iterable[Node]) -> list[Node]:
    """The largest unknown subexpressions of `outputs` that do not depend on `sources`."""
    inside = dependents(outputs, sources)
    members = set(inside)
    used = [*(arg for node in inside for arg in node.args), *outputs]
    return list(dict.fromkeys(node for node in used if node not in members and node.value is None))
