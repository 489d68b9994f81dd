"""Dependent products: `markovchain` and `kscan`."""

from __future__ import annotations

from dataclasses import dataclass

from flatppl import program as P
from flatppl.measures.base import Mass, Measure, Term, lift_terms
from flatppl.measures.products import enter_points
from flatppl.values.cells import Cells
from flatppl.values.data import Value, expect, nodes_of, stand_in, with_nodes
from flatppl.values.functions import Callback
from flatppl.values.sets import Box, Set, type_of


@dataclass(eq=False)
class MarkovChain(Measure):
    """`length` steps of `kernel` from `first`. With `sequence`, each step also gets its element."""

    kernel: Callback
    first: Value
    length: int
    sequence: Value | None = None
    name = "this chain"

    def step(self, state: Value, cells: Cells) -> Measure:
        own = [state] if self.sequence is None else [state, cells.enter(self.sequence)]
        return expect(self.kernel(*own), Measure, "the result of the chain's kernel")

    def _any_step(self) -> Measure:
        cells = Cells((self.length,))
        return self.step(self.step(stand_in(self.first, "state"), cells).support().template("state"), cells)

    @property
    def mass(self) -> Mass:
        return Mass.NORMALIZED if self._any_step().mass == Mass.NORMALIZED else Mass.UNKNOWN

    def support(self, at: Value | None = None) -> Set:
        return self._any_step().support().map_boxes(Box.widened).power((self.length,))

    def reference(self) -> tuple[object, ...]:
        return self._any_step().reference()

    def terms(self, x: Value) -> list[Term]:
        """The path is known, so all steps are scored at once against the path shifted by one."""
        cells, point = enter_points(Cells((self.length,)), x, "the chain")
        if not self.length:
            return []
        first = type_of(point).conform(self.first, "the chain's first state")
        shifted = [
            P.concatenate([P.expand(start, 0), P.section(path, 0, self.length - 1)])
            for start, path in zip(nodes_of(first), nodes_of(x), strict=True)
        ]
        return lift_terms(cells, self.step(cells.enter(with_nodes(x, shifted)), cells).terms(point))
