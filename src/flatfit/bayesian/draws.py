"""Equally weighted draws in free coordinates, what is known of their quality, and the evidence from them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flatfit.bayesian.chains import chain_size
from flatfit.bayesian.mixture import Mixture
from flatfit.bayesian.modes import Mode, root_of
from flatfit.bayesian.weights import bulk
from flatfit.objective.base import Array
from flatfit.problems import Problem

#: A stated error of a random estimate is this many standard errors.
STANDARD_ERRORS = 3.0


@dataclass(frozen=True)
class Draws:
    points: Array
    method: str
    problems: tuple[Problem, ...] = ()
    #: The points are this many Markov chains, one after the other. With 0 they are in random order.
    chains: int = 0
    #: For resampled points, a number that is equal for the copies of one.
    origins: Array | None = None
    #: The log evidence and its error, if the method gives them on its way.
    evidence: tuple[float, float] | None = None
    pareto_k: float = math.nan
    r_hat: float = math.nan
    is_divergent: Array | None = None

    def effective_sizes(self, values: Array) -> Array:
        """Of the mean of each column of `values`, which has a row for each point."""
        if self.chains:
            return chain_size(values.reshape(self.chains, -1, values.shape[1]))
        copies = np.ones(len(values)) if self.origins is None else np.bincount(self.origins)[self.origins]
        with np.errstate(all="ignore"):
            squares = np.square(values - values.mean(axis=0))
            return np.asarray(len(values) * squares.sum(axis=0) / (copies @ squares))

    def bulk_size(self) -> float:
        """The least effective size of any coordinate, with its far tails cut off."""
        return float(np.nan_to_num(self.effective_sizes(bulk(self.points))).min())


def gaussian_of(points: Array) -> Mode:
    return Mode(points.mean(axis=0), root_of(np.atleast_2d(np.cov(points.T))), 0.0)


def _validated_gaussian(points: Array) -> Mode:
    """Each half of the points gives axes, and the other half the variances along them.

    In many dimensions a sample's own covariance is mostly noise, and a proposal with it misses further points.
    """
    centre, scales = points.mean(axis=0), points.std(axis=0)
    halves, covariance = np.array_split((points - centre) / scales, 2), np.zeros((centre.size,) * 2)
    for own, other in (halves, halves[::-1]):
        axes = np.linalg.eigh(own.T @ own)[1]
        covariance += (axes * np.square(other @ axes).mean(axis=0)) @ axes.T / 2
    return Mode(centre, scales[:, None] * root_of(covariance), 0.0)


def bridge(
    values: Callable[[Array], Array], draws: Draws, modes: list[Mode], rng: np.random.Generator
) -> tuple[float, float]:
    """The log integral of `exp(values)` and its error, by Meng and Wong's (1996) optimal bridge.

    Half of the draws shape the proposal, and the other half estimate. The error is Fruehwirth-Schnatter's (2004).
    """
    count = len(draws.points)
    if draws.chains:
        is_first = np.arange(count) % (count // draws.chains) < count // draws.chains // 2
    else:
        is_first = (np.arange(count) if draws.origins is None else draws.origins) % 2 == 0
    first, second = draws.points[is_first], draws.points[~is_first]
    proposal = Mixture.at(modes if len(modes) > 1 else [_validated_gaussian(first)])
    for _ in range(8 if len(modes) > 1 else 0):
        proposal = proposal.refitted(first, np.full(len(first), 1 / len(first)))
    drawn = proposal.draws(2 * count, rng)
    own, other = (values(points) - proposal.log_density(points) for points in (second, drawn))
    half = Draws(second, "", (), draws.chains, None if draws.origins is None else draws.origins[~is_first])
    odds, estimate = math.log(len(second) / len(drawn)), float(np.median(own))
    for _ in range(500):
        above = np.exp(-np.logaddexp(odds, estimate - other))
        below = np.exp(-np.logaddexp(odds + own - estimate, 0.0))
        if not above.any():
            return math.nan, math.inf
        change = math.log(above.mean() / below.mean())
        estimate += change
        if abs(change) < 1e-9:
            break
    size = float(np.nan_to_num(half.effective_sizes(below[:, None])[0], nan=len(below)))
    variance = above.var() / above.mean() ** 2 / len(above) + below.var() / below.mean() ** 2 / size
    return estimate, STANDARD_ERRORS * math.sqrt(variance)
