"""The image of a measure under a map."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.measures.base import Draw, Mass, Measure, OnDraw, Term, has_atoms_among_reals, log_mass_in
from flatppl.measures.factors import factors_of, mapped, placeholder
from flatppl.measures.fundamental import indicator
from flatppl.measures.inversion import VOUCHED
from flatppl.measures.law import Network, has_fixed_size
from flatppl.measures.solving import Solution, array_sets, image_of, matches, nearest_integer, solve
from flatppl.measures.weights import Weighted
from flatppl.program import Kind, Node
from flatppl.values.data import (
    Fields,
    Tensor,
    Value,
    expect,
    nodes_of,
    numbers,
    relabelled,
    same_fields,
    vector_of,
    with_nodes,
)
from flatppl.values.functions import Callback, Function
from flatppl.values.sets import ArraySet, Box, RecordSet, Set, product_of, relabelled_set, type_of


@dataclass(frozen=True, eq=False)
class Annotated(Function):
    """A function with the inverse and the log volume that the model vouches for."""

    inverse: Function = field(kw_only=True)
    log_volume: Function = field(kw_only=True)


def vouch(result: Value, argument: Value, inverse: Callable[[Value], Value], volume: Callable[[Value], Value]) -> None:
    """Notes how to undo one call of an annotated function, for a law in whose expression that call is a step."""
    if not isinstance(result, Tensor) or not isinstance(argument, Tensor):
        return
    if argument.node.value is not None or result.node.serial <= argument.node.serial:
        return
    levels, widest = result.levels, type_of(argument).map_boxes(lambda box: replace(box, kind=Kind.REAL))

    def undo(y: Node) -> tuple[Node, Node]:
        x = widest.conform(inverse(Tensor(y, levels)), "the result of `f_inv`")
        return nodes_of(x)[0], P.total(numbers(volume(x), "`logvolume`", kind=Kind.REAL))

    VOUCHED[result.node] = argument.node, undo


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
        x = placeholder(support, "the variate")
        return x, self.function(x), dict(zip(nodes_of(x), array_sets(support), strict=True))

    def support(self, at: Value | None = None) -> Set:
        return image_of(*self._traced[1:])

    @property
    def _is_annotated(self) -> bool:
        return isinstance(self.function, Callback) and isinstance(self.function.function, Annotated)

    def _by_factors(self) -> Network:
        return Network(mapped(factors_of(self.base), self.function))

    def unfold(self, draw: Draw, on_draw: OnDraw) -> Value:
        return on_draw(draw, self) if self._is_annotated else self.function(self.base.unfold(draw, on_draw))

    def reference(self) -> tuple[object, ...]:
        x, image, _ = self._traced
        if self._is_annotated or [node.size for node in nodes_of(x)] == [node.size for node in nodes_of(image)]:
            return self.base.reference()
        return self._by_factors().reference()

    def log_mass(self) -> Node:
        return self.base.log_mass()

    def _solve(self, y: Value) -> tuple[Value, Solution]:
        x, image, unknowns = self._traced
        callback = self.function
        if isinstance(callback, Callback) and isinstance(annotated := callback.function, Annotated):
            y = type_of(image).conform(y, "the point")
            x = replace(callback, function=annotated.inverse)(y)
            volume = replace(callback, function=annotated.log_volume)(x)
            possible = reduce(P.logical_and, [~P.any_of(P.isnan(node)) for node in nodes_of(x)])
            corrections = [Term(-numbers(volume, "`logvolume`", 0, Kind.REAL))]
            if set(self.reference()) == {"counting"}:
                corrections = []
                if all(variable.kind < Kind.REAL for variable in unknowns):
                    x = with_nodes(x, map(nearest_integer, nodes_of(x)))
                    pairs = zip(nodes_of(callback(x)), nodes_of(y), strict=True)
                    possible = reduce(P.logical_and, [P.all_of(matches(*pair)) for pair in pairs])
            return x, Solution({}, corrections, possible)
        if "mixed" in self.base.reference() or len(set(self.base.reference())) > len(unknowns):
            raise Refusal("this map acts on discrete and continuous entries together")
        solution = solve(image, y, unknowns, unknowns if set(self.base.reference()) == {"counting"} else ())
        if len(solution.values) < len(unknowns) or not has_fixed_size(self.base.support()):
            raise Refusal("this map drops a part of the variate, and the marginal has no closed form")
        return with_nodes(x, [solution.values[node] for node in nodes_of(x)]), solution

    def terms(self, x: Value) -> list[Term]:
        try:
            preimage, solution = self._solve(x)
        except Refusal:
            if self._is_annotated:
                raise
            return self._by_factors().terms(x)
        return solution.finish(self.base.terms(preimage))

    def log_mass_within(self, region: Set) -> Node:
        """For a monotone scalar map: the mass between the preimages of the two ends."""
        source, target = self.base.support(), self.support()
        if not (isinstance(source, Box) and isinstance(target, Box) and isinstance(region, Box)):
            return super().log_mass_within(region)
        if source.shape or target.shape or source.kind > Kind.REAL or region.kind < Kind.REAL:
            return super().log_mass_within(region)
        if has_atoms_among_reals(self.base):
            # Rounding in the inverse could put an atom on the wrong side of an end, so each one is mapped forward.
            return Weighted(self.base, lambda x: [indicator(region.contains(self.function(x)))]).log_mass()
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
        low, high = P.where(rising, a, b), P.where(rising, b, a)
        if source.kind < Kind.REAL:  # the ends are the nearest atoms, which may lie just outside

            def outside(atom: Node) -> Node:
                return ~region.inside(P.substitute([forward], {variable: atom})[0])

            low, high = low + outside(low), high - outside(high)
        mass = log_mass_in(self.base, replace(source, low=low, high=high))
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

    def log_mass_within(self, region: Set) -> Node:
        support, given = self.base.support(), expect(region, RecordSet, "the region", "a set of records")
        same_fields(given.fields, self.names, "the region")
        parts = [given.fields[name] for name in self.names]
        if isinstance(support, RecordSet):
            return log_mass_in(self.base, replace(given, fields=dict(zip(support.fields, parts, strict=True))))
        return log_mass_in(
            self.base, product_of(parts) if isinstance(support, ArraySet) and support.shape else parts[0]
        )

    def unfold(self, draw: Draw, on_draw: OnDraw) -> Value:
        return relabelled(self.base.unfold(draw, on_draw), self.names)
