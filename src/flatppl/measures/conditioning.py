"""`disintegrate` and `restrict`, which are read from the factors of a measure."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from flatppl import program as P
from flatppl.errors import CompilationError, Refusal, quoted
from flatppl.measures.base import Draw, Integration, Lowering, Mass, Measure, OnDraw, Term
from flatppl.measures.factors import (
    Drawn,
    Pattern,
    Randomness,
    Trace,
    factors_of,
    mapped,
    pruned,
    rewritten,
    trace_of,
    with_cells_apart,
)
from flatppl.measures.law import Law, Network
from flatppl.measures.likelihood import Likelihood, Observation, Posterior
from flatppl.measures.solving import solve
from flatppl.measures.weights import Derived, normalized
from flatppl.program import Node
from flatppl.values.data import Fields, Record, Value, nodes_of, stand_in, with_nodes
from flatppl.values.functions import Function
from flatppl.values.sets import Events, RecordSet, Set

Part = Callable[[Value], Value]
#: Densities are built here only to see what they read, so nothing may be refused for want of an exact rule.
_PERMISSIVE = Lowering(Integration(max_intervals=8), keep_latents=True)


def _reads(trace: Trace) -> dict[Draw, set[Node]]:
    """For each draw, the variables of the others that its measure reads."""
    reads = {}
    with _PERMISSIVE.applied():
        for draw, (measure, support, value) in trace.factors.items():
            nodes = [term.log_density for term in _terms_anywhere(measure, support, value)]
            reads[draw] = (trace.unknowns.keys() & P.variables(nodes)) - set(nodes_of(value))
    return reads


def _terms_anywhere(measure: Measure, support: Set, value: Value) -> list[Term]:
    """Terms that read all that the measure does. For a point process, those of no events."""
    if isinstance(support, Events):
        value = support.event.power((0,)).template("")
    return [term for summand in measure.summands() for term in summand.terms(value)]


def _behind(variables: Iterable[Node], trace: Trace, reads: dict[Draw, set[Node]]) -> set[Draw]:
    """The draws that `variables` are, or descend from."""
    needed, found = set(variables), set()
    for draw, factor in reversed(trace.factors.items()):
        if needed.intersection(nodes_of(factor.value)):
            found.add(draw)
            needed |= reads[draw]
    return found


@dataclass
class Disintegration:
    """The marginal of the `complement` of a variate, and the law of its `selected` part given that."""

    measure: Measure
    selected: Part
    complement: Part

    @cached_property
    def _factors(self) -> Randomness:
        return with_cells_apart(factors_of(self.measure), self.selected)

    def __post_init__(self) -> None:
        trace = self._trace = trace_of(self._factors)
        reads, rest = _reads(trace), pruned(self.complement(trace.result))
        if isinstance(rest, Fields) and not all(map(nodes_of, rest.fields.values())):
            raise Refusal("a kernel cannot take the events of a point process as an input")
        self._earlier = _behind(_sources(rest), trace, reads)
        later = {draw: factor for draw, factor in trace.factors.items() if draw not in self._earlier}
        own = {node for factor in later.values() for node in nodes_of(factor.value)}
        needed = set(_sources(pruned(self.selected(trace.result)))).union(*(reads[draw] for draw in later))
        solved = self._solution(stand_in(rest, "the complement"))
        determined = {node for node, value in solved.items() if not P.depends(value, trace.unknowns)}
        if shared := (needed & trace.unknowns.keys()) - own - determined:
            names = quoted(sorted(getattr(node.op, "name", "") for node in shared))
            raise Refusal(
                f"this disintegration is not structural: the selected part needs {names}, "
                "which the other part descends from but does not show"
            )
        with _PERMISSIVE.applied():
            masses = [factor.measure.log_mass() for factor in later.values() if factor.measure.mass != Mass.NORMALIZED]
        if P.dependents(masses, own):
            raise Refusal("this disintegration is not structural: the mass of a factor depends on the selected part")

    def _solution(self, given: Value) -> dict[Node, Node]:
        trace = self._trace
        return solve(pruned(self.complement(trace.result)), given, trace.unknowns, trace.atomic()).values

    def _pattern(self, part: Part) -> Pattern:
        draws = {id(factor.value): draw for draw, factor in self._trace.factors.items()}

        def of(value: Value) -> Pattern:
            if id(value) in draws or not isinstance(value, Record):
                return draws.get(id(value))
            return {name: of(field) for name, field in value.fields.items()}

        return of(part(self._trace.result))

    def base(self) -> Measure:
        return Network(Drawn(mapped(self._factors, self.complement).run, self._pattern(self.complement)))

    def conditional(self, given: Value) -> Measure:
        values = self._solution(given)

        def rule(draw: Draw, measure: Measure, on_draw: OnDraw) -> Value:
            if draw not in self._earlier:
                return on_draw(draw, normalized(measure))
            value = self._trace.factors[draw].value
            return with_nodes(value, [values.get(node, node) for node in nodes_of(value)])

        return Law(Drawn(mapped(rewritten(self._factors, rule), self.selected).run, self._pattern(self.selected)))

    def kernel(self) -> Function:
        support, name = self.base().support(), "the kernel from `disintegrate`"
        if not isinstance(support, RecordSet):
            return Function(
                name, ("complement",), lambda x: self.conditional(x["complement"]), domain=lambda _: support
            )
        fields = support.fields
        return Function(name, tuple(fields), lambda x: self.conditional(support.container(x)), False, domain=fields.get)


def _sources(value: Value) -> list[Node]:
    return P.variables(nodes_of(value))


def fields_named(names: Iterable[str]) -> Part:
    def part(x: Value) -> Value:
        assert isinstance(x, Fields)
        return type(x)({name: x[name] for name in names})

    return part


@dataclass(eq=False)
class Pinned(Derived):
    """The conditional law `base`, times the density of the `marginal` of the other fields at their `fixed` values."""

    marginal: Measure
    fixed: Value
    name = "a restricted measure"

    @property
    def mass(self) -> Mass:
        return Mass.FINITE

    def terms(self, x: Value) -> list[Term]:
        return [*self.base.terms(x), Term(self.log_mass())]

    def log_mass(self) -> Node:
        return self.marginal.log_density(self.fixed)


def restricted(measure: Measure, fixed: Fields) -> Measure:
    support = measure.support()
    if not isinstance(support, RecordSet):
        raise CompilationError("`restrict` needs a measure over records or tables")
    if unknown := [name for name in fixed.fields if name not in support.fields]:
        raise CompilationError(f"the variate has the fields {quoted(support.fields)}, and not {quoted(unknown)}")
    others = [name for name in support.fields if name not in fixed.fields]
    if not others or not fixed.fields:
        raise CompilationError("`restrict` must fix some fields of the variate, and leave some")
    with suppress(Refusal):
        split = Disintegration(measure, fields_named(others), fields_named(fixed.fields))
        return Pinned(split.conditional(fixed), split.base(), fixed)
    split = Disintegration(measure, fields_named(fixed.fields), fields_named(others))
    return Posterior(split.base(), Likelihood([Observation(split.kernel(), fixed)]))
