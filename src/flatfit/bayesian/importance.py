"""Adaptive importance sampling. The proposal is adapted first and then held, so the final points are independent."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flatfit.bayesian.free import FreeDensity
from flatfit.bayesian.mixture import Mixture
from flatfit.bayesian.weights import Weights, effective_size, moments, shares
from flatfit.display.progress import progress
from flatfit.objective.base import Array

#: In the units of `Objective.work`. Past about five seconds, NUTS is likely to be the cheaper way.
BUDGET = 1.2e10
_MOST_ROUNDS, _MOST_COMPONENTS, _MOST_SPLIT_SIZE = 40, 8, 30
#: A proposal that wastes more of its draws than this cannot be trusted to have found all the mass.
_LEAST_EFFICIENCY = 0.04
_GOOD_EFFICIENCY, _GOOD_K = 0.45, 0.55


class Integrand(NamedTuple):
    """`weigh(points, rng)` gives a log density or the log of an unbiased estimate of it, and the full coordinates."""

    weigh: Callable[[Array, np.random.Generator], tuple[Array, Array]]
    #: Of one point.
    work: float

    @classmethod
    def of(cls, density: FreeDensity) -> Integrand:
        return cls(lambda u, rng: (density.values(u), u), density.work)


@dataclass(frozen=True)
class Weighted:
    """Independent points in free coordinates."""

    points: Array
    weights: Weights
    proposal: Mixture

    @property
    def efficiency(self) -> float:
        return self.weights.effective_size / len(self.points)

    @property
    def is_reliable(self) -> bool:
        return self.weights.is_reliable and self.efficiency >= _LEAST_EFFICIENCY

    def least_size(self) -> float:
        """The least effective size: that of the weights, or that of the mean of any coordinate."""
        if not self.weights.effective_size:
            return 0.0
        weights = self.weights.smoothed
        mean, sd = moments(self.points, weights)
        with np.errstate(all="ignore"):
            errors = np.square(weights[weights > 0]) @ np.square((self.points[weights > 0] - mean) / sd)
        return min(self.weights.effective_size, 1 / max(np.nan_to_num(errors).max(), 1e-300))


def _weighed(integrand: Integrand, proposal: Mixture, count: int, rng: np.random.Generator) -> tuple[Array, Weighted]:
    drawn = proposal.draws(count, rng)
    values, points = integrand.weigh(drawn, rng)
    return drawn, Weighted(points, Weights(values - proposal.log_density(drawn)), proposal)


def _tempered(logs: Array, least: float) -> Array:
    """The weights to the highest power, up to 1, that leaves them this effective size."""
    logs, low, high = logs - logs.max(), -40.0, 0.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if effective_size(np.exp(math.exp(middle) * logs)) > least else (low, middle)
    return shares(math.exp(low) * logs)


def _merit(sample: Weighted) -> float:
    return sample.efficiency / (1 + 5 * max(0.0, sample.weights.pareto_k - _GOOD_K) * (not sample.is_reliable))


def adapted(integrand: Integrand, proposal: Mixture, rng: np.random.Generator, budget: float) -> Weighted:
    """The round with the best proposal. Components are split once refitting them gains no more."""
    size, first_count = proposal.size, len(proposal.weights)
    best, stalls = None, 0
    for _ in range(_MOST_ROUNDS):
        count = max(1000, (40 + 2 * size) * size, 30 * size * len(proposal.weights))
        drawn, sample = _weighed(integrand, proposal, count, rng)
        budget -= count * (integrand.work + 4 * size**2 * len(proposal.weights))
        has_gained = best is None or _merit(sample) > 1.2 * _merit(best)
        best = sample if best is None or _merit(sample) > _merit(best) else best
        weights, least = sample.weights, max(0.05 * count, 3 * size)
        if (sample.efficiency > _GOOD_EFFICIENCY and sample.is_reliable) or budget < 0 or not sample.efficiency:
            break
        if weights.effective_size < least:
            proposal = proposal.refitted(drawn, _tempered(weights.logs, 2 * least), is_travelling=True)
            continue
        stalls = 0 if has_gained else stalls + 1
        proposal = proposal.refitted(drawn, weights.smoothed)
        may_split = len(proposal.weights) < max(_MOST_COMPONENTS, 2 * first_count) and size <= _MOST_SPLIT_SIZE
        if stalls and may_split:
            proposal, stalls = proposal.split(drawn, weights.smoothed), -1
            for _ in range(3):
                proposal = proposal.refitted(drawn, weights.smoothed)
        elif stalls > 1:
            break
    assert best is not None
    return best


def importance_sample(
    integrand: Integrand, proposal: Mixture, wanted: float, rng: np.random.Generator, budget: float = BUDGET
) -> Weighted:
    """Points with an effective size of `wanted`, unless the budget ends or their weights turn out unreliable."""
    with progress("importance sampling", wanted) as advance:
        for _ in range(3):
            sample = adapted(integrand, proposal, rng, budget / 3)
            if sample.efficiency < _LEAST_EFFICIENCY:
                break
            drawn, sample = _extended(integrand, sample, wanted, rng, budget, advance)
            budget -= len(drawn) * integrand.work
            if sample.is_reliable or budget < len(drawn) * integrand.work:
                break
            # The larger sample has met a tail that the small ones missed, so it is a better guide.
            proposal, weights = sample.proposal, sample.weights.smoothed
            if len(proposal.weights) < 2 * _MOST_COMPONENTS and proposal.size <= _MOST_SPLIT_SIZE:
                proposal = proposal.split(drawn, weights)
            for _ in range(4):
                proposal = proposal.refitted(drawn, weights)
    return sample


def _extended(
    integrand: Integrand, trial: Weighted, wanted: float, rng: np.random.Generator, budget: float, advance: Callable
) -> tuple[Array, Weighted]:
    """New points from the proposal of a trial. Its own are not reused, since it was chosen for their good weights."""
    proposal, efficiency, reached = trial.proposal, trial.efficiency, 0.0
    most = min(wanted / _LEAST_EFFICIENCY, max(budget / integrand.work, 3 * wanted))
    drawn, points, logs = np.empty((0, proposal.size)), trial.points[:0], np.empty(0)
    while True:
        count = min(max(1.1 * (wanted - reached) / efficiency, 0.2 * len(logs)), most - len(logs))
        more, part = _weighed(integrand, proposal, math.ceil(min(count, max(4 * wanted, len(logs)))), rng)
        drawn, points, logs = np.vstack([drawn, more]), np.vstack([points, part.points]), np.r_[logs, part.weights.logs]
        sample = Weighted(points, Weights(logs), proposal)
        advance((size := sample.least_size()) - reached)
        reached, efficiency = size, size / len(logs)
        if reached >= wanted or len(logs) >= most or efficiency < _LEAST_EFFICIENCY / 4:
            return drawn, sample
