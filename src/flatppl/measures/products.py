"""Independent products: `joint`, `iid`, kernel broadcasts, and the Poisson process."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError, Refusal
from flatppl.measures.base import (
    Draw,
    Mass,
    Measure,
    OnDraw,
    Term,
    has_atoms_among_reals,
    lift_set,
    lift_terms,
    log_mass_in,
)
from flatppl.program import Kind, Node, Shape
from flatppl.values.cells import Cells
from flatppl.values.data import (
    Fields,
    Items,
    Record,
    Table,
    Tensor,
    Value,
    concatenated,
    expect,
    length_of,
    nodes_of,
    same_fields,
    select_rows,
    tensors,
    vector_of,
    with_nodes,
)
from flatppl.values.sets import ArraySet, Box, Constrained, Events, RecordSet, Set, product_of, split_like


def weakest(masses: Sequence[Mass]) -> Mass:
    return Mass.NULL if Mass.NULL in masses else max(masses)


def split_variate(x: Value, supports: Sequence[Set]) -> list[Value]:
    """The parts of a point whose `cat` it is."""
    whole = product_of(supports).conform(x, "the point")
    if isinstance(whole, Fields):
        return [Record({key: whole[key] for key in expect(s, RecordSet, "a part").fields}) for s in supports]
    arrays = [expect(support, ArraySet, "a part") for support in supports]
    parts = split_like(expect(whole, Tensor, "the point").node, [array.shape for array in arrays])
    return [Tensor(part, array.levels) for part, array in zip(parts, arrays, strict=True)]


@dataclass(eq=False)
class Joint(Measure):
    """With `names` the variate is a record of the components' variates; without, it is their `cat`."""

    components: tuple[Measure, ...]
    names: tuple[str, ...] | None = None
    name = "this joint measure"

    @property
    def mass(self) -> Mass:
        return weakest([component.mass for component in self.components])

    def split(self, x: Value) -> list[Value]:
        if self.names is None:
            return split_variate(x, [component.support() for component in self.components])
        record = expect(x, Record, "a point of a `joint` with names")
        same_fields(record.fields, self.names, "the point")
        return [record[name] for name in self.names]

    def support(self, at: Value | None = None) -> Set:
        parts: Sequence[Value | None] = [None] * len(self.components) if at is None else self.split(at)
        supports = [component.support(part) for component, part in zip(self.components, parts, strict=True)]
        return product_of(supports) if self.names is None else RecordSet(dict(zip(self.names, supports, strict=True)))

    def reference(self) -> tuple[object, ...]:
        references = tuple(item for component in self.components for item in component.reference())
        return references[:1] if isinstance(self.support(), ArraySet) and len(set(references)) == 1 else references

    def terms(self, x: Value) -> list[Term]:
        return [
            term
            for component, part in zip(self.components, self.split(x), strict=True)
            for term in component.terms(part)
        ]

    def log_mass(self) -> Node:
        if self.mass == Mass.NULL:  # also beside an infinite factor
            return super().log_mass()
        return reduce(P.add, [component.log_mass() for component in self.components])

    def log_mass_within(self, region: Set) -> Node:
        if (corners := _corners(region)) is None:
            return super().log_mass_within(region)
        parts = [_box_from(*own) for own in zip(*map(self.split, corners), strict=True)]
        return reduce(P.add, map(log_mass_in, self.components, parts, strict=True))

    def unfold(self, draw: Draw, on_draw: OnDraw) -> Value:
        parts = [
            component.unfold(draw.part(index, self.names[index] if self.names else None), on_draw)
            for index, component in enumerate(self.components)
        ]
        return joined(parts, self.names)


def joined(parts: Sequence[Value], names: Sequence[str] | None) -> Value:
    return concatenated(parts) if names is None else Record(dict(zip(names, parts, strict=True)))


def _corners(region: Set) -> list[Value] | None:
    """A product of intervals as four members: its lower and upper ends, and its two masks.

    Whatever takes a point apart then takes the region apart too.
    """
    boxes = [part for part in region.parts() if isinstance(part, Box)]
    template = region.template("")
    if len(boxes) != len(region.parts()) or len(boxes) != len(nodes_of(template)):
        return None
    return [
        with_nodes(template, [P.broadcast(getattr(box, attribute), box.shape) for box in boxes])
        for attribute in ("low", "high", "open_low", "is_discrete")
    ]


def _box_from(*corners: Value) -> Set:
    first = corners[0]
    if isinstance(first, Fields):
        parts = [expect(corner, Fields, "a corner") for corner in corners]
        rows = None if isinstance(first, Record) else length_of(first)
        return RecordSet({name: _box_from(*(part[name] for part in parts)) for name in first.fields}, rows)
    low, high, open_low, whole = (expect(corner, Tensor, "a corner").node for corner in corners)
    if open_low.value is None or whole.value is None:
        raise Refusal("the cells of this region differ in kind")
    kind, mask = (Kind.INT, False) if np.all(whole.value) else (Kind.REAL, whole.value)
    return Box(low, high, open_low.value, mask, shape=low.shape, levels=getattr(first, "levels", ()), kind=kind)


