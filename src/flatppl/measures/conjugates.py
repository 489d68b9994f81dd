"""Conjugate integrals.

Each rule reads from the terms the kernel that they are proportional to. The integral is then the terms at any one
point, less the normalised kernel there, so every constant and every check of the terms is kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from flatppl import program as P
from flatppl.measures.base import Latent, Term
from flatppl.measures.dependence import Cellwise, NoRule, at, exponent_of, polynomial
from flatppl.program import Kind, Node
from flatppl.values.sets import Box, Constrained

#: A family, and which of its point (0) and parameters (1, 2, ...) reads the latent.
Slot = tuple[str, int]

#: As a function of the slot `s`, the density is `s^a exp(-b s^k)`. These give `a`, `k`, and `b s^k` itself.
_POWER_LAWS: dict[Slot, Callable[..., tuple[P.Operand, int, Node]]] = {
    ("Gamma", 0): lambda x, shape, rate: (shape - 1, 1, rate * x),
    ("Gamma", 2): lambda x, shape, rate: (shape, 1, rate * x),
    ("Exponential", 0): lambda x, rate: (0.0, 1, rate * x),
    ("Exponential", 1): lambda x, rate: (1.0, 1, rate * x),
    ("ChiSquared", 0): lambda x, k: (k / 2 - 1, 1, x / 2),
    ("InverseGamma", 0): lambda x, shape, scale: (-shape - 1, -1, scale / x),
    ("InverseGamma", 2): lambda x, shape, scale: (shape, 1, scale / x),
    ("Poisson", 1): lambda count, rate: (count, 1, rate),
    ("Normal", 2): lambda x, mu, sigma: (-1.0, -2, 0.5 * P.square((x - mu) / sigma)),
    ("Laplace", 2): lambda x, location, scale: (-1.0, -1, P.absolute(x - location) / scale),
}
#: The powers of the slot `p`, and of `1 - p`.
_BETA_POWERS: dict[Slot, Callable[..., tuple[P.Operand, P.Operand]]] = {
    ("Beta", 0): lambda x, alpha, beta: (alpha - 1, beta - 1),
    ("Bernoulli", 1): lambda k, p: (k, 1 - k),
    ("Binomial", 2): lambda k, n, p: (k, n - k),
    ("Geometric", 1): lambda k, p: (1.0, k),
}
#: The power of each entry of the slot.
_DIRICHLET_POWERS: dict[Slot, Callable[..., Node]] = {
    ("Dirichlet", 0): lambda x, alpha: alpha - 1,
    ("Categorical", 1): lambda k, p: P.equal(P.expand(k), 1 + np.arange(p.shape[-1])),
    ("Categorical0", 1): lambda k, p: P.equal(P.expand(k), np.arange(p.shape[-1])),
    ("Multinomial", 2): lambda counts, n, p: counts,
}
#: The logarithm of the mean of `exp(t k)`.
_COUNT_CUMULANTS: dict[str, Callable[..., Node]] = {
    "Poisson": lambda t, rate: rate * P.expm1(t),
    "Binomial": lambda t, n, p: n * P.log1p(p * P.expm1(t)),
    "Geometric": lambda t, p: -P.log1p(-(1 - p) / p * P.expm1(t)),
    "NegativeBinomial": lambda t, alpha, beta: -alpha * P.log1p(-P.expm1(t) / beta),
    "NegativeBinomial2": lambda t, mu, psi: -psi * P.log1p(-mu / psi * P.expm1(t)),
}


def family_name(term: Term) -> str:
    return term.family.__name__ if term.family and term.point is not None else ""


def _slot(term: Term, z: Node) -> tuple[Slot, list[Node]]:
    """The one slot of a term that reads `z`, and all its slots."""
    slots = [] if term.point is None else [term.point, *term.parameters]
    reading = [index for index, node in enumerate(slots) if P.depends(node, [z])]
    return ((family_name(term), reading[0]) if len(reading) == 1 else ("", 0)), slots


def _has_ends(latent: Latent, low: float, high: float) -> bool:
    box = latent.support
    return (
        isinstance(box, Box)
        and box.kind == Kind.REAL
        and (P.uniform_value(box.low), P.uniform_value(box.high)) == (low, high)
    )


def _rescaled(value: Node, proper: Node, log_kernel: Node) -> Node:
    """The integral, from the terms and the normalised kernel at one point. An impossible observation settles it."""
    return P.where(P.equal(value, -math.inf), -math.inf, value - P.where(proper, log_kernel, math.nan))


def gamma(latent: Latent, terms: Sequence[Term]) -> Node:
    """A kernel `z^a exp(-b z^k)`, or the `exp(-b z - c / z) / sqrt(z)` of an exponential variance."""
    z = latent.variable
    if not _has_ends(latent, 0, math.inf):
        raise NoRule
    cells = Cellwise(z, [term.log_density for term in terms])
    shape, rates = P.constant(1.0), dict[float, Node]()
    for index, term in enumerate(terms):
        slot, slots = _slot(term, z)
        if slot in _POWER_LAWS:
            inner = exponent_of(slots[slot[1]], z)
            a, k, rate = _POWER_LAWS[slot](*(at(node, z, 1.0) for node in slots))
        else:
            inner, a, k, rate = 1, 0.0, 1, -at(polynomial(term.log_density, [z], 1).get(1, P.constant(0.0)), z, 1.0)
        shape = shape + cells.gather(index, P.constant(a) * inner)
        rates[inner * k] = rates.get(inner * k, 0.0) + cells.gather(index, rate)
    if rates.keys() == {1, -1} and P.uniform_value(shape) == 0.5:
        b, c = rates[1], rates[-1]
        root = P.where(c > 0, P.sqrt(b * c), 0.0)
        point = P.frozen((root + 1) / b)
        return _rescaled(
            cells.total_at(point), b > 0, 0.5 * P.log(b / (math.pi * point)) + 2 * root - b * point - c / point
        )
    if len(rates) != 1 or 0 in rates:
        raise NoRule
    ((power, b),) = rates.items()
    a = shape / power  # `z^power` has a gamma law of this shape
    proper = (a > 0) & (b > 0)
    mean = P.frozen(P.where(proper, a / b, 1.0))
    point = P.power(mean, 1 / power)
    # In this form no digits cancel when `a` is large.
    log_kernel = P.saturated_poisson(a) - P.deviance(a, b * mean) + P.log(abs(power) * a / point)
    return _rescaled(cells.total_at(point), proper, log_kernel)


def _log_dirichlet(point: Node, alpha: Node) -> Node:
    return P.total((alpha - 1) * P.log(point) - P.lgamma(alpha), -1) + P.lgamma(P.total(alpha, -1))


def _centre(alpha: Node) -> tuple[Node, Node]:
    """The mean of a Dirichlet kernel, and whether that is proper."""
    proper = P.all_of(alpha > 0, -1)
    safe = P.where(P.expand(proper), alpha + 1, 1.0)
    return P.frozen(safe / P.expand(P.total(safe, -1))), proper


def beta(latent: Latent, terms: Sequence[Term]) -> Node:
    z = latent.variable
    if not _has_ends(latent, 0, 1):
        raise NoRule
    cells, alpha = Cellwise(z, [term.log_density for term in terms]), P.constant(1.0)
    for index, term in enumerate(terms):
        slot, slots = _slot(term, z)
        if slot not in _BETA_POWERS or exponent_of(slots[slot[1]], z) != 1:
            raise NoRule
        if P.uniform_value(at(slots[slot[1]], z, 1.0)) != 1:
            raise NoRule
        alpha = alpha + P.stack([cells.gather(index, power) for power in _BETA_POWERS[slot](*slots)], -1)
    centre, proper = _centre(alpha)
    return _rescaled(cells.total_at(P.take(centre, 0, -1)), proper, _log_dirichlet(centre, alpha))


def _is_vector_on(latent: Latent, constraint: str) -> bool:
    return (
        isinstance(latent.support, Constrained)
        and latent.support.constraint == constraint
        and latent.variable.ndim == 1
    )


def _total_at(terms: Sequence[Term], z: Node, value: Node) -> Node:
    return at(reduce(P.add, [P.total(term.log_density) for term in terms]), z, value)


def dirichlet(latent: Latent, terms: Sequence[Term]) -> Node:
    z, alpha = latent.variable, P.constant(1.0)
    if not _is_vector_on(latent, "stdsimplex"):
        raise NoRule
    for term in terms:
        slot, slots = _slot(term, z)
        if slot not in _DIRICHLET_POWERS or slots[slot[1]] is not P.broadcast(z, slots[slot[1]].shape):
            raise NoRule
        powers = _DIRICHLET_POWERS[slot](*slots)
        alpha = alpha + P.total(powers, range(powers.ndim - 1))
    centre, proper = _centre(alpha)
    return _rescaled(_total_at(terms, z, centre), proper, _log_dirichlet(centre, alpha))


def counts(latent: Latent, terms: Sequence[Term]) -> Node:
    """A law of counts, with weights that are exponential in the count."""
    z = latent.variable
    priors = [term for term in terms if family_name(term) in _COUNT_CUMULANTS and term.point is P.cast(z, Kind.REAL)]
    if z.kind != Kind.INT or len(priors) != 1 or P.dependents(priors[0].parameters, [z]):
        raise NoRule
    (prior,), box = priors, latent.support
    if not isinstance(box, Box) or P.uniform_value(box.whole_ends()[0]) != 0:
        raise NoRule
    if P.uniform_value(box.high) != math.inf and box.high is not P.unbroadcast(prior.parameters[0]):
        raise NoRule
    others = [term.log_density for term in terms if term is not prior]
    cells, slope, constant = Cellwise(z, others), P.constant(0.0), P.constant(0.0)
    for index, log_weight in enumerate(others):
        parts = polynomial(log_weight, [z], 1)
        slope, constant = (
            slope + cells.gather(index, at(parts.get(1, P.constant(0.0)), z, 1)),
            constant + cells.gather(index, parts.get(0, 0.0)),
        )
    valid = ~P.isnan(at(prior.log_density, z, 0))
    return P.valid_if(valid, constant + _COUNT_CUMULANTS[family_name(prior)](slope, *prior.parameters))


def _only_entries(latent: Latent, terms: Sequence[Term], constraint: str) -> Term:
    """The one term, which must score each entry of a constrained vector with a scalar family."""
    term, z = terms[0], latent.variable
    if (
        not _is_vector_on(latent, constraint)
        or len(terms) > 1
        or term.point is not z
        or term.log_density.shape != z.shape
    ):
        raise NoRule
    if not family_name(term) or P.dependents(term.parameters, [z]):
        raise NoRule
    return term


def zero_sum(latent: Latent, terms: Sequence[Term]) -> Node:
    """Independent normal entries on the plane: the density of their sum at 0."""
    term = _only_entries(latent, terms, "zerosum")
    if family_name(term) != "Normal":
        raise NoRule
    mean, variance = P.total(term.parameters[0]), P.total(P.square(term.parameters[1]))
    return P.normal_log_density(mean / P.sqrt(variance)) - 0.5 * P.log(variance)


def ordered(latent: Latent, terms: Sequence[Term]) -> Node:
    """Independent entries with one continuous law: all orders are equally likely."""
    if any(P.unbroadcast(parameter).size > 1 for parameter in _only_entries(latent, terms, "ordered").parameters):
        raise NoRule
    return P.constant(-math.lgamma(latent.variable.size + 1))


RULES = (gamma, beta, dirichlet, counts, zero_sum, ordered)
