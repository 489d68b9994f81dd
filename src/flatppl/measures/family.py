"""The frame of a built-in distribution: a family gives the formulas, and this module makes them safe."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError, Refusal
from flatppl.measures.base import Mass, Measure, Term
from flatppl.program import Kind, Node
from flatppl.values.data import Value, numbers, tensor
from flatppl.values.functions import Function
from flatppl.values.requirements import INVALID_PARAMETER, labelled
from flatppl.values.sets import REALS, ArraySet, Box, Set, intersection, interval

_MOST_ATOMS_SUMMED = 4096
#: The base distributions by name.
FAMILIES: dict[str, type[Family]] = {}


class Domain(NamedTuple):
    """What a parameter must be."""

    wording: str
    test: Callable[[Node], Node]
    rank: int = 0
    kind: Kind = Kind.REAL


def _probability(p: Node) -> Node:
    return P.at_least(p, 0) & P.at_least(1, p)


REAL = Domain("real", lambda x: P.constant(True))
POSITIVE = Domain("positive", lambda x: P.at_least(x, 0, strict=True))
NONNEGATIVE = Domain("at least 0", lambda x: P.at_least(x, 0))
PROBABILITY = Domain("between 0 and 1", _probability)
COUNT = Domain("at least 0", lambda x: P.at_least(x, 0), kind=Kind.INT)
DIMENSION = Domain("at least 1", lambda n: P.at_least(n, 1), kind=Kind.INT)
REAL_VECTOR = REAL._replace(rank=1)
POSITIVE_VECTOR = POSITIVE._replace(rank=1)
REAL_MATRIX = REAL._replace(rank=2)
POSITIVE_DEFINITE = Domain("positive definite", lambda a: ~P.isnan(P.cholesky(a)), 2)
# The slack in the sum leaves room for float32 and for probabilities typed to a few digits.
SIMPLEX = Domain("probabilities that sum to 1", lambda p: P.at_least(p, 0) & (P.absolute(P.total(p) - 1) < 2e-3), 1)


class Family:
    """Formulas in terms of the parameters, in their documented order. They hold on the support only.

    The optional ones are None where the family has no closed form.
    """

    parameters: ClassVar[Mapping[str, Domain]]
    #: The support, or a function of the parameters that gives it.
    support: ClassVar[Any] = REALS
    #: `log_density(x, *parameters)`.
    log_density: ClassVar[Callable[..., Node]]
    #: `log_tails(x, *parameters)`: the log masses at or below `x`, and above it.
    log_tails: ClassVar[Callable[..., tuple[Node, Node]] | None] = None
    #: `tail_point(log_p, upper, *parameters)`: the point with that log mass below it, or above it where `upper`.
    tail_point: ClassVar[Callable[..., Node] | None] = None
    #: `quantile(u, *parameters)`, for a family whose quantile has no such form in logs.
    quantile: ClassVar[Callable[..., Node] | None] = None
    #: `sample(key, *parameters)`. Without it a scalar is drawn through its quantile, its tails or its density.
    sample: ClassVar[Callable[..., Node] | None] = None
    #: `period(*parameters)`: for a density that repeats, the ends of the period that draws and tails refer to.
    period: ClassVar[Callable[..., tuple[Node, Node]] | None] = None
    #: `mean(*parameters)`.
    mean: ClassVar[Callable[..., Node] | None] = None
    #: `information(*parameters)`: the entries (i, j), i <= j, of the Fisher information that are not zero.
    information: ClassVar[Callable[..., Mapping[tuple[int, int], Node]] | None] = None
    #: `check(*parameters)` raises if their shapes do not fit together.
    check: ClassVar[Callable[..., None] | None] = None
    #: Whether the formula itself gives minus infinity at an infinite point.
    decays: ClassVar[bool] = False
    mass: ClassVar[Mass] = Mass.NORMALIZED


def distribution(family: type[Family]) -> type[Family]:
    """Makes a family a distribution of the base module."""
    FAMILIES[family.__name__] = family
    return family


def constructor(family: type[Family]) -> Function:
    def run(bound: dict[str, Value]) -> Value:
        nodes = [
            P.cast(numbers(bound[name], f"`{name}` of `{family.__name__}`", domain.rank, domain.kind), Kind.REAL)
            for name, domain in family.parameters.items()
        ]
        if family.check is not None:
            family.check(*nodes)
        return Distribution(family, tuple(nodes))

    return Function(f"`{family.__name__}`", tuple(family.parameters), run)


@dataclass(eq=False)
class Distribution(Measure):
    family: type[Family]
    parameters: tuple[Node, ...]

    def __post_init__(self) -> None:
        self.name = f"`{self.family.__name__}`"

    @property
    def mass(self) -> Mass:
        return self.family.mass

    def support(self, at: Value | None = None) -> ArraySet:
        support: ArraySet = (
            self.family.support(*self.parameters) if callable(self.family.support) else self.family.support
        )
        return support

    def span(self) -> ArraySet:
        """Where draws lie: the support, or one period of it."""
        return self.support() if self.family.period is None else interval(*self.family.period(*self.parameters))

    def closed(self, box: Box) -> Box:
        """For a density that repeats, an open side of a region ends where the period does."""
        if self.family.period is None:
            return box
        low, high = self.family.period(*self.parameters)
        return interval(P.where(P.isinf(box.low), low, box.low), P.where(P.isinf(box.high), high, box.high))

    def validity(self) -> list[Node]:
        """For each parameter, whether it is in its domain."""
        pairs = zip(self.family.parameters.values(), self.parameters, strict=True)
        return [P.all_of(domain.test(parameter)) for domain, parameter in pairs]

    def refuse_if_invalid(self) -> None:
        for (name, domain), valid in zip(self.family.parameters.items(), self.validity(), strict=True):
            if valid.value is not None and not valid.value:
                raise CompilationError(f"`{name}` of {self.name} must be {domain.wording}")

    def guarded(self, result: Node) -> Node:
        return P.valid_if(labelled(reduce(P.logical_and, self.validity()), INVALID_PARAMETER), result)

    def terms(self, x: Value) -> list[Term]:
        support = self.support()
        given = support.conform(x, f"a point of {self.name}").node
        point = P.cast(given, Kind.REAL)
        inside = P.all_of(support.inside(given))
        if given.kind == Kind.REAL and not self.family.decays:
            inside = inside & ~P.any_of(P.isinf(given))
        log_density = P.where(inside, self.family.log_density(point, *self.parameters), -math.inf)
        return [Term(self.guarded(log_density), self.family, self.parameters, point)]

    def log_tails(self, x: Node) -> tuple[Node, Node]:
        """The log masses at or below `x` and above it, for any real `x`."""
        support = self.span()
        if self.family.log_tails is None or not isinstance(support, Box):
            raise Refusal(f"the distribution function of {self.name} has no closed form")
        x = x if support.kind == Kind.REAL else P.floor(x)
        under, over = x <= support.low if support.kind == Kind.REAL else x < support.low, x >= support.high
        below, above = self.family.log_tails(x, *self.parameters)
        return (
            self.guarded(P.where(under, -math.inf, P.where(over, 0.0, below))),
            self.guarded(P.where(under, 0.0, P.where(over, -math.inf, above))),
        )

    def log_mass_within(self, region: Set) -> Node:
        support = self.support()
        if not isinstance(support, Box) or not isinstance(region, Box) or support.shape:
            return super().log_mass_within(region)
        box = intersection(support, region)
        assert isinstance(box, Box)
        low, high = box.low, box.high
        if support.kind < Kind.REAL:
            first, high = box.whole_ends()
            low = first - 1
            if low.value is not None and high.value is not None and high.value - low.value <= _MOST_ATOMS_SUMMED:
                return self._log_sum(np.arange(low.value + 1, high.value + 1).astype(int))
        elif region.kind < Kind.REAL:
            return P.constant(-math.inf)
        if self.family.log_tails is None:
            raise Refusal(f"the mass that {self.name} gives to an interval has no closed form")
        if self.family.period is not None:
            return self._log_around(self.closed(box))
        return self.guarded(self._log_between(low, high, support))

    def _log_around(self, box: Box) -> Node:
        """The log mass of an interval that may reach into several periods."""
        span = self.span()
        assert isinstance(span, Box)
        length = span.high - span.low
        first, last = (P.floor((end - span.low) / length) for end in (box.low, box.high))
        low, high = box.low - first * length, box.high - last * length
        # The tails are taken as plain masses here, since their logarithms have no slope at the end of a period.
        outer = P.exp(self.log_tails(low)[1]) + P.exp(self.log_tails(high)[0])
        return self.guarded(
            P.where(
                last > first,
                P.log(outer + (last - first - 1)),
                P.where(last < first, -math.inf, self._log_between(low, high, span)),
            )
        )

    def _log_sum(self, atoms: np.ndarray) -> Node:
        atom = P.variable("atom", (), Kind.INT)
        (term,) = self.terms(tensor(atom))
        return P.logsumexp(P.vectorize([term.log_density], {atom: P.constant(atoms)}, atoms.size)[0])

    def _log_between(self, low: Node, high: Node, support: Box) -> Node:
        """The log mass of (low, high], from the tail in which no digits cancel."""
        tails = self.family.log_tails
        assert tails is not None
        bottom = support.low if support.kind == Kind.REAL else support.low - 1
        from_bottom, to_top = low <= bottom, high >= support.high
        below_low, above_low = tails(low, *self.parameters)
        below_high, above_high = tails(high, *self.parameters)
        upper = above_low < below_low
        larger, smaller = P.where(upper, above_low, below_high), P.where(upper, above_high, below_low)
        between = larger + P.log_one_minus_exp(smaller - larger)
        mass = P.where(from_bottom, P.where(to_top, 0.0, below_high), P.where(to_top, above_low, between))
        return P.where(P.at_least(high, low, strict=True), mass, -math.inf)
