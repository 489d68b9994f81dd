"""Sums of measures: mixtures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, reduce

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.measures.base import Draw, Mass, Measure, OnDraw, Term, lift_set, log_mass_in, summed, without_latents
from flatppl.measures.family import Distribution
from flatppl.measures.fundamental import Dirac, Flat, counting
from flatppl.measures.likelihood import Posterior
from flatppl.measures.maps import Pushforward
from flatppl.measures.weights import Derived, Scaled, Weighted
from flatppl.program import Kind, Node
from flatppl.values.cells import Cells
from flatppl.values.data import Value, nodes_of, with_nodes
from flatppl.values.sets import Box, Set, hull, interval


def _nonnegative(weight: Node) -> Node:
    weight = P.cast(weight, Kind.REAL)
    return P.valid_if(P.at_least(weight, 0), weight)


def _dropped_at_zero(weights: Node, logs: Node) -> Node:
    """A component whose weight is known to be zero drops out, even where its density is infinite."""
    return logs if weights.value is None else P.where(P.equal(weights, 0), -P.INF, logs)


def _in_unit_interval(weight: Node) -> bool:
    low, high = P.value_range(weight, declared=True)
    return low >= 0 and high <= 1


def sums_to_one(weights: Node) -> bool:
    """Whether a vector of weights is known to be a simplex: declared as one, or literals whose decimals add up."""
    if weights.value is not None:
        values = [float(value) for value in weights.value.flat]
        return all(0 <= value <= 1 for value in values) and sum(Fraction(repr(value)) for value in values) == 1
    if weights.op is P.div and weights.args[1] is P.total(weights.args[0]):
        return P.value_range(weights.args[0], declared=True)[0] >= 0
    if weights.op is P.exp and (logs := weights.args[0]).op is P.sub:  # `softmax`
        return logs.args[1] is P.logsumexp(logs.args[0])
    return isinstance(weights.op, P.Variable) and weights.op.is_simplex and weights.ndim == 1


def _are_probabilities(weights: Sequence[Node]) -> bool:
    if len(weights) == 2 and any(1 - a is b and _in_unit_interval(a) for a, b in (weights, weights[::-1])):
        return True
    taken = [source for weight in weights if (source := P.gathered(weight))]
    if len(taken) == len(weights):
        weights = [
            weight
            for _, weight in sorted(
                zip([int(at.value) for _, at in taken], weights, strict=True), key=lambda pair: pair[0]
            )
        ]
    return sums_to_one(P.stack(weights))


@dataclass(eq=False)
class Superposition(Measure):
    components: tuple[Measure, ...]
    name = "this superposition"

    def _split(self) -> tuple[list[Node], list[Measure]]:
        pairs = [component.split_weight() for component in self.components]
        return [weight for weight, _ in pairs], [rest for _, rest in pairs]

    @cached_property
    def mass(self) -> Mass:
        weights, rests = self._split()
        if all(rest.mass == Mass.NORMALIZED for rest in rests) and _are_probabilities(weights):
            return Mass.NORMALIZED
        weakest = max(component.mass for component in self.components)
        return Mass.FINITE if weakest == Mass.NORMALIZED else weakest

    def support(self, at: Value | None = None) -> Set:
        return reduce(hull, [component.support(at) for component in self.components])

    def reference(self) -> tuple[object, ...]:
        references = {component.reference() for component in self.components}
        if len(references) > 1:
            raise Refusal(
                "these components have no common reference measure (discrete and continuous, say), "
                "so their sum has no density"
            )
        return references.pop()

    def summands(self) -> Sequence[Measure]:
        return [summand for component in self.components for summand in component.summands()]

    def _log_sum(self, each: Callable[[Measure], Node]) -> Node:
        weights, rests = self._split()
        logs = [_dropped_at_zero(weight, each(rest)) for weight, rest in zip(weights, rests, strict=True)]
        return P.log_mixture(logs, [_nonnegative(weight) for weight in weights])

    def terms(self, x: Value) -> list[Term]:
        self.reference()
        return [Term(self._log_sum(lambda rest: _component_density(rest, x)))]

    def log_mass(self) -> Node:
        return P.constant(0.0) if self.mass == Mass.NORMALIZED else self._log_sum(lambda rest: rest.log_mass())

    def total_mass(self) -> Node:
        return reduce(P.add, [component.total_mass() for component in self.components])

    def log_mass_within(self, region: Set) -> Node:
        return self._log_sum(lambda rest: log_mass_in(rest, region))


def _component_density(component: Measure, x: Value) -> Node:
    with without_latents():
        terms = component.terms(x)
    if not _has_values_off_its_support(component):
        return summed(terms)
    # A plain sum is cheaper, and lets an invalid parameter make the whole mixture invalid.
    return reduce(P.add, [P.total(term.log_density) for term in terms], P.constant(0.0))


def _has_values_off_its_support(measure: Measure) -> bool:
    """Whether all its terms do. A weight need not, and neither does a draw whose parent is impossible."""
    if isinstance(measure, Derived | Pushforward) and not isinstance(measure, Weighted | Posterior):
        return _has_values_off_its_support(measure.base)
    return isinstance(measure, Distribution | Flat | Dirac)


@dataclass(eq=False)
class KernelSuperposition(Measure):
    """The sum over `cells` of `weight` times `component`, both given for one cell."""

    cells: Cells
    weight: Node
    component: Measure
    name = "this superposition"

    @cached_property
    def weights(self) -> Node:
        return self.cells.lift_nodes([self.weight])[0]

    @property
    def mass(self) -> Mass:
        if self.component.mass != Mass.NORMALIZED:
            return self.component.mass
        return Mass.NORMALIZED if sums_to_one(self.weights) else Mass.FINITE

    def support(self, at: Value | None = None) -> Set:
        axes = range(len(self.cells.shape))

        def over_cells(box: Box) -> Box:
            if box.low.value is not None and box.high.value is not None:
                return box
            (lifted,) = lift_set(self.cells, box).parts()
            assert isinstance(lifted, Box)
            low, high = (P.broadcast(end, lifted.shape) for end in (lifted.low, lifted.high))
            return replace(box, low=P.smallest(low, axes), high=P.largest(high, axes))

        return self.component.support(at).map_boxes(over_cells)

    def reference(self) -> tuple[object, ...]:
        return self.component.reference()

    def unfold(self, draw: Draw, on_draw: OnDraw) -> Value:
        """A law over labels is an index, and the label that it picks."""
        if not isinstance(self.component, Dirac):
            return on_draw(draw, self)
        weights, labels = P.flatten(self.weights), self.cells.lift_nodes(nodes_of(self.component.value))

        def log_weight(index: Value) -> list[Term]:
            return [Term(P.log(P.take(weights, nodes_of(index)[0])))]

        indices = Weighted(counting(interval(0, weights.size - 1)), log_weight)
        (index,) = nodes_of(on_draw(draw.part("index"), indices))
        flat = [P.reshape(label, (weights.size, *label.shape[len(self.cells.shape) :])) for label in labels]
        return with_nodes(self.component.value, [P.take(label, index) for label in flat])

    def _log_sum(self, each: Node) -> Node:
        logs = _dropped_at_zero(self.weights, self.cells.lift_nodes([each])[0])
        return P.logsumexp(logs, weights=_nonnegative(self.weights))

    def terms(self, x: Value) -> list[Term]:
        return [Term(self._log_sum(_component_density(self.component, x)))]

    def log_mass(self) -> Node:
        return P.constant(0.0) if self.mass == Mass.NORMALIZED else P.log(self.total_mass())

    def total_mass(self) -> Node:
        return P.total(self.weights * self.cells.lift_nodes([self.component.total_mass()])[0])

    def log_mass_within(self, region: Set) -> Node:
        return self._log_sum(log_mass_in(self.component, region))


@dataclass(eq=False)
class Choice(Measure):
    """`ifelse` between two measures."""

    condition: Node
    chosen: Measure
    otherwise: Measure
    name = "this choice of measures"

    @property
    def mass(self) -> Mass:
        masses = {self.chosen.mass, self.otherwise.mass}
        return masses.pop() if len(masses) == 1 else Mass.FINITE if max(masses) <= Mass.FINITE else Mass.UNKNOWN

    def support(self, at: Value | None = None) -> Set:
        return hull(self.chosen.support(at), self.otherwise.support(at))

    def reference(self) -> tuple[object, ...]:
        return Superposition((self.chosen, self.otherwise)).reference()

    def summands(self) -> Sequence[Measure]:
        pairs = ((self.chosen, self.condition), (self.otherwise, ~self.condition))
        return [Scaled(part, P.cast(taken, Kind.REAL)) for measure, taken in pairs for part in measure.summands()]

    def _pick(self, each: Callable[[Measure], Node]) -> Node:
        return P.where(self.condition, each(self.chosen), each(self.otherwise))

    def terms(self, x: Value) -> list[Term]:
        self.reference()
        return [Term(self._pick(lambda measure: measure.log_density(x)))]

    def log_mass(self) -> Node:
        return self._pick(lambda measure: measure.log_mass())

    def log_mass_within(self, region: Set) -> Node:
        return self._pick(lambda measure: log_mass_in(measure, region))
