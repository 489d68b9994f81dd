"""Lebesgue, counting and point measures."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError
from flatppl.measures.base import Draw, Mass, Measure, OnDraw, Term
from flatppl.program import Kind, Node
from flatppl.values.data import Fields, Tensor, Text, Value, elements, expect, length_of, nodes_of
from flatppl.values.sets import ArraySet, Box, Set, intersection, intersects_exactly, singleton, type_of


def indicator(condition: Node) -> Term:
    """The term that is 0 where `condition` holds and minus infinity elsewhere."""
    return Term(P.where(condition, 0.0, -math.inf))


def _is_bounded(part: ArraySet) -> bool:
    if not isinstance(part, Box):
        return bool(np.isfinite(part.log_volume().value))
    ends = [end.value for end in (part.low, part.high)]
    return not any(end is not None and np.isinf(end).any() for end in ends)


def is_bounded(region: Set) -> bool:
    """Whether no bound is known to be infinite."""
    return bool(region.parts()) and all(_is_bounded(part) for part in region.parts())


@dataclass(eq=False)
class Flat(Measure):
    """Density 1 on a set: Lebesgue measure, or counting measure on a set of integers."""

    region: Set
    name = "a Lebesgue or counting measure"

    @property
    def mass(self) -> Mass:
        return Mass.FINITE if is_bounded(self.region) else Mass.LOCALLY_FINITE

    def support(self, at: Value | None = None) -> Set:
        return self.region

    def terms(self, x: Value) -> list[Term]:
        return [indicator(self.region.contains(self.region.conform(x, "the point")))]

    def log_mass(self) -> Node:
        return self.region.log_volume()

    def log_mass_within(self, region: Set) -> Node:
        if not intersects_exactly(self.region, region):
            return super().log_mass_within(region)
        return intersection(self.region, region).log_volume()


def counting(region: Set) -> Flat:
    return Flat(region.map_boxes(lambda box: replace(box, kind=min(box.kind, Kind.INT))))


def _is_same(value: Value, x: Value) -> Node:
    what = "a point of `Dirac`"
    if isinstance(value, Text):
        return P.constant(value.text == expect(x, Text, what, "a string").text)
    x = type_of(value).conform(x, what)
    if isinstance(value, Tensor):
        return P.all_of(P.equal(nodes_of(x)[0], value.node))
    if isinstance(value, Fields):
        pairs = [(field, expect(x, Fields, what)[name]) for name, field in value.fields.items()]
    elif length_of(value) == length_of(x):
        pairs = list(zip(elements(value), elements(x), strict=True))
    else:
        raise CompilationError(f"{what} must have {length_of(value)} elements, not {length_of(x)}")
    return reduce(P.logical_and, [_is_same(*pair) for pair in pairs], P.constant(True))


@dataclass(eq=False)
class Dirac(Measure):
    value: Value
    name = "`Dirac`"

    @property
    def mass(self) -> Mass:
        return Mass.NORMALIZED

    def support(self, at: Value | None = None) -> Set:
        return singleton(self.value)

    def terms(self, x: Value) -> list[Term]:
        return [indicator(_is_same(self.value, x))]

    def log_mass_within(self, region: Set) -> Node:
        return indicator(region.contains(self.value)).log_density

    def unfold(self, draw: Draw, on_draw: OnDraw) -> Value:
        return self.value

    def reference(self) -> tuple[object, ...]:
        return ("counting",) * len(nodes_of(self.value))
