"""The image of a measure under a map."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.measures.base import Mass, Measure, Term
from flatppl.measures.fundamental import indicator
from flatppl.measures.inversion import invert
from flatppl.program import Kind, Node
from flatppl.values.data import Fields, Value, expect, nodes_of, numbers, same_fields, vector_of, with_nodes
from flatppl.values.functions import Callback, Function
from flatppl.values.sets import ArraySet, Box, Constrained, RecordSet, Set, enclosing, relabelled_set, type_of


@dataclass(frozen=True, eq=False)
class Annotated(Function):
    """A function with the inverse and the log volume that the model vouches for."""

    inverse: Function | None = None
    log_volume: Value | None = None


def _pieces(expression: Node, y: Node) -> list[tuple[Node, Node]]:
    """Takes a concatenation, and the point that it must equal, apart."""
    if isinstance(expression.op, P.Concatenate):
        parts = [(part, expression.op.pull_back(expression, y, index)) for index, part in enumerate(expression.args)]
        return [piece for part in parts for piece in _pieces(*part)]
    return [(expression, y)]


@dataclass
class Solution:
    """Values of variables at which an expression equals a point, and what that adds to their log density."""

    values: dict[Node, Node]
    corrections: list[Term]
    #: Whether the point is in the image at all.
    possible: Node

    def finish(self, terms: Sequence[Term]) -> list[Term]:
        """The density of the point, from that of the values."""
        if P.uniform_value(self.possible) == 1:
            return [*terms, *self.corrections]
        masked = [
            replace(t, log_density=P.where(self.possible, t.log_density, 0.0), family=None)
            for t in (*terms, *self.corrections)
        ]
        return [*masked, indicator(self.possible)]


def solve(expression: Value, point: Value, unknowns: Mapping[Node, ArraySet]) -> Solution:
    """Assigns to each part of `expression` the youngest unknown in it. Parts without one must be discrete."""
    point = type_of(expression).conform(point, "the point")
    pending = [piece for pair in zip(nodes_of(expression), nodes_of(point), strict=True) for piece in _pieces(*pair)]
    values: dict[Node, Node] = {}
    volumes: list[Node] = []
    conditions = [P.constant(True)]

    def open_in(node: Node) -> list[Node]:
        return [source for source in P.variables([node]) if source in unknowns and source not in values]

    while pending:
        node, y = pending.pop(min(range(len(pending)), key=lambda at: len(open_in(pending[at][0]))))
        if not (candidates := open_in(node)):
            sources = [source for source in P.variables([node]) if source in unknowns]
            if node.kind >= Kind.REAL and any(source.kind >= Kind.REAL for source in sources):
                raise Refusal(
                    "this law is singular: one continuous draw determines several parts of it, so it has no density"
                )
            conditions.append(P.equal(node, y))
            continue
        continuous = [source for source in candidates if source.kind >= Kind.REAL]
        variable = (continuous or candidates)[-1]
        preimage = invert(node, variable, y)
        conditions += preimage.conditions
        values[variable] = preimage.value
        support = unknowns[variable]
        if variable.kind < Kind.REAL:
            values[variable] = P.cast(P.rint(P.where(P.isfinite(preimage.value), preimage.value, 0.0)), Kind.INT)
            conditions.append(P.absolute(node - y) <= 1e-14 * P.absolute(y))
        elif isinstance(support, Constrained) and support.constraint != "ordered" and preimage.log_volumes:
            if support.rank == 2 or not preimage.is_similarity:
                raise Refusal(f"only a shift and a common scale keep a density on `{support.constraint}`")
            volumes += [volume * (1 - 1 / support.shape[-1]) for volume in preimage.log_volumes]
        else:
            volumes += preimage.log_volumes
    # Later solutions can occur in earlier ones, and the other way round, but never in a cycle.
    for _ in values:
        if not P.dependents(values.values(), values):
            break
        values = dict(zip(values, P.substitute(list(values.values()), _typed(values)), strict=True))
    possible = reduce(P.logical_and, [P.all_of(c) for c in P.substitute(conditions, _typed(values))])
    return Solution(values, [Term(-volume) for volume in P.substitute(volumes, _typed(values))], possible)


def _typed(values: Mapping[Node, Node]) -> dict[Node, Node]:
    return {variable: P.cast(value, variable.kind) for variable, value in values.items()}


def array_sets(support: Set) -> list[ArraySet]:
    """The sets of a member's tensors, in their order."""
    if isinstance(support, RecordSet):
        return [part for field in support.fields.values() for part in array_sets(field)]
    return [support] if isinstance(support, ArraySet) else []


