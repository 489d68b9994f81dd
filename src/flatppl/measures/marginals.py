"""Integrates hidden draws out of a list of terms: exactly if a rule applies, else numerically if that is permitted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from flatppl import program as P
from flatppl.errors import Refusal
from flatppl.measures import conjugates, gaussian
from flatppl.measures.base import (
    LOWERING,
    Draw,
    Integration,
    Latent,
    Measure,
    Term,
    has_atoms_among_reals,
    origin_of,
    range_of_integral,
    reference_of,
    settled,
    summed,
    without_latents,
)
from flatppl.measures.dependence import Cellwise, NoRule, by_cell, polynomial
from flatppl.measures.enumeration import atoms_of, enumerated
from flatppl.measures.fundamental import indicator, is_bounded
from flatppl.measures.solving import array_sets
from flatppl.program import Kind, Node, adaptive
from flatppl.values.data import Value, nodes_of
from flatppl.values.sets import ArraySet, Box, Set, intersection

#: Up to this many coupled Gaussian latents go one by one, which needs no matrix routine.
_MOST_IN_TURN = 8
#: The nodes of a double integral are the square of those of one.
_MOST_PANELS_IN_2D = 32
Step = tuple[Sequence[Latent], Callable[[Sequence[Term]], Node]]


class _Elimination:
    """Terms, and the latents that have yet to be integrated out of them."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.latents = {latent.variable: latent for term in terms for latent in term.latents}
        self.terms = [replace(term, latents=()) for term in terms]
        self.priors = {x.variable: bare for term, bare in zip(terms, self.terms, strict=True) for x in term.latents}
        self._reads = {term: self.latents.keys() & P.variables(term.nodes) for term in self.terms}

    def reading(self, latents: Sequence[Latent]) -> list[Term]:
        variables = {latent.variable for latent in latents}
        return [term for term in self.terms if self._reads[term] & variables]

    def neighbours(self, latent: Latent) -> list[Latent]:
        variables = set().union(*(self._reads[term] for term in self.reading([latent])))
        return [other for z, other in self.latents.items() if z in variables and other is not latent]

    def group(self, first: Latent, joins: Callable[[Latent], bool] = lambda latent: True) -> list[Latent]:
        """The latents that terms connect with `first`, in their order."""
        found = [first]
        for latent in found:
            found += [other for other in self.neighbours(latent) if other not in found and joins(other)]
        return [latent for latent in self.latents.values() if latent in found]

    def apply(self, latents: Sequence[Latent], rule: Callable[[Sequence[Term]], Node], masks: bool = False) -> None:
        """Without `masks`, the rule keeps to the supports by itself, and is not shown the terms that only test them."""
        used = self.reading(latents)
        idle = set() if masks else {node for latent in latents for node in _support_tests(latent)}
        log_density = rule([term for term in used if term.log_density not in idle] or [Term(P.constant(0.0))])
        gone = [self.latents.pop(latent.variable).variable for latent in latents]
        for z, other in self.latents.items():
            self.latents[z] = replace(other, support=other.support.map_boxes(lambda box: box.widened(gone)))
        term = Term(log_density, origin=used[-1].origin if used else None)
        self._reads[term] = self.latents.keys() & P.variables([log_density])
        self.terms = [*(own for own in self.terms if own not in used), term]

    def with_latents(self) -> list[Term]:
        """The terms, with each remaining latent on its prior, or on the term that absorbed that."""
        homes: dict[Term, list[Latent]] = {term: [] for term in self.terms}
        for z, latent in self.latents.items():
            homes[self.priors[z] if self.priors[z] in homes else (self.reading([latent]) or self.terms)[0]].append(
                latent
            )
        return [replace(term, latents=tuple(latents)) for term, latents in homes.items()]


def _support_tests(latent: Latent) -> list[Node]:
    if not isinstance(latent.support, ArraySet):
        return []
    inside = latent.support.inside(latent.variable)
    return [indicator(condition).log_density for condition in (inside, P.all_of(inside))]


def _is_gaussian(state: _Elimination, latent: Latent) -> bool:
    if not gaussian.is_unbounded(latent):
        return False
    try:
        for term in state.reading([latent]):
            if conjugates.family_name(term) != "MvNormal":
                polynomial(term.log_density, [latent.variable], 2)
    except NoRule:
        return False
    return True


def _would_couple(state: _Elimination, latent: Latent) -> bool:
    """Whether it is shared by the cells of a discrete array, which can be summed over only while they are apart."""
    others = [other.variable for other in state.neighbours(latent)]
    return any(other.size > latent.variable.size and other.kind < Kind.REAL for other in others)


def _closed_forms(state: _Elimination) -> Iterator[Step]:
    """The integrals to try. Arrays come first, since integrating what they share would couple their cells."""
    keeps = LOWERING.get().keep_latents
    for latent in sorted(state.latents.values(), key=lambda latent: -latent.variable.size):
        z = latent.variable
        if keeps and z.kind == Kind.REAL and (z.shape or state.neighbours(latent)):
            continue
        if _would_couple(state, latent):
            continue
        if not keeps and _is_gaussian(state, latent):
            group = state.group(latent, partial(_is_gaussian, state))
            steps: list[Step] = [
                ([latent], partial(gaussian.by_cells, latent)),
                (group, partial(gaussian.jointly, group)),
            ]
            has_matrix = any(conjugates.family_name(term) == "MvNormal" for term in state.reading(group))
            in_turn = len(group) <= _MOST_IN_TURN and sum(other.variable.size > 1 for other in group) < 2
            yield from steps if in_turn and not has_matrix else steps[::-1]
        for rule in conjugates.RULES:
            yield [latent], partial(rule, latent)


