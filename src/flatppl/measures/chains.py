"""Dependent products: `jointchain`, `kchain`, `markovchain` and `kscan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.measures.base import Draw, Mass, Measure, OnDraw, Origin, Term, lift_set, origin_of
from flatppl.measures.factors import Pattern
from flatppl.measures.fundamental import Dirac, indicator
from flatppl.measures.law import Network
from flatppl.measures.products import Joint, Product, enter_points, joined, split_variate
from flatppl.measures.solving import as_drawn
from flatppl.program import Kind
from flatppl.values.cells import Cells
from flatppl.values.data import Value, element, expect, nodes_of, stand_in, with_nodes
from flatppl.values.functions import Callback
from flatppl.values.sets import Set, type_of


@dataclass(eq=False)
class Chain:
    """Draws from `first`, and then from each step, which is given all the earlier variates."""

    first: Measure
    steps: Sequence[Callable[[Sequence[Value]], Measure]]
    names: tuple[str, ...] | None = None
    keeps_all: bool = True

    def draw(self, index: int) -> Draw:
        return Draw(index, Origin(self.names[index] if self.names else f"step {index + 1}", origin_of(self.first).span))

    @property
    def pattern(self) -> Pattern:
        if not self.keeps_all:
            return self.draw(len(self.steps))
        return {name: self.draw(index) for index, name in enumerate(self.names)} if self.names else None

    def run(self, on_draw: OnDraw) -> Value:
        values = [on_draw(self.draw(0), self.first)]
        for index, step in enumerate(self.steps, 1):
            values.append(on_draw(self.draw(index), step(values)))
        return joined(values, self.names) if self.keeps_all else values[-1]


@dataclass(eq=False)
class JointChain(Network):
    """A chain that keeps all its variates, so that its density needs no integral."""

    expression: Chain
    name = "this chain"

    @property
    def mass(self) -> Mass:
        later = [factor.measure.mass for factor in self._free_trace.factors.values()][1:]
        return self.expression.first.mass if all(mass == Mass.NORMALIZED for mass in later) else Mass.UNKNOWN

    def _at(self, x: Value) -> Joint:
        """The independent product that has the same density and bounds at `x`."""
        chain = self.expression
        supports = [factor.support for factor in self._free_trace.factors.values()]
        parts = split_variate(x, supports) if chain.names is None else Joint((), chain.names).split(x)
        parts = list(map(as_drawn, parts, supports, strict=True))
        return Joint((chain.first, *(step(parts[:index]) for index, step in enumerate(chain.steps, 1))), chain.names)

    def support(self, at: Value | None = None) -> Set:
        if at is not None:
            return self._at(at).support(at)
        trace = self._free_trace
        whole = Joint(tuple(factor.measure for factor in trace.factors.values()), self.expression.names).support()
        return whole.map_boxes(lambda box: box.widened(trace.unknowns))

    def reference(self) -> tuple[object, ...]:
        return Joint(tuple(x.measure for x in self._free_trace.factors.values()), self.expression.names).reference()

    def terms(self, x: Value) -> list[Term]:
        trace = self._free_trace
        points = [step.value for step, _, _ in trace.factors.values() if isinstance(step, Dirac)]
        if reals := [node for point in points for node in nodes_of(point) if node.kind >= Kind.REAL]:
            continuous = {node for node in trace.unknowns if node.kind >= Kind.REAL} - trace.atomic()
            if P.dependents(reals, continuous):
                raise Refusal("this chain is singular: a continuous step determines a later one, so it has no density")
        return self._at(x).terms(x)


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
        cells, state = Cells((self.length,)), stand_in(self.first, "state")
        state = self.step(state, cells).support().template("state")
        # Bounds that read the previous state are widened, since an array's set cannot read the array itself.
        each = self.step(state, cells).support().map_boxes(lambda box: box.widened(nodes_of(state)))
        return lift_set(cells, each)

    def reference(self) -> tuple[object, ...]:
        return self._any_step().reference()

    def terms(self, x: Value) -> list[Term]:
        if not self.length:
            enter_points(Cells((0,)), x, "the chain")
            return []
        terms = self._given(x).terms(x)
        # An impossible state settles the density, although it may make the next step's parameters invalid.
        if all(node.value is not None for node in nodes_of(x)):
            possible = self.support().contains(x)
            return [*terms, indicator(possible)] if P.uniform_value(possible) == 0 else terms
        return terms

    def _given(self, x: Value) -> Product:
        """The path is known, so all steps are scored at once against the path shifted by one."""
        cells, _ = enter_points(Cells((self.length,)), x, "the chain")
        x = as_drawn(x, self.support())
        first = type_of(element(x, 0)).conform(self.first, "the chain's first state")
        shifted = [
            P.concatenate([P.expand(start, 0), P.section(path, 0, self.length - 1)])
            for start, path in zip(nodes_of(first), nodes_of(x), strict=True)
        ]
        return Product(cells, self.step(cells.enter(with_nodes(x, shifted)), cells))
