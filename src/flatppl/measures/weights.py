"""Measures that change another's mass: weights, truncation and normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from flatppl import program as P
from flatppl.errors import CompilationError, Refusal
from flatppl.measures.base import Draw, Mass, Measure, OnDraw, Term, has_atoms_among_reals, log_mass_in, without_latents
from flatppl.measures.fundamental import Dirac, Flat, indicator, is_bounded
from flatppl.program import Node
from flatppl.values.data import Record, Value
from flatppl.values.sets import Set, intersection, intersects_exactly


@dataclass(eq=False)
class Derived(Measure):
    """A measure on the space of `base`, with a density against it."""

    base: Measure

    def support(self, at: Value | None = None) -> Set:
        return self.base.support(at)

    def span(self) -> Set:
        return self.base.span() if type(self).support is Derived.support else self.support()

    def reference(self) -> tuple[object, ...]:
        return self.base.reference()


class _Multiple(Derived):
    """A constant multiple of `base`."""

    def unfold(self, draw: Draw, on_draw: OnDraw) -> Value:
        on_draw(draw.part("weight"), replace(self, base=Dirac(Record({}))))
        return self.base.unfold(draw.part("base"), on_draw)

    def summands(self) -> Sequence[Measure]:
        return [replace(self, base=summand) for summand in self.base.summands()]


@dataclass(eq=False)
class Scaled(_Multiple):
    """A constant multiple. `weight` is kept as the model wrote it, for the proof that a mixture has mass 1."""

    weight: Node
    name = "a weighted measure"

    @property
    def mass(self) -> Mass:
        if self.weight.value is not None and self.weight.value in (0, 1):
            return self.base.mass if self.weight.value else Mass.NULL
        return Mass.FINITE if self.base.mass == Mass.NORMALIZED else self.base.mass

    def terms(self, x: Value) -> list[Term]:
        return [*self.base.terms(x), Term(P.log(self.weight))]

    def log_mass(self) -> Node:
        return super().log_mass() if self.mass == Mass.NULL else P.log(self.weight) + self.base.log_mass()

    def total_mass(self) -> Node:
        return super().total_mass() if self.mass == Mass.NULL else self.weight * self.base.total_mass()

    def log_mass_within(self, region: Set) -> Node:
        return P.log(self.weight) + log_mass_in(self.base, region)

    def split_weight(self) -> tuple[Node, Measure]:
        if self.weight.op is P.exp:  # a log weight stays one, where it cannot underflow
            return P.constant(1.0), self
        inner, rest = self.base.split_weight()
        return self.weight * inner, rest


@dataclass(eq=False)
class LogScaled(_Multiple):
    """A constant multiple, given by its logarithm."""

    log_weight: Node
    name = "a weighted measure"

    @property
    def mass(self) -> Mass:
        return Mass.FINITE if self.base.mass == Mass.NORMALIZED else self.base.mass

    def terms(self, x: Value) -> list[Term]:
        return [*self.base.terms(x), Term(self.log_weight)]

    def log_mass(self) -> Node:
        return self.log_weight + self.base.log_mass()

    def log_mass_within(self, region: Set) -> Node:
        return self.log_weight + log_mass_in(self.base, region)


@dataclass(eq=False)
class Weighted(Derived):
    """`base` times a function of the variate, whose logarithm `weight` gives as terms."""

    weight: Callable[[Value], list[Term]]
    name = "a measure weighted by a function"

    @property
    def mass(self) -> Mass:
        return Mass.NULL if self.base.mass == Mass.NULL else Mass.UNKNOWN

    def terms(self, x: Value) -> list[Term]:
        with without_latents():
            weight = self.weight(x)
        return [*self.base.terms(x), *weight]

    def log_mass(self) -> Node:
        if len(summands := self.base.summands()) > 1:
            scales, rests = zip(*(summand.split_weight() for summand in summands), strict=True)
            return P.log_mixture([replace(self, base=rest).log_mass() for rest in rests], scales)
        return super().log_mass()

    def unfold(self, draw: Draw, on_draw: OnDraw) -> Value:
        if not has_atoms_among_reals(self):
            return on_draw(draw, self)
        x = self.base.unfold(draw.part("base"), on_draw)
        on_draw(draw.part("weight"), Weighted(Dirac(Record({})), lambda _: self.weight(x)))
        return x


@dataclass(eq=False)
class Tilted(Weighted):
    """`base` weighted by the density of the measure `density`. `tilt` is this, normalised."""

    density: Measure
    name = "a tilted measure"

    def support(self, at: Value | None = None) -> Set:
        return intersection(self.base.support(at), self.density.support(at))

    def log_mass(self) -> Node:
        with suppress(Refusal):
            if isinstance(self.base, Flat) and self.base.reference() == self.density.reference():
                return log_mass_in(self.density, self.base.region)
        return super().log_mass()


def tilted(density: Measure, base: Measure) -> Measure:
    base.support().conform(density.support().template(""), "the variate of each operand of `tilt`")
    return base if isinstance(base, Dirac) else normalized(Tilted(base, density.terms, density))


@dataclass(eq=False)
class Truncated(Derived):
    region: Set
    name = "a truncated measure"

    @property
    def mass(self) -> Mass:
        if self.base.mass <= Mass.FINITE:
            return Mass.FINITE if self.base.mass else Mass.NULL
        return Mass.FINITE if self.base.mass == Mass.LOCALLY_FINITE and is_bounded(self.region) else Mass.UNKNOWN

    def support(self, at: Value | None = None) -> Set:
        return intersection(self.base.support(at), self.region)

    def summands(self) -> Sequence[Measure]:
        return [Truncated(summand, self.region) for summand in self.base.summands()]

    def terms(self, x: Value) -> list[Term]:
        return [*self.base.terms(x), indicator(self.region.contains(x))]

    def log_mass(self) -> Node:
        return log_mass_in(self.base, self.region)

    def log_mass_within(self, region: Set) -> Node:
        for first, second in ((self.region, region), (region, self.region)):
            if intersects_exactly(first, second):
                return log_mass_in(self.base, intersection(first, second))
        return super().log_mass_within(region)

    def split_weight(self) -> tuple[Node, Measure]:
        weight, rest = self.base.split_weight()
        return weight, self if rest is self.base else Truncated(rest, self.region)

    def total_mass(self) -> Node:
        weight, rest = self.split_weight()
        return weight * P.exp(rest.log_mass())


@dataclass(eq=False)
class Normalized(Derived):
    name = "a normalised measure"

    @property
    def mass(self) -> Mass:
        return Mass.NORMALIZED

    def _log_normalizer(self) -> Node:
        with without_latents():
            log_mass = self.base.log_mass()
        if log_mass.value is not None and math.isinf(log_mass.value):
            raise _not_normalisable(self.base, log_mass.value < 0)
        return P.valid_if(P.isfinite(log_mass), log_mass)

    def _divided(self, measure: Measure) -> Measure:
        return LogScaled(measure, -self._log_normalizer())

    def unfold(self, draw: Draw, on_draw: OnDraw) -> Value:
        return self._divided(self.base).unfold(draw, on_draw) if has_atoms_among_reals(self) else on_draw(draw, self)

    def summands(self) -> Sequence[Measure]:
        summands = self.base.summands()
        return [self._divided(summand) for summand in summands] if len(summands) > 1 else [self]

    def terms(self, x: Value) -> list[Term]:
        # The terms of `base` no longer describe the law of the point, so they lose their family.
        plain = [Term(term.log_density, origin=term.origin, latents=term.latents) for term in self.base.terms(x)]
        return [*plain, Term(-self._log_normalizer())]

    def log_mass_within(self, region: Set) -> Node:
        return log_mass_in(self.base, region) - self._log_normalizer()


def _not_normalisable(measure: Measure, is_null: bool) -> CompilationError:
    return CompilationError(f"{measure.name} has {'zero' if is_null else 'infinite'} mass, so it cannot be normalised")


def normalized(measure: Measure) -> Measure:
    while isinstance(measure, Scaled | LogScaled) and measure.mass != Mass.NULL:
        if (measure.weight if isinstance(measure, Scaled) else measure.log_weight).value is None:
            break  # it may be invalid at run time
        if isinstance(measure, Scaled) and not 0 < measure.weight.value < math.inf:
            break
        measure = measure.base
    if measure.mass in (Mass.NULL, Mass.LOCALLY_FINITE):
        raise _not_normalisable(measure, measure.mass == Mass.NULL)
    return measure if measure.mass == Mass.NORMALIZED else Normalized(measure)