def _bounded_forms(state: _Elimination) -> Iterator[Step]:
    """These come late, since their results fit no further exact rule."""
    for latent in () if LOWERING.get().keep_latents else list(state.latents.values()):
        if not _would_couple(state, latent):
            yield [latent], partial(gaussian.within_bounds, latent)


def _sums(state: _Elimination) -> Iterator[Step]:
    finite = [latent for latent in state.latents.values() if atoms_of(latent) is not None]
    for latent in sorted(finite, key=lambda latent: (-latent.variable.size, len(state.neighbours(latent)))):
        yield [latent], partial(enumerated, latent)


def _numerically(settings: Integration, latents: Sequence[Latent], terms: Sequence[Term]) -> Node:
    """One latent, cell by cell if it is an array; or two scalars, or a pair, on a finite range."""
    boxes = [x.support for x in latents if isinstance(x.support, Box) and x.variable.kind == Kind.REAL]
    if len(boxes) < len(latents):
        raise NoRule
    z, summands = latents[0].variable, [term.log_density for term in terms]
    if len(latents) == 1:
        with suppress(NoRule):
            integrand, (box,) = settled(Cellwise(z, summands).totals()), boxes
            return adaptive.log_integral(
                integrand,
                z,
                box.low,
                box.high,
                settings.rtol,
                settings.atol,
                settings.max_intervals,
                partial(by_cell, z),
            )
    if sum(latent.variable.size for latent in latents) != 2 or not all(map(is_bounded, boxes)):
        raise NoRule
    axes = [P.variable("a coordinate") for _ in range(2)]
    own = [axes] if len(latents) == 1 else [[axis] for axis in axes]
    parts = [P.reshape(P.stack(part), latent.variable.shape) for latent, part in zip(latents, own, strict=True)]
    lows, highs = (
        P.concatenate([P.flatten(P.broadcast(getattr(box, end), box.shape)) for box in boxes])
        for end in ("low", "high")
    )
    result, *ends = P.substitute(
        [settled([P.total(summand) for summand in summands]), *(P.take(x, i) for i in range(2) for x in (lows, highs))],
        {latent.variable: part for latent, part in zip(latents, parts, strict=True)},
    )
    slots = min(settings.max_intervals, _MOST_PANELS_IN_2D)
    if P.dependents(ends[:2], axes):  # the bounds of the outer integral cannot read the inner variable
        axes, ends = axes[::-1], ends[2:] + ends[:2]
    inner = adaptive.log_integral(
        result, axes[1], ends[2], ends[3], settings.rtol, 0.0 if settings.rtol else settings.atol, slots
    )
    return adaptive.log_integral(inner, axes[0], ends[0], ends[1], settings.rtol, settings.atol, slots)


def _integrals(state: _Elimination) -> Iterator[Step]:
    lowering = LOWERING.get()
    if lowering.integration is not None and not lowering.keep_latents:
        for latent in list(state.latents.values()):
            group = state.group(latent)
            yield group, partial(_numerically, lowering.integration, group)


def _advance(state: _Elimination) -> bool:
    for steps in (_closed_forms, _bounded_forms, _sums, _integrals):
        for latents, rule in steps(state):
            with suppress(NoRule):
                state.apply(latents, rule, masks=steps is _sums)
                return True
    return False


class NoMarginal(Refusal):
    """No rule integrates a latent out."""


def integrate_out(terms: list[Term]) -> list[Term]:
    """`terms` without latents; or, where the caller keeps them, with only continuous ones."""
    if not any(term.latents for term in terms):
        return terms
    state = _Elimination(terms)
    while state.latents and _advance(state):
        pass
    for z, latent in state.latents.items():
        if not LOWERING.get().keep_latents or z.kind != Kind.REAL:
            origin = state.priors[z].origin
            raise NoMarginal(
                f"the draw `{latent.name}` is hidden, and its marginal has no closed form{_remedy([z])}",
                origin.span if origin else None,
            )
    return state.with_latents()


def _remedy(variables: Sequence[Node]) -> str:
    if any(variable.kind < Kind.REAL for variable in variables):
        return "; a sum needs few values, and cells that do not depend on one another"
    if LOWERING.get().integration is None:
        return "; pass `integration=Integration()` to permit a numerical integral"
    return "; a numerical integral has one dimension, or two finite ones"


def log_integral(measure: Measure, region: Set | None) -> Node:
    """The log mass of a measure, or of a region, as the integral of its density."""
    what = f"the total mass of {measure.name}" if region is None else f"the mass that {measure.name} gives to a region"
    terms: list[Term] = []

    def on_draw(draw: Draw, own: Measure, bounds: Set | None = None) -> Value:
        if has_atoms_among_reals(own):
            raise Refusal(f"{what} has no closed form")
        x = own.support().template("the variate")
        support = own.support(x)
        if bounds is None:
            support = range_of_integral(own, support)
        else:
            bounds.conform(x, "a member of the region")
            if reference_of(support) != reference_of(support := intersection(support, bounds)):
                raise Refusal(f"{what} has no density to integrate: the region has fewer dimensions")
        latents = tuple(Latent("the variate", *pair) for pair in zip(nodes_of(x), array_sets(support), strict=True))
        terms.extend([Term(P.constant(0.0), latents=latents), *own.terms(x)])
        return x

    with without_latents():
        draw = Draw((), origin_of(measure))
        x = measure.unfold(draw, on_draw) if has_atoms_among_reals(measure) else on_draw(draw, measure, region)
        try:
            return summed(integrate_out(terms if region is None else [*terms, indicator(region.contains(x))]))
        except NoMarginal:
            variables = [latent.variable for term in terms for latent in term.latents]
            raise Refusal(f"{what} has no closed form{_remedy(variables)}", origin_of(measure).span) from None
