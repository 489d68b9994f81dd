"""The counts of a Poisson process in bins."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flatppl import program as P
from flatppl.measures.base import Mass, Measure, Term, log_mass_in
from flatppl.measures.discrete import Poisson
from flatppl.measures.family import Distribution
from flatppl.measures.products import Product
from flatppl.program import Node
from flatppl.values.cells import Cells
from flatppl.values.data import Value
from flatppl.values.sets import NONNEGINTEGERS, RecordSet, Set, interval

_below = P.Elementwise("next_below", lambda xp, x: xp.where(x == 0, -1e-30, xp.nextafter(x, -np.inf)))


@dataclass(eq=False)
class BinnedPoissonProcess(Measure):
    """`edges` has one vector for each field of an event, or one under the name None for scalar events."""

    edges: Mapping[str | None, Node]
    intensity: Measure
    name = "`BinnedPoissonProcess`"

    @property
    def mass(self) -> Mass:
        return Mass.NORMALIZED

    @property
    def shape(self) -> P.Shape:
        return tuple(edges.size - 1 for edges in self.edges.values())

    def support(self, at: Value | None = None) -> Set:
        return NONNEGINTEGERS.power(self.shape)

    def counts(self) -> Product:
        """The same measure, as independent Poisson counts."""
        cells, sides = Cells(self.shape), {}
        for axis, (name, edges) in enumerate(self.edges.items()):
            low, high = P.variable("a bin edge"), P.variable("a bin edge")
            cells.spread_along(axis, low, P.section(edges, 0, edges.size - 1))
            cells.spread_along(axis, high, self._upper_ends(edges))
            sides[name] = interval(low, high)
        region = sides[None] if None in sides else RecordSet({str(name): side for name, side in sides.items()})
        rate = self._rate(self.intensity, region)
        return Product(cells, Distribution(Poisson, (rate,)))

    def _upper_ends(self, edges: Node) -> Node:
        """An atom on an inner edge belongs to the bin above, so the bin below ends just short of it."""
        inner, last = P.section(edges, 1, edges.size - 1), P.section(edges, edges.size - 1, edges.size)
        if any("counting" in summand.reference() for summand in self.intensity.summands()):
            held = P.frozen(inner)
            inner = inner - (held - _below(held))
        return P.concatenate([inner, last])

    @staticmethod
    def _rate(intensity: Measure, region: Set) -> Node:
        """Weights stay out of the logarithm, since a yield may be zero."""
        rate = P.constant(0.0)
        for summand in intensity.summands():
            weight, rest = summand.split_weight()
            rate = rate + weight * P.exp(log_mass_in(rest, region))
        return rate

    def terms(self, x: Value) -> list[Term]:
        return self.counts().terms(x)
