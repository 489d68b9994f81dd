"""`lawof`: the one algorithm that sorts every draw into scored or integrated out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

from flatppl import program as P
from flatppl.errors import CompilationError
from flatppl.measures.base import Latent, Mass, Measure, Origin, Term
from flatppl.measures.maps import Solution, array_sets, image_of, solve
from flatppl.measures.marginals import integrate_out
from flatppl.program import Node
from flatppl.values.data import Fields, Record, Value, expect, is_data, nodes_of, same_fields, with_nodes
from flatppl.values.sets import ArraySet, Box, RecordSet, Set


class Draw(NamedTuple):
    """One `draw` of the model. `key` tells it from every other."""

    key: Hashable
    origin: Origin


#: How far an expression is nothing but draws in records. None stands for anything computed.
Pattern = Draw | Mapping[str, "Pattern"] | None


class Randomness(Protocol):
    """An expression with the draws among its ancestors."""

    @property
    def pattern(self) -> Pattern: ...

    def run(self, on_draw: Callable[[Draw, Measure], Value]) -> Value:
        """Its value. `on_draw` gives each draw its value, once, parents first."""
        ...


@dataclass
class _Trace:
    """One run in which every draw without a value has variables for one."""

    result: Value
    values: dict[Draw, Value]
    supports: dict[Draw, Set]
    unknowns: dict[Node, ArraySet]


def _match(pattern: Pattern, x: Value, given: dict[Draw, Value]) -> bool:
    """Gives the draws in `pattern` their parts of `x`, and tells whether that accounts for all of `x`."""
    if isinstance(pattern, Draw):
        repeated = pattern in given
        given.setdefault(pattern, x)
        return not repeated
    if pattern is None:
        return False
    record = expect(x, Fields, "the point", "a record")
    same_fields(record.fields, pattern, "the point")
    return all([_match(part, record[name], given) for name, part in pattern.items()])  # noqa: C419 (no short cut)


def _is_plain(pattern: Pattern) -> bool:
    return isinstance(pattern, Draw) or (pattern is not None and all(map(_is_plain, pattern.values())))


@dataclass(eq=False)
class Law(Measure):
    expression: Randomness
    name = "this law"

    @property
    def mass(self) -> Mass:
        return Mass.NORMALIZED

    def _trace(self, given: Mapping[Draw, Value]) -> _Trace:
        trace = _Trace(Record({}), {}, {}, {})

        def on_draw(draw: Draw, measure: Measure) -> Value:
            support = trace.supports[draw] = measure.support(given.get(draw))
            if draw in given:
                return given[draw]
            if not support.parts() and _is_plain(self.expression.pattern):
                return Record({})  # a point process: its set is all that can be asked for
            value = trace.values[draw] = support.template(draw.origin.name)
            trace.unknowns.update(zip(nodes_of(value), array_sets(support), strict=True))
            return value

        trace.result = self.expression.run(on_draw)
        if not is_data(trace.result):
            raise CompilationError(f"`lawof` and `kernelof` take a value, not {trace.result.describe()}")
        return trace

    @cached_property
    def _free_trace(self) -> _Trace:
        return self._trace({})

    def support(self, at: Value | None = None) -> Set:
        given: dict[Draw, Value] = {}
        trace = (
            self._trace(given) if at is not None and _match(self.expression.pattern, at, given) else self._free_trace
        )

        def of(pattern: Pattern, value: Value) -> Set:
            if isinstance(pattern, Draw):
                return trace.supports[pattern]
            if pattern is None or not isinstance(value, Fields):
                return image_of(value, trace.unknowns)
            return RecordSet({name: of(part, value[name]) for name, part in pattern.items()})

        def closed(box: Box) -> Box:
            return box.widened() if P.dependents([box.low, box.high], trace.unknowns) else box

        return of(self.expression.pattern, trace.result).map_boxes(closed)

    def terms(self, x: Value) -> list[Term]:
        given: dict[Draw, Value] = {}
        hidden: dict[Draw, Value] = {}
        solution = Solution({}, [], P.constant(True))
        if not _match(self.expression.pattern, x, given):
            trace = self._trace({})  # not the cached one: each density has its own hidden variables
            solution, given = solve(trace.result, x, trace.unknowns), {}
            for draw, value in trace.values.items():
                nodes = [solution.values.get(node, node) for node in nodes_of(value)]
                (hidden if trace.unknowns.keys() & nodes else given)[draw] = with_nodes(value, nodes)
        terms: list[Term] = []

        def on_draw(draw: Draw, measure: Measure) -> Value:
            value, latents = given.get(draw), []
            if value is None:
                support = measure.support()
                value = hidden.get(draw) or support.template(draw.origin.name)
                pairs = zip(nodes_of(value), array_sets(support), strict=True)
                latents = [Latent(node.op.name, node, part) for node, part in pairs if _is_open(node, x)]  # type: ignore[attr-defined]
            own = [replace(term, origin=term.origin or draw.origin) for term in measure.terms(value)] or [
                Term(P.constant(0.0))
            ]
            terms.extend([replace(own[0], latents=(*own[0].latents, *latents)), *own[1:]])
            return value

        self.expression.run(on_draw)
        return integrate_out(solution.finish(terms))


def _is_open(node: Node, point: Value) -> bool:
    return isinstance(node.op, P.Variable) and node not in nodes_of(point)
