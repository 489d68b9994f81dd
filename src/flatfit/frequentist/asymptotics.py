"""The large-sample laws of profile likelihood ratios (Cowan, Cranmer, Gross and Vitells, arXiv:1007.1727).

`a` is the root of the statistic on the Asimov data: the distance between two hypotheses in standard errors.
"""

from __future__ import annotations

import math
from statistics import NormalDist

#: The expected results are those of an estimate that falls this many standard errors from the background's value.
BAND = (-2, -1, 0, 1, 2)


def log_tail(z: float) -> float:
    """The log probability that a standard normal variate exceeds `z`. SciPy's takes longer to import than a test."""
    if not z > 30:
        return math.log(math.erfc(z / math.sqrt(2)) / 2)
    u = 1 / (z * z)
    return -z * z / 2 - math.log(z * math.sqrt(2 * math.pi)) + math.log1p(-u * (1 - 3 * u * (1 - 5 * u * (1 - 7 * u))))


def tail(z: float) -> float:
    return math.exp(log_tail(z))


def sigmas(p: float) -> float:
    """The inverse of `tail`."""
    if not 0 < p < 1:
        return math.inf if p == 0 else -math.inf if p == 1 else math.nan
    return -NormalDist().inv_cdf(p)


def deficit(q: float, a: float, is_bounded: bool) -> float:
    """How many standard errors the estimate lies below the background, given the one-sided statistic `q`."""
    if is_bounded and q > a * a:
        return (q - a * a) / (2 * a) if a > 0 else math.nan
    return math.sqrt(q) - a


def cls(deficit: float, a: float) -> float:
    return math.exp(log_tail(deficit + a) - log_tail(deficit))


def two_sided_p(t: float, a: float, is_bounded: bool) -> float:
    """A bound at the background's value thins the tail on that side."""
    if not is_bounded or not t > a * a:
        return 2 * tail(math.sqrt(t)) if math.isfinite(a) or not is_bounded else math.nan
    return tail(math.sqrt(t)) + (tail((t + a * a) / (2 * a)) if a > 0 else 0.0)


def expected_two_sided_p(shift: float, a: float, is_bounded: bool) -> float:
    """For an estimate `shift` standard errors from the background, towards the tested value."""
    t = a * a - 2 * a * shift if is_bounded and shift < 0 else (a - shift) ** 2
    return two_sided_p(t, a, is_bounded)


def distance_at_limit(shift: float, level: float) -> float:
    """The `a` at which the expected CLs falls to `1 - level`."""
    return shift + sigmas((1 - level) * tail(-shift))
