"""What every measure provides, and the list of terms that its density is."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from flatppl import program as P
from flatppl.errors import CompilationError, Refusal, Span
from flatppl.program import Kind, Node
from flatppl.values.cells import Cells
from flatppl.values.data import Value
from flatppl.values.sets import Box, Constrained, Set
lazy from flatppl.measures.family import Family
lazy from flatppl.measures.marginals import log_integral


@dataclass(frozen=True)
class Integration:
    """Permits numerical integrals where no exact rule applies."""

    rtol: float = 1e-5
    atol: float = 0.0
    max_intervals: int = 128


@dataclass(frozen=True)
class Lowering:
    """What may be done where a density has no exact form."""

    integration: Integration | None = None
    #: Leave hidden continuous draws in the terms as variables, for the caller to integrate out.
    keep_latents: bool = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = LOWERING.set(self)
        try:
            yield
        finally:
            LOWERING.reset(token)


LOWERING = ContextVar("lowering", default=Lowering())  # noqa: B039 (it is immutable)


def without_latents() -> AbstractContextManager[None]:
    """For a density that is needed as one number, so that no hidden draw can be left to the caller."""
    return replace(LOWERING.get(), keep_latents=False).applied()


class Mass(enum.IntEnum):
    """What is known of a total mass before any parameter has a value, from the most to the least."""

    NULL = 0
    NORMALIZED = 1
    FINITE = 2
    LOCALLY_FINITE = 3
    UNKNOWN = 4


class Origin(NamedTuple):
    """The binding that a term comes from."""

    name: str
    span: Span | None


class Draw(NamedTuple):
    """One `draw` of the model, or one factor of a measure. `key` tells it from every other."""

    key: Hashable
    origin: Origin

    def part(self, key: Hashable, field: str | None = None) -> Draw:
        name = ".".join(filter(None, (self.origin.name, field)))
        return Draw((self.key, key), self.origin._replace(name=name))


#: Gives a draw from a measure its value.
OnDraw = Callable[[Draw, "Measure"], Value]


@dataclass(frozen=True, eq=False)
class Latent:
    """A hidden draw, which a density has yet to integrate out. `support` may depend on other variables."""

    name: str
    variable: Node
    support: Set


@dataclass(frozen=True, eq=False)
class Term:
    """One summand of a log density. `log_density` has an element for each independent cell or row."""

    log_density: Node
    #: For a built-in distribution: which one, its parameters and the point scored, cell by cell.
    family: type[Family] | None = None
    parameters: tuple[Node, ...] = ()
    point: Node | None = None
    origin: Origin | None = None
    #: The hidden draws whose prior this term is, or is the first part of.
    latents: tuple[Latent, ...] = ()

    @property
    def nodes(self) -> list[Node]:
        return [self.log_density, *self.parameters, *([] if self.point is None else [self.point])]


def map_terms(function: Callable[[list[Node]], Sequence[Node]], terms: Sequence[Term]) -> list[Term]:
    """`terms` with all their nodes passed through one transformation of programs."""
    new = iter(function([node for term in terms for node in term.nodes]))
    return [
        replace(
            term,
            log_density=next(new),
            parameters=tuple(next(new) for _ in term.parameters),
            point=None if term.point is None else next(new),
        )
        for term in terms
    ]


def lift_set(cells: Cells, each: Set) -> Set:
    """The arrays, or tables, with one member of `each` in every cell."""

    def lift(box: Box) -> Box:
        own = box.shape[len(cells.shape) :]
        low, high = (
            x if x.value is not None else cells.lift_nodes([P.broadcast(x, own)])[0] for x in (box.low, box.high)
        )
        return replace(box, low=low, high=high)

    return each.power(cells.shape).map_boxes(lift)


def lift_terms(cells: Cells, terms: Sequence[Term]) -> list[Term]:
    """The terms of one cell, for all cells. Each cell has its own hidden draws."""
    cells = cells.copy()
    arrays = {}
    for latent in (latent for term in terms for latent in term.latents):
        arrays[latent] = P.variable(latent.name, cells.shape + latent.variable.shape, latent.variable.kind)
        cells.spread(latent.variable, arrays[latent])
    return [
        replace(term, latents=tuple(Latent(x.name, arrays[x], lift_set(cells, x.support)) for x in term.latents))
        for term in map_terms(cells.lift_nodes, terms)
    ]


def summed(terms: Sequence[Term]) -> Node:
    """The log density."""
    if hidden := [latent.name for term in terms for latent in term.latents]:
        raise Refusal(f"the hidden draw `{hidden[0]}` cannot be integrated out here")
    return settled([P.cast(P.total(term.log_density), Kind.REAL) for term in terms])


def settled(totals: Sequence[Node]) -> Node:
    """The sum, element by element. Minus infinity settles it, even if that makes another summand invalid."""
    plain = reduce(P.add, totals, P.constant(0.0))
    if sum(total.value is None or not np.isfinite(total.value).all() for total in totals) < 2:
        return plain
    impossible = reduce(P.logical_or, [P.equal(total, -math.inf) for total in totals])
    return P.where(impossible, -math.inf, plain)


class Measure(Value):
    #: How messages call it.
    name = "this measure"
    #: Where the model builds it, for errors that only show when its density is asked for.
    origin: Origin | None = None

    def describe(self) -> str:
        return "a measure"

    @property
    def mass(self) -> Mass:
        raise NotImplementedError

    def support(self, at: Value | None = None) -> Set:
        """A set that holds all the mass. Bounds that depend on other parts of the variate read them from `at`."""
        raise NotImplementedError

    def span(self) -> Set:
        """What an integral runs over: the support, or one period of it."""
        return self.support()

    def terms(self, x: Value) -> list[Term]:
        """The log density at `x`, all constants included."""
        raise NotImplementedError

    def log_density(self, x: Value) -> Node:
        with without_latents():
            return summed(self.terms(x))

    def log_mass(self) -> Node:
        if self.mass <= Mass.NORMALIZED:
            return P.constant(0.0 if self.mass else -math.inf)
        return _log_integral(self, None)

    def total_mass(self) -> Node:
        return P.exp(self.log_mass())

    def log_mass_within(self, region: Set) -> Node:
        return _log_integral(self, region)

    def unfold(self, draw: Draw, on_draw: OnDraw) -> Value:
        """A variate, made of one value from `on_draw` for each of the smallest factors, parents first."""
        return on_draw(draw, self)

    def summands(self) -> Sequence[Measure]:
        """The measures that this one is the sum of."""
        return [self]

    def split_weight(self) -> tuple[Node, Measure]:
        """A constant factor and the rest. Mixtures keep the factor out of the logarithm, since it may be zero."""
        return P.constant(1.0), self

    def reference(self) -> tuple[object, ...]:
        """What the density is against. Only densities with equal references can be added."""
        return reference_of(self.support())


def _log_integral(measure: Measure, region: Set | None) -> Node:
    return log_integral(measure, region)


def log_mass_in(measure: Measure, region: Set) -> Node:
    """The log mass of a region: by the measure's own rule, or else as an integral of its density."""
    if type(measure).log_mass_within is not Measure.log_mass_within:
        with suppress(Refusal):
            return measure.log_mass_within(region)
    return _log_integral(measure, region)