def image_of(expression: Value, supports: Mapping[Node, ArraySet]) -> Set:
    """A set that holds the values of `expression`, whose variables range over `supports`."""
    exact = iter([supports.get(node) for node in nodes_of(expression)])

    def refine(part: Set) -> Set:
        if isinstance(part, RecordSet):
            return replace(part, fields={name: refine(field) for name, field in part.fields.items()})
        return (next(exact) or part) if isinstance(part, ArraySet) else part

    return refine(enclosing(expression))


@dataclass(eq=False)
class Pushforward(Measure):
    function: Callback | Callable[[Value], Value]
    base: Measure
    name = "this pushforward"

    @property
    def mass(self) -> Mass:
        return self.base.mass

    @cached_property
    def _traced(self) -> tuple[Value, Value, dict[Node, ArraySet]]:
        """A variate of the base, its image, and the sets of its variables."""
        support = self.base.support()
        x = support.template("the variate")
        return x, self.function(x), dict(zip(nodes_of(x), array_sets(support), strict=True))

    def support(self, at: Value | None = None) -> Set:
        return image_of(*self._traced[1:])

    def reference(self) -> tuple[object, ...]:
        return self.base.reference()

    def log_mass(self) -> Node:
        return self.base.log_mass()

    def _solve(self, y: Value) -> tuple[Value, Solution]:
        x, image, unknowns = self._traced
        callback = self.function
        if isinstance(callback, Callback) and isinstance(annotated := callback.function, Annotated):
            assert annotated.inverse is not None and annotated.log_volume is not None
            x = replace(callback, function=annotated.inverse)(type_of(image).conform(y, "the point"))
            volume = annotated.log_volume
            volume = replace(callback, function=volume)(x) if isinstance(volume, Function) else volume
            corrections = (
                [] if set(self.reference()) == {"counting"} else [Term(-numbers(volume, "`logvolume`", 0, Kind.REAL))]
            )
            possible = reduce(P.logical_and, [~P.any_of(P.isnan(node)) for node in nodes_of(x)])
            return x, Solution({}, corrections, possible)
        solution = solve(image, y, unknowns)
        if len(solution.values) < len(unknowns):
            raise Refusal("this map drops a part of the variate, and the marginal has no closed form")
        return with_nodes(x, [solution.values[node] for node in nodes_of(x)]), solution

    def terms(self, x: Value) -> list[Term]:
        preimage, solution = self._solve(x)
        return solution.finish(self.base.terms(preimage))

    def log_mass_within(self, region: Set) -> Node:
        """For a monotone scalar map: the mass between the preimages of the two ends."""
        source, target = self.base.support(), self.support()
        if not (isinstance(source, Box) and isinstance(target, Box) and isinstance(region, Box)):
            return super().log_mass_within(region)
        if source.shape or target.shape or source.kind != Kind.REAL:
            return super().log_mass_within(region)
        x, image, _ = self._traced
        (variable,), (forward,) = nodes_of(x), nodes_of(image)
        at_low, at_high = (P.substitute([forward], {variable: end})[0] for end in (source.low, source.high))
        rising = at_low < at_high

        def back(end: Node) -> Node:
            inner = nodes_of(self._solve(with_nodes(image, [end]))[0])[0]
            beyond_low = P.where(rising, end <= at_low, end >= at_low)
            beyond_high = P.where(rising, end >= at_high, end <= at_high)
            return P.where(beyond_low, source.low, P.where(beyond_high, source.high, inner))

        a, b = back(region.low), back(region.high)
        mass = self.base.log_mass_within(replace(source, low=P.where(rising, a, b), high=P.where(rising, b, a)))
        return P.where(P.isnan(at_low) | P.isnan(at_high), math.nan, mass)


@dataclass(eq=False)
class Relabelled(Measure):
    """`base` with its variate's parts named, or renamed, by position."""

    base: Measure
    names: tuple[str, ...]
    name = "this relabelled measure"

    @property
    def mass(self) -> Mass:
        return self.base.mass

    def original(self, x: Value) -> Value:
        support = self.base.support()
        given = expect(x, Fields, "the point", "a record")
        same_fields(given.fields, self.names, "the point")
        parts = [given[name] for name in self.names]
        if isinstance(support, RecordSet):
            return type(given)(dict(zip(support.fields, parts, strict=True)))
        return vector_of(parts) if isinstance(support, ArraySet) and support.shape else parts[0]

    def support(self, at: Value | None = None) -> Set:
        return relabelled_set(self.base.support(None if at is None else self.original(at)), self.names)

    def reference(self) -> tuple[object, ...]:
        inner = self.base.reference()
        return inner * len(self.names) if len(inner) == 1 else inner

    def terms(self, x: Value) -> list[Term]:
        return self.base.terms(self.original(x))

    def log_mass(self) -> Node:
        return self.base.log_mass()
