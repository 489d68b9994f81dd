"""Sets: the domains of inputs, the supports of measures, and regions.

A set also says what type and shape its members have, so it is the type of a variate.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError, Refusal, Unknown
from flatppl.program import Kind, Node, Shape
from flatppl.values.data import (
    Fields,
    Record,
    Table,
    Tensor,
    Value,
    checked_shape,
    expect,
    merged_fields,
    relabelled,
    same_fields,
    tensor,
)


class Set(Value):
    def describe(self) -> str:
        return "a set"

    def template(self, name: str) -> Value:
        """A member whose numbers are new variables."""
        raise NotImplementedError

    def conform(self, value: Value, what: str) -> Value:
        """`value`, checked to have the structure and shape of a member."""
        raise NotImplementedError

    def contains(self, value: Value) -> Node:
        raise NotImplementedError

    def power(self, shape: Shape) -> Set:
        """Arrays of members; tables, if members are records."""
        raise Refusal("arrays of members of this set are not supported")

    def log_volume(self) -> Node:
        """Of Lebesgue measure on it, or of counting measure if its members are integers."""
        raise Refusal("this set has no volume")

    def map_boxes(self, function: Callable[[Box], Box]) -> Set:
        return self

    def parts(self) -> list[ArraySet]:
        """The sets of scalars and arrays that it is a product of."""
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class ArraySet(Set):
    """A set of scalars, or of arrays of one shape."""

    shape: Shape = ()
    levels: tuple[int, ...] = ()
    kind: Kind = Kind.REAL

    def template(self, name: str) -> Value:
        return Tensor(P.variable(name, self.shape, self.kind), self.levels)

    def conform(self, value: Value, what: str) -> Tensor:
        if (
            not isinstance(value, Tensor)
            or value.node.shape != self.shape
            or value.node.kind > max(self.kind, Kind.REAL)
        ):
            raise CompilationError(f"{what} must be {self.template('').describe()}, not {value.describe()}")
        return Tensor(value.node, self.levels)

    def inside(self, x: Node) -> Node:
        """Whether each element keeps the constraints that concern it."""
        raise NotImplementedError

    def contains(self, value: Value) -> Node:
        return P.all_of(self.inside(self.conform(value, "a member of this set").node))

    def power(self, shape: Shape) -> ArraySet:
        return replace(self, shape=checked_shape(shape + self.shape), levels=(len(shape), *self.levels))

    def parts(self) -> list[ArraySet]:
        return [self]


@dataclass(frozen=True, eq=False)
class Box(ArraySet):
    """Each element lies between two bounds. The bounds and the two masks broadcast to `shape`."""

    low: Node
    high: Node
    #: Where the lower bound itself is left out.
    open_low: Any = False
    #: In a real array, where only whole numbers belong.
    whole: Any = False
    #: Whether it only encloses a set of fewer dimensions, such as a shifted simplex.
    is_hull: bool = False

    def template(self, name: str) -> Value:
        low, high = P.value_range(self.low, True)[0], P.value_range(self.high, True)[1]
        return Tensor(P.variable(name, self.shape, self.kind, low, high), self.levels)

    def inside(self, x: Node) -> Node:
        if x.kind == Kind.COMPLEX:
            return P.constant(True)
        inside = P.at_least(x, self.low) & P.at_least(self.high, x)
        if np.any(self.open_low):
            inside = inside & P.where(self.open_low, P.at_least(x, self.low, strict=True), True)
        if x.kind == Kind.REAL and np.any(self.is_discrete):
            inside = inside & P.where(self.is_discrete, P.equal(x, P.floor(x)) & P.isfinite(x), True)
        return P.broadcast(inside, x.shape)

    @property
    def is_discrete(self) -> Any:
        return self.whole | (self.kind < Kind.REAL)

    def whole_ends(self) -> tuple[Node, Node]:
        """The least and the greatest integer inside."""
        return P.where(self.open_low, P.floor(self.low) + 1, P.ceil(self.low)), P.floor(self.high)

    def log_volume(self) -> Node:
        first, last = self.whole_ends()
        width = P.where(self.is_discrete, last - first + 1, self.high - self.low)
        return P.total(P.broadcast(P.log(P.maximum(width, 0.0)), self.shape))

    def map_boxes(self, function: Callable[[Box], Box]) -> Set:
        return function(self)

    def widened(self, variables: Collection[Node] | None = None) -> Box:
        """With constant bounds, as tight as the declared sets of the inputs allow.

        With `variables`, only the bounds that read one of them change.
        """

        def widest(end: Node, side: int) -> Node:
            stays = end.value is not None or (variables is not None and not P.depends(end, variables))
            return end if stays else P.constant(P.value_range(end, True)[side])

        return replace(self, low=widest(self.low, 0), high=widest(self.high, 1))


def interval(low: P.Operand, high: P.Operand, kind: Kind = Kind.REAL, open_low: bool = False) -> Box:
    return Box(P.cast(low, Kind.REAL), P.cast(high, Kind.REAL), open_low, kind=kind)


REALS = interval(-math.inf, math.inf)
POSREALS = interval(0, math.inf, open_low=True)
NONNEGREALS = interval(0, math.inf)
UNITINTERVAL = interval(0, 1)
INTEGERS = interval(-math.inf, math.inf, Kind.INT)
POSINTEGERS = interval(1, math.inf, Kind.INT)
NONNEGINTEGERS = interval(0, math.inf, Kind.INT)
BOOLEANS = interval(0, 1, Kind.BOOL)
COMPLEXES = interval(-math.inf, math.inf, Kind.COMPLEX)
NAMED_SETS = {
    "reals": REALS,
    "posreals": POSREALS,
    "nonnegreals": NONNEGREALS,
    "unitinterval": UNITINTERVAL,
    "integers": INTEGERS,
    "posintegers": POSINTEGERS,
    "nonnegintegers": NONNEGINTEGERS,
    "booleans": BOOLEANS,
    "complexes": COMPLEXES,
}

Constraint = Literal["stdsimplex", "ordered", "zerosum", "corrcholesky", "correlation", "posdef"]


@dataclass(frozen=True, eq=False)
class Constrained(ArraySet):
    """Vectors, or matrices, whose entries are tied together. Any further axes in front are independent copies."""

    constraint: Constraint

    @property
    def rank(self) -> int:
        return 1 if self.constraint in ("stdsimplex", "ordered", "zerosum") else 2

    def template(self, name: str) -> Value:
        if self.constraint != "stdsimplex":
            return super().template(name)
        return Tensor(P.variable(name, self.shape, Kind.REAL, 0.0, 1.0, is_simplex=True), self.levels)

    def inside(self, x: Node) -> Node:
        """Equalities are not tested, since rounding breaks them."""
        n = self.shape[-1]
        if self.constraint == "ordered":
            return P.concatenate(
                [~P.isnan(P.section(x, 0, 1, -1)), P.section(x, 1, n, -1) > P.section(x, 0, n - 1, -1)], -1
            )
        if self.constraint == "corrcholesky":
            return (x > 0) | ~np.eye(n, dtype=bool)
        if self.rank == 2:
            one = P.variable("matrix", (n, n))
            lanes = P.reshape(P.cast(x, Kind.REAL), (x.size // n**2, n, n))
            return P.reshape(P.vectorize([~P.isnan(P.cholesky(one))], {one: lanes}, lanes.shape[0])[0], x.shape)
        return x >= 0 if self.constraint == "stdsimplex" else ~P.isnan(x)

    def log_volume(self) -> Node:
        n = self.shape[-1]
        if self.rank == 2:
            return super().log_volume()
        each = (
            -math.lgamma(n) if self.constraint == "stdsimplex" or (n, self.constraint) == (1, "zerosum") else math.inf
        )
        return P.constant(each * math.prod(self.shape[:-1]))


def constrained(constraint: Constraint, *shape: int) -> Constrained:
    return Constrained(constraint, shape=checked_shape(shape), levels=(len(shape),))


@dataclass(frozen=True, eq=False)
class Joined(ArraySet):
    """Vectors made of one member of each piece, end to end along the last axis."""

    pieces: tuple[ArraySet, ...]

    def split(self, x: Node) -> list[Node]:
        return split_like(x, [piece.shape[len(self.shape) - 1 :] for piece in self.pieces], len(self.shape) - 1)

    def inside(self, x: Node) -> Node:
        parts = [piece.inside(part) for piece, part in zip(self.pieces, self.split(x), strict=True)]
        return P.concatenate([part if part.ndim == x.ndim else P.expand(part) for part in parts], -1)

    def power(self, shape: Shape) -> ArraySet:
        return replace(super().power(shape), pieces=tuple(piece.power(shape) for piece in self.pieces))  # type: ignore[call-arg]

    def log_volume(self) -> Node:
        return reduce(P.add, [piece.log_volume() for piece in self.pieces])

    def map_boxes(self, function: Callable[[Box], Box]) -> Set:
        return replace(self, pieces=tuple(expect(p.map_boxes(function), ArraySet, "a piece") for p in self.pieces))

    def parts(self) -> list[ArraySet]:
        return [part for piece in self.pieces for part in piece.parts()]


def split_like(x: Node, shapes: Sequence[Shape], axis: int = 0) -> list[Node]:
    """Undoes `cat`: consecutive scalars or vectors along `axis`."""
    parts, start = [], 0
    for shape in shapes:
        parts.append(P.section(x, start, start + shape[0], axis) if shape else P.take(x, start, axis))
        start += shape[0] if shape else 1
    return parts


@dataclass(frozen=True, eq=False)
class RecordSet(Set):
    """Records; or, with `rows`, tables whose columns are members of `fields`."""

    fields: Mapping[str, Set]
    rows: int | None = None

    @property
    def container(self) -> type[Fields]:
        return Record if self.rows is None else Table

    def template(self, name: str) -> Value:
        return self.container(
            {key: field.template(f"{name}.{key}" if name else key) for key, field in self.fields.items()}
        )

    def conform(self, value: Value, what: str) -> Fields:
        given = expect(value, Record if self.rows is None else Fields, what, f"a {self.container.__name__.lower()}")
        same_fields(given.fields, self.fields, what)
        return self.container(
            {key: field.conform(given[key], f"`{key}` of {what}") for key, field in self.fields.items()}
        )

    def contains(self, value: Value) -> Node:
        given = self.conform(value, "a member of this set")
        return reduce(P.logical_and, [field.contains(given[key]) for key, field in self.fields.items()])

    def power(self, shape: Shape) -> Set:
        if len(shape) > 1 or self.rows is not None:
            raise CompilationError("records can only be collected along one axis, as a table")
        return RecordSet({key: field.power(shape) for key, field in self.fields.items()}, shape[0])

    def log_volume(self) -> Node:
        return reduce(P.add, [field.log_volume() for field in self.fields.values()])

    def map_boxes(self, function: Callable[[Box], Box]) -> Set:
        return replace(self, fields={key: field.map_boxes(function) for key, field in self.fields.items()})

    def parts(self) -> list[ArraySet]:
        return [part for field in self.fields.values() for part in field.parts()]


@dataclass(frozen=True, eq=False)
class Events(Set):
    """Vectors or tables of any length: the variate of a point process."""

    event: Set

    def template(self, name: str) -> Value:
        raise Unknown(f"the length of `{name}` is random, so nothing can be computed from it in advance")

    def conform(self, value: Value, what: str) -> Value:
        return value


class Anything(Set):
    def template(self, name: str) -> Value:
        raise Unknown(f"`{name}` is declared as `anything`, which gives it no type or shape")

    def conform(self, value: Value, what: str) -> Value:
        return value

    def contains(self, value: Value) -> Node:
        return P.constant(True)


ANYTHING = Anything()


def product_of(sets: Sequence[Set]) -> Set:
    """The set of the `cat` of one member of each."""
    records = [s for s in sets if isinstance(s, RecordSet) and s.rows is None]
    if len(records) == len(sets):
        return RecordSet(merged_fields(record.fields for record in records))
    arrays = [s for s in sets if isinstance(s, ArraySet) and s.levels[:1] in ((), (1,))]
    if len(arrays) < len(sets) or len({(s.levels, s.shape[1:]) for s in arrays}) > 1:
        raise CompilationError(
            "positional parts must be all scalars, all vectors or all records; name them to mix kinds"
        )
    lengths = [s.shape[0] if s.shape else 1 for s in arrays]
    shape, levels, kind = (sum(lengths), *arrays[0].shape[1:]), arrays[0].levels or (1,), max(s.kind for s in arrays)
    boxes = [s for s in arrays if isinstance(s, Box) and (s.kind == Kind.COMPLEX) == (kind == Kind.COMPLEX)]
    if len(boxes) < len(arrays):
        if len(shape) > 1:
            raise Refusal("a positional product of nested constrained sets is not supported")
        return Joined(tuple(arrays), shape=shape, levels=levels, kind=kind)

    def joined(attribute: str) -> Node:
        return P.concatenate([P.broadcast(getattr(box, attribute), box.shape or (1,)) for box in boxes])

    masks = joined("open_low").value, joined("is_discrete").value
    is_hull = any(box.is_hull for box in boxes)
    return Box(joined("low"), joined("high"), *masks, is_hull, shape=shape, levels=levels, kind=kind)


def type_of(value: Value) -> Set:
    """The widest set whose members have the type of `value`."""
    if isinstance(value, Fields):
        rows = value.rows if isinstance(value, Table) else None
        return RecordSet({name: type_of(item) for name, item in value.fields.items()}, rows)
    if not isinstance(value, Tensor):
        return ANYTHING
    box = {Kind.BOOL: BOOLEANS, Kind.INT: INTEGERS, Kind.REAL: REALS, Kind.COMPLEX: COMPLEXES}[value.node.kind]
    return replace(box, shape=value.node.shape, levels=value.levels)


def enclosing(value: Value) -> Set:
    """A set that holds every value that `value` can take, given the declared sets of the inputs."""
    if isinstance(value, Fields):
        return replace(
            expect(type_of(value), RecordSet, "it"), fields={k: enclosing(v) for k, v in value.fields.items()}
        )
    widest = type_of(value)
    if not isinstance(value, Tensor) or not isinstance(widest, Box):
        return widest
    low, high = P.value_range(value.node, declared=True)
    return replace(widest, low=P.constant(low), high=P.constant(high))


def intersection(a: Set, b: Set) -> Set:
    """A set of `a`'s type that holds all members of both. It is exact for boxes."""
    if isinstance(a, RecordSet) and isinstance(b, RecordSet):
        same_fields(b.fields, a.fields, "the region")
        return replace(a, fields={key: intersection(field, b.fields[key]) for key, field in a.fields.items()})
    if isinstance(a, Box) and isinstance(b, Box):
        a_binds, b_binds = (P.constant(True) if (x := p.low >= q.low).value is None else x for p, q in ((a, b), (b, a)))
        open_low = (a.open_low & a_binds.value) | (b.open_low & b_binds.value)
        return replace(
            a, low=_tighter(P.maximum, a.low, b.low), high=_tighter(P.minimum, a.high, b.high), open_low=open_low
        )
    return b if isinstance(a, Box) and isinstance(b, Constrained | Joined) and a.kind == b.kind else a