def range_of_integral(measure: Measure, support: Set) -> Set:
    """`support`, cut to one period if the density of a scalar repeats."""
    return measure.span() if isinstance(support, Box) and not support.shape else support


def has_atoms_among_reals(measure: Measure) -> bool:
    """Whether some of its mass is on single points of a real variate, where no integral would find it."""
    parts = measure.support().parts()
    try:
        references = measure.reference()
    except Refusal:
        return True
    pairs = zip(references, parts, strict=True) if len(references) == len(parts) else product(references, parts)
    return any(reference in ("counting", "mixed") and part.kind >= Kind.REAL for reference, part in pairs)


def reference_of(support: Set) -> tuple[object, ...]:
    references: list[object] = []
    for part in support.parts():
        if isinstance(part, Constrained) and part.constraint not in ("ordered",):
            references.append(part.constraint)
        else:
            discrete = np.unique(part.is_discrete if isinstance(part, Box) else False)
            references.append(("lebesgue", "counting")[int(discrete[0])] if discrete.size == 1 else "mixed")
    return tuple(references)


def require_probability(measure: Measure, what: str) -> None:
    if measure.mass != Mass.NORMALIZED:
        raise CompilationError(
            f"{what} needs a probability measure, and {measure.name} is not known to be one; use `normalize(...)`"
        )


def origin_of(measure: Measure) -> Origin:
    return measure.origin or Origin("", None)