def enter_points(cells: Cells, x: Value, what: str) -> tuple[Cells, Value]:
    """A copy of the grid that also runs over the elements or rows of `x`, and one of those."""
    shapes: set[Shape] = {leaf.node.shape[: len(cells.shape)] for leaf in tensors(x)}
    if not isinstance(x, Tensor | Fields) or shapes != {cells.shape}:
        size = " x ".join(map(str, cells.shape))
        raise CompilationError(f"{what} has {size} elements, but the point given for it is {x.describe()}")
    cells = cells.copy()
    return cells, cells.enter(x)


@dataclass(eq=False)
class Product(Measure):
    """Independent cells. `each` is the measure of one, in terms of the variables of `cells`."""

    cells: Cells
    each: Measure

    def __post_init__(self) -> None:
        self.name = self.each.name

    @property
    def mass(self) -> Mass:
        return self.each.mass

    def support(self, at: Value | None = None) -> Set:
        cells, point = (self.cells, None) if at is None else enter_points(self.cells, at, "the measure")
        return lift_set(cells, self.each.support(point))

    def reference(self) -> tuple[object, ...]:
        return self.each.reference()

    def terms(self, x: Value) -> list[Term]:
        if isinstance(x, Items) and self.cells.shape == (len(x.items),):  # the events of several point processes
            own = [Product(self.cells.subset([index]), self.each) for index in range(len(x.items))]
            return [term for one, item in zip(own, x.items, strict=True) for term in one.terms(_alone(item))]
        cells, point = enter_points(self.cells, x, f"the array of {self.each.name}")
        return lift_terms(cells, self.each.terms(point))

    def log_mass(self) -> Node:
        return P.total(self.cells.lift_nodes([self.each.log_mass()])[0])

    def log_mass_within(self, region: Set) -> Node:
        each = self.each.support()
        if isinstance(each, Box) and not each.shape and not has_atoms_among_reals(self.each):
            is_ordered = isinstance(region, Constrained) and (region.constraint, region.shape) == (
                "ordered",
                self.cells.shape,
            )
            if is_ordered and each.kind == Kind.REAL and self._is_identical():
                return self.log_mass() - math.lgamma(self.cells.shape[0] + 1)  # all orders are equally likely
            if isinstance(region, Box):  # closed in every cell, so that one cell stands for all
                region = replace(
                    region, low=region.low if each.kind == Kind.REAL else region.whole_ends()[0], open_low=False
                )
        if (corners := _corners(region)) is None:
            return super().log_mass_within(region)
        cells, own = self.cells, []
        for corner in corners:
            cells, cell = enter_points(cells, corner, "the measure")
            pairs = zip(nodes_of(corner), nodes_of(cell), strict=True)
            own.append(with_nodes(cell, [_shared(array, one) for array, one in pairs]))
        return P.total(cells.lift_nodes([log_mass_in(self.each, _box_from(*own))])[0])

    def unfold(self, draw: Draw, on_draw: OnDraw) -> Value:
        """A table of independent fields is made of independent columns."""
        if not isinstance(self.each, Joint) or self.each.names is None:
            return on_draw(draw, self)
        columns = zip(self.each.names, self.each.components, strict=True)
        return Table({name: Product(self.cells, each).unfold(draw.part(name, name), on_draw) for name, each in columns})

    def _is_identical(self) -> bool:
        return not P.depends(self.each.log_density(self.each.support().template("")), self.cells.variables)

    def unfold_cells(self, apart: Sequence[int], draw: Draw, on_draw: OnDraw) -> Value:
        """A variate in which each of the cells `apart` is one draw, and the others together are one more."""
        rest = np.setdiff1d(np.arange(self.cells.shape[0]), apart).tolist()
        groups = [[position] for position in apart] + ([rest] if rest else [])
        parts = [on_draw(draw.part(group[0]), Product(self.cells.subset(group), self.each)) for group in groups]
        whole = with_nodes(parts[0], map(P.concatenate, zip(*map(nodes_of, parts), strict=True)))
        return select_rows(whole, np.argsort([*apart, *rest]))


def _alone(item: Value) -> Value:
    return vector_of([expect(item, Tensor, "each element of the point", "an array")])


def _shared(array: Node, cell: Node) -> Node:
    """The constant that all cells of `array` hold, if there is one; else `cell`."""
    value = P.uniform_value(array)
    return cell if value is None else P.broadcast(P.cast(value, array.kind), cell.shape)


@dataclass(eq=False)
class PoissonProcess(Measure):
    intensity: Measure
    name = "`PoissonProcess`"

    @property
    def mass(self) -> Mass:
        return Mass.NORMALIZED

    def support(self, at: Value | None = None) -> Set:
        return Events(self.intensity.support())

    def reference(self) -> tuple[object, ...]:
        return ("events", *self.intensity.reference())

    def terms(self, x: Value) -> list[Term]:
        events = Product(Cells((length_of(x),)), self.intensity).terms(x)
        return [*(replace(term, family=None) for term in events), Term(-self.intensity.total_mass())]
