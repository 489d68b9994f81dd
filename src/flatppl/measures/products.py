"""Independent products: `joint`, `iid`, kernel broadcasts, and the Poisson process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from flatppl import program as P
from flatppl.errors import CompilationError
from flatppl.measures.base import Mass, Measure, Term, lift_set, lift_terms
from flatppl.program import Node, Shape
from flatppl.values.cells import Cells
from flatppl.values.data import Fields, Record, Tensor, Value, expect, length_of, same_fields, tensors
from flatppl.values.sets import ArraySet, Events, RecordSet, Set, product_of, split_like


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
        return reduce(P.add, [component.log_mass() for component in self.components])


def named_joint(components: Mapping[str, Measure]) -> Joint:
    return Joint(tuple(components.values()), tuple(components))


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
        cells, point = enter_points(self.cells, x, f"the array of {self.each.name}")
        return lift_terms(cells, self.each.terms(point))

    def log_mass(self) -> Node:
        return P.total(self.cells.lift_nodes([self.each.log_mass()])[0])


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