def intersects_exactly(a: Set, b: Set) -> bool:
    """Whether `intersection(a, b)` holds nothing but members of both."""
    if isinstance(a, RecordSet) and isinstance(b, RecordSet):
        same_fields(b.fields, a.fields, "the region")
        return all(intersects_exactly(field, b.fields[key]) for key, field in a.fields.items())
    return (
        isinstance(a, Box)
        and isinstance(b, Box)
        and a.shape == b.shape
        and bool(np.all(a.is_discrete >= b.is_discrete))
    )


def _tighter(choose: P.Elementwise, a: Node, b: Node) -> Node:
    idle = -math.inf if choose is P.maximum else math.inf
    return a if P.uniform_value(b) == idle else b if P.uniform_value(a) == idle else choose(a, b)


def hull(a: Set, b: Set) -> Set:
    """A set that holds both, which must have members of one type."""
    if isinstance(a, Events | Anything):
        return a
    b.conform(a.template(""), "the variate of each component")
    if isinstance(a, RecordSet) and isinstance(b, RecordSet):
        return replace(a, fields={key: hull(field, b.fields[key]) for key, field in a.fields.items()})
    if isinstance(a, Box) and isinstance(b, Box):
        low, high = P.minimum(a.low, b.low), P.maximum(a.high, b.high)
        return replace(a, low=low, high=high, open_low=a.open_low & b.open_low, kind=max(a.kind, b.kind))
    if isinstance(a, Constrained) and isinstance(b, Constrained) and a.constraint == b.constraint:
        return a
    return type_of(a.template(""))


