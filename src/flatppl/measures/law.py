"""`lawof`: the one algorithm that sorts every draw into scored or integrated out."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.measures.base import (
    LOWERING,
    Draw,
    Latent,
    Mass,
    Measure,
    OnDraw,
    Term,
    has_atoms_among_reals,
    range_of_integral,
    summed,
    without_latents,
)
from flatppl.measures.factors import (
    Factor,
    Pattern,
    Randomness,
    Trace,
    match,
    rewritten,
    trace_of,
    unfolded,
    with_cells_apart,
)
from flatppl.measures.fundamental import Dirac
from flatppl.measures.marginals import integrate_out
from flatppl.measures.products import weakest
from flatppl.measures.solving import Solution, array_sets, image_of, solve
from flatppl.measures.weights import Truncated
from flatppl.program import Kind, Node
from flatppl.values.data import Fields, Tensor, Value, nodes_of, with_nodes
from flatppl.values.sets import ArraySet, Box, RecordSet, Set
lazy from flatppl.measures.maps import Pushforward

__all__ = ["Draw", "Law", "Network", "Pattern", "Randomness"]

_MOST_MIXTURES_APART = 8


@dataclass(eq=False)
class Law(Measure):
    expression: Randomness
    name = "this law"

    @property
    def mass(self) -> Mass:
        return Mass.NORMALIZED

    @cached_property
    def _free_trace(self) -> Trace:
        return trace_of(self.expression)

    def unfold(self, draw: Draw, on_draw: OnDraw) -> Value:
        return self.expression.run(lambda own, measure: measure.unfold(Draw((draw.key, own.key), own.origin), on_draw))

    def support(self, at: Value | None = None) -> Set:
        given: dict[Draw, Value] = {}
        if at is not None:
            match(self.expression.pattern, at, given)
        trace = trace_of(self.expression, given) if given else self._free_trace

        def of(pattern: Pattern, value: Value) -> Set:
            if isinstance(pattern, Draw):
                return trace.factors[pattern].support
            if pattern is None or not isinstance(value, Fields):
                return image_of(value, trace.unknowns)
            return RecordSet({name: of(part, value[name]) for name, part in pattern.items()})

        def closed(box: Box) -> Box:
            return box.widened(trace.unknowns)

        return of(self.expression.pattern, trace.result).map_boxes(closed)

    def reference(self) -> tuple[object, ...]:
        trace = trace_of(unfolded(self.expression, lambda draw, measure: False))
        own = {
            node: factor.measure.reference()[0]
            for factor in trace.factors.values()
            for node in nodes_of(factor.value)
            if isinstance(factor.value, Tensor) and node in nodes_of(trace.result)
        }
        continuous = {node for node in trace.unknowns if node.kind >= Kind.REAL} - trace.atomic()
        return tuple(
            own.get(node, "lebesgue" if node.kind >= Kind.REAL and P.depends(node, continuous) else "counting")
            for node in nodes_of(trace.result)
        )

    def terms(self, x: Value) -> list[Term]:
        return _density(self.expression, x, 0)

    def log_mass_within(self, region: Set) -> Node:
        with suppress(Refusal), without_latents():
            return _log_mass(self.expression, region)
        return super().log_mass_within(region)


class Network(Law):
    """The law of draws from measures that need not have mass 1."""

    name = "this measure"

    @cached_property
    def mass(self) -> Mass:
        first, *later = [factor.measure.mass for factor in self._free_trace.factors.values()] or [Mass.NORMALIZED]
        if all(mass == Mass.NORMALIZED for mass in later):
            return first if first != Mass.LOCALLY_FINITE else Mass.UNKNOWN
        return Mass.NULL if weakest([first, *later]) == Mass.NULL else Mass.UNKNOWN

    def log_mass(self) -> Node:
        with without_latents():
            return summed(_scored(trace_of(_with_hidden_unfolded(self.expression, {})), {}, Solution()))


def _is_one_block(measure: Measure) -> bool:
    """Whether the variate is one scalar or array with a density, which is as good whole as in factors."""
    return isinstance(measure.support(), ArraySet) and not has_atoms_among_reals(measure)


def _with_hidden_unfolded(expression: Randomness, given: Mapping[Draw, Value]) -> Randomness:
    def stays(draw: Draw, measure: Measure) -> bool:
        # The caller reports a latent that it keeps under the name of the draw, so it must be that draw.
        return draw in given or (
            LOWERING.get().keep_latents and not isinstance(measure, Law) and _is_one_block(measure)
        )

    return unfolded(expression, stays)


def _density(expression: Randomness, x: Value, depth: int) -> list[Term]:
    exposed: dict[Draw, Value] = {}
    if match(expression.pattern, x, exposed):
        with suppress(_AtomsFollowLatent):
            return _marginal(expression, x, exposed, {}, Solution(), depth)
        exposed = {}
    # The events of a point process cannot be solved for: they are read from the point.
    supports = trace_of(expression, exposed).factors if exposed else {}
    events = {draw: value for draw, value in exposed.items() if not supports[draw].support.parts()}
    whole = unfolded(expression, lambda draw, measure: draw in exposed or _is_one_block(measure))
    try:
        return _solved(whole, x, events, depth)
    except Refusal as refusal:
        try:
            return _solved(with_cells_apart(unfolded(expression, lambda draw, _: draw in events)), x, events, depth)
        except Refusal:
            raise refusal from None


def _solved(expression: Randomness, x: Value, known: Mapping[Draw, Value], depth: int) -> list[Term]:
    trace = trace_of(expression, known)
    solution, read = solve(trace.result, x, trace.unknowns, trace.atomic()), set(P.variables(nodes_of(trace.result)))
    given = {
        draw: with_nodes(value, [solution.values.get(node, node) for node in nodes_of(value)])
        for draw, (_, _, value) in trace.factors.items()
        if draw in known or read.intersection(nodes_of(value))
    }
    unsolved = {node: part for node, part in trace.unknowns.items() if node not in solution.values}
    return _marginal(expression, x, given, unsolved, solution, depth)


def _marginal(
    expression: Randomness,
    x: Value,
    given: Mapping[Draw, Value],
    unsolved: Mapping[Node, ArraySet],
    solution: Solution,
    depth: int,
) -> list[Term]:
    expression = _with_hidden_unfolded(expression, given)
    trace, keeps = trace_of(expression, given), LOWERING.get().keep_latents
    for draw, (measure, _, value) in trace.factors.items():
        if isinstance(measure, Dirac) and any(node.kind >= Kind.REAL for node in nodes_of(measure.value)):
            raise _AtomsFollowLatent("this point mass has to be read as the value that it stands for")
        hidden = [node for node in nodes_of(value) if node in trace.unknowns or node in unsolved]
        if depth >= _MOST_MIXTURES_APART or not any(node.kind == Kind.REAL for node in hidden):
            continue
        if (count := len(measure.summands())) > 1 and (has_atoms_among_reals(measure) or not keeps):
            with without_latents():
                parts = [_density(_with_summand(expression, draw, index), x, depth + 1) for index in range(count)]
            return [Term(P.log_mixture([summed(terms) for terms in parts]))]
    return _scored(trace, unsolved, solution)


def _with_summand(expression: Randomness, mixture: Draw, index: int) -> Randomness:
    return rewritten(
        expression,
        lambda draw, measure, on_draw: on_draw(draw, measure.summands()[index] if draw == mixture else measure),
    )


class _AtomsFollowLatent(Refusal):
    """A part of the point is an atom whose place may depend on a continuous draw."""


def _scored(trace: Trace, unsolved: Mapping[Node, ArraySet], solution: Solution) -> list[Term]:
    """The terms of all draws, with the hidden ones integrated out. One that nothing reads leaves only its mass."""
    hidden = {**unsolved, **trace.unknowns}
    unread = {draw for draw, factor in trace.factors.items() if trace.unknowns.keys() >= set(nodes_of(factor.value))}
    read = set(P.ancestors([solution.possible, *(term.log_density for term in solution.corrections)]))
    groups: list[list[Term]] = []
    for draw, factor in reversed(trace.factors.items()):
        if draw in unread and read.isdisjoint(nodes_of(factor.value)):
            own = [] if factor.measure.mass == Mass.NORMALIZED else [Term(factor.measure.log_mass())]
        else:
            own = _factor_terms(factor, hidden)
        groups.append([replace(term, origin=term.origin or draw.origin) for term in own])
        if hidden:
            read.update(P.ancestors([node for term in own for node in term.nodes], read.__contains__))
    terms = [term for group in reversed(groups) for term in group]
    if P.depends(solution.possible, hidden):
        return integrate_out(solution.finish(terms))
    return replace(solution, corrections=[]).finish(integrate_out([*terms, *solution.corrections]))


def has_fixed_size(support: Set) -> bool:
    if isinstance(support, RecordSet):
        return all(map(has_fixed_size, support.fields.values()))
    return isinstance(support, ArraySet)


def _factor_terms(factor: Factor, hidden: Mapping[Node, ArraySet]) -> list[Term]:
    measure, support, value = factor
    own = measure.terms(value) or [Term(P.constant(0.0))]
    if not hidden:
        return own
    support = range_of_integral(measure, support)
    pairs = zip(nodes_of(value), array_sets(support), strict=True) if has_fixed_size(support) else ()
    latents = [Latent(getattr(node.op, "name", ""), node, part) for node, part in pairs if node in hidden]
    reals = [node for node in hidden if node.kind >= Kind.REAL]
    if P.dependents([term.log_density for term in own], reals) and has_atoms_among_reals(measure):
        if any(latent.variable.kind >= Kind.REAL for latent in latents):
            raise Refusal(f"the hidden draw `{latents[0].name}` has atoms among the reals that cannot be summed over")
        ends = [end for box in support.parts() if isinstance(box, Box) for end in (box.low, box.high)]
        if P.dependents(ends, reals):
            raise _AtomsFollowLatent("the atoms of this law move with a hidden continuous draw, so it has no density")
    return [replace(own[0], latents=(*own[0].latents, *latents)), *own[1:]]


def _log_mass(expression: Randomness, region: Set) -> Node:
    """The mass of a region, as the mean over the hidden draws of the mass that the exposed ones give to it."""
    trace = trace_of(
        unfolded(expression, lambda draw, measure: _is_one_block(measure) and not isinstance(measure, Law))
    )
    parts = nodes_of(region.conform(trace.result, "a member of the region"))
    owners = {value.node: draw for draw, (_, _, value) in trace.factors.items() if isinstance(value, Tensor)}
    for index, (node, bounds) in enumerate(zip(parts, array_sets(region), strict=True)):
        sources = [source for source in P.variables([node]) if source in trace.unknowns]
        if not sources or sources[-1] not in owners:
            raise Refusal("the region does not bound single draws")
        variable, draw = sources[-1], owners[sources[-1]]
        measure, _, value = trace.factors[draw]
        if node is not variable:
            later = list(trace.factors.values())[list(trace.factors).index(draw) + 1 :]
            others = [term.log_density for factor in later for term in factor.measure.terms(factor.value)]
            if P.dependents([*others, *parts[:index], *parts[index + 1 :]], [variable]):
                raise Refusal("the region bounds a function of a draw that others read")
            measure = Pushforward(
                lambda x, node=node, variable=variable, levels=bounds.levels: Tensor(  # type: ignore[misc]
                    P.substitute([node], {variable: nodes_of(x)[0]})[0], levels
                ),
                measure,
            )
            trace.factors[draw] = Factor(Truncated(measure, bounds), bounds, value)
        else:
            truncated = Truncated(measure, bounds)
            trace.factors[draw] = Factor(truncated, truncated.support(), value)
    return summed(_scored(trace, {}, Solution()))