def singleton(value: Value) -> Set:
    if isinstance(value, Fields):
        return replace(
            expect(type_of(value), RecordSet, "it"), fields={k: singleton(v) for k, v in value.fields.items()}
        )
    widest = type_of(value)
    if not isinstance(value, Tensor) or not isinstance(widest, Box) or widest.kind == Kind.COMPLEX:
        return widest
    point = tensor(P.cast(value.node, Kind.REAL)).node
    return replace(widest, low=point, high=point)


def relabelled_set(product: Set, names: Sequence[str]) -> RecordSet:
    """The set of the relabelled members. Constraints between the entries of a vector are lost."""
    relabelled(product.template(""), names)
    if isinstance(product, RecordSet):
        return replace(product, fields=dict(zip(names, product.fields.values(), strict=True)))
    whole = expect(product, ArraySet, "the set")
    if not whole.shape:
        return RecordSet({names[0]: whole})
    if not isinstance(whole, Box):
        return expect(enclosing(relabelled(whole.template(""), names)), RecordSet, "the set")

    def entry(index: int) -> Box:
        low, high = (P.take(P.broadcast(end, whole.shape), index) for end in (whole.low, whole.high))
        masks = (np.broadcast_to(mask, whole.shape)[index] for mask in (whole.open_low, whole.whole))
        return Box(low, high, *masks, shape=whole.shape[1:], levels=whole.levels[1:], kind=whole.kind)

    return RecordSet({name: entry(index) for index, name in enumerate(names)})
