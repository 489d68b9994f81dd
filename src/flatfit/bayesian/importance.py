"""Adaptive importance sampling. The proposal is adapted first and then held, so the final points are independent."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flatfit.bayesian.free import FreeDensity
from flatfit.bayesian.mixture import Mixture
from flatfit.bayesian.weights import Weights, bulk, effective_size, shares
from flatfit.display.progress import progress
from flatfit.objective.base import Array

#: In the units of `Objective.work`. Past about five seconds, NUTS is likely to be the cheaper way.
BUDGET = 1.2e10
_MOST_ROUNDS, _MOST_ATTEMPTS, _MOST_COMPONENTS, _MOST_SPLIT_SIZE, _FITTED_POINTS = 40, 6, 16, 30, 2000
#: A proposal that wastes more of its draws than this cannot be trusted to have found all the mass.
_LEAST_EFFICIENCY = 0.04
_GOOD_EFFICIENCY, _CLOSE_EFFICIENCY, _GOOD_K = 0.45, 0.68, 0.5
_ATTEMPTS_IF_NEAR = 3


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

    @property
    def efficiency(self) -> float:
        return self.weights.effective_size / len(self.points)

    @property
    def is_reliable(self) -> bool:
        return self.weights.is_reliable and self.efficiency >= _LEAST_EFFICIENCY

    def least_size(self) -> float:
        """The least effective size: that of the weights, or that of the bulk of any coordinate."""
        if not self.weights.effective_size:
            return 0.0
        weights = self.weights.smoothed
        squares = np.square(bulk(self.points, weights))
        with np.errstate(all="ignore"):
            return float(
                np.fmin.reduce(
                    (weights @ squares) / (np.square(weights) @ squares), initial=self.weights.effective_size
                )
            )


def _weighed(integrand: Integrand, proposal: Mixture, count: int, rng: np.random.Generator) -> tuple[Array, Weighted]:
    drawn = proposal.draws(count, rng)
    values, points = integrand.weigh(drawn, rng)
    return drawn, Weighted(points, Weights(values - proposal.log_density(drawn)))


def _tempered(logs: Array, least: float) -> Array:
    """The weights to the highest power, up to 1, that leaves them this effective size."""
    logs, low, high = logs - logs.max(), -40.0, 0.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if effective_size(np.exp(math.exp(middle) * logs)) > least else (low, middle)
    return shares(math.exp(low) * logs)


class _Adaptation:
    """The proposal, and the recent points that it is fitted to."""

    def __init__(self, integrand: Integrand, proposal: Mixture, rng: np.random.Generator, budget: float) -> None:
        self.integrand, self.proposal, self.rng, self.budget = integrand, proposal, rng, budget
        self.most_components = max(_MOST_COMPONENTS, 3 * len(proposal.weights)) * (proposal.size <= _MOST_SPLIT_SIZE)
        self.recent: list[tuple[Array, Array]] = []

    @property
    def work(self) -> float:
        """Of one point, with its share in fitting the proposal."""
        return self.integrand.work + (600 + 5 * self.proposal.size**2) * len(self.proposal.weights)

    def weighed(self, count: int) -> tuple[Array, Weighted]:
        self.budget -= count * self.work
        return _weighed(self.integrand, self.proposal, count, self.rng)

    def learn(self, drawn: Array, weights: Weights, splits: bool) -> None:
        """Refits to these points and those of the last rounds, each round in proportion to its effective size."""
        self.recent = [*self.recent[-2:], (drawn, weights.smoothed * weights.effective_size)]
        points, pooled = (np.concatenate(column) for column in zip(*self.recent, strict=True))
        # Light points add little, so they are thinned, and the heavy ones in the tails all stay.
        chances = np.minimum(1, pooled * (_FITTED_POINTS + 20 * self.proposal.centres.size) / pooled.sum())
        kept = self.rng.random(len(points)) < chances
        points, pooled = points[kept], pooled[kept] / chances[kept]
        pooled /= pooled.sum()
        if splits := splits and 2 * len(self.proposal.weights) <= self.most_components:
            self.proposal = self.proposal.split(points, pooled)
        for _ in range(4 if splits else 1 + (len(self.proposal.weights) > 1)):
            self.proposal = self.proposal.refitted(points, pooled)

    def adapt(self) -> float:
        """Goes on while that pays, and gives the efficiency. Components are split once refitting gains no more."""
        size, best, stalls, floor = self.proposal.size, 0.0, 0, self.budget * 0.6
        for _ in range(_MOST_ROUNDS):
            count = max(min(1000, 300 * size), (40 + 2 * size) * size, 30 * self.proposal.centres.size)
            drawn, sample = self.weighed(count)
            weights, least = sample.weights, max(0.03 * count, 2 * size)
            if not sample.efficiency or self.budget < floor:
                break
            if weights.effective_size < least:
                self.proposal = self.proposal.refitted(drawn, _tempered(weights.logs, 3 * least), is_travelling=True)
                continue
            stalls, best = 0 if sample.efficiency > 1.3 * best else stalls + 1, max(best, sample.efficiency)
            # So few points say little of the tails, so a lone component must fit closely to be left as it is.
            is_close = sample.efficiency > (_GOOD_EFFICIENCY if len(self.proposal.weights) > 1 else _CLOSE_EFFICIENCY)
            is_good = is_close and (weights.pareto_k < _GOOD_K or weights.is_harmless)
            is_last = is_good or (stalls > 1 and 2 * len(self.proposal.weights) > self.most_components / 2)
            self.learn(drawn, weights, splits=(stalls > 0 or sample.efficiency > 0.55) and not is_last)
            if is_last:
                break
        return sample.efficiency

    def held(self, wanted: float, efficiency: float, is_last: bool) -> tuple[Array, Weighted]:
        """New points from the proposal as it is. Unless it `is_last`, they end once they show it to be poor."""
        most = min(wanted / _LEAST_EFFICIENCY, max(self.budget / self.work, 3 * wanted))
        drawn, points, logs, reached = list[Array](), list[Array](), np.empty(0), 0.0
        with progress("importance sampling", wanted) as advance:
            while True:
                count = min(max(1.1 * (wanted - reached) / efficiency, 0.1 * len(logs)), most - len(logs))
                more, part = self.weighed(math.ceil(min(count, max(3 * wanted, len(logs)))))
                drawn, points, logs = [*drawn, more], [*points, part.points], np.r_[logs, part.weights.logs]
                sample = Weighted(np.vstack(points), Weights(logs))
                advance((size := sample.least_size()) - reached)
                reached, efficiency = size, size / len(logs)
                is_poor = efficiency < _LEAST_EFFICIENCY / 4 or (
                    not is_last and (efficiency < 0.15 or not sample.is_reliable)
                )
                if reached >= wanted or len(logs) >= most or is_poor:
                    return np.vstack(drawn), sample


def importance_sample(
    integrand: Integrand, proposal: Mixture, wanted: float, rng: np.random.Generator, budget: float = BUDGET
) -> Weighted:
    """Points with an effective size of `wanted`, unless the budget ends or their weights stay unreliable."""
    adaptation = _Adaptation(integrand, proposal, rng, budget)
    efficiency = adaptation.adapt()
    if efficiency < _LEAST_EFFICIENCY / 2:
        return adaptation.weighed(math.ceil(wanted))[1]
    for attempt in range(1, _MOST_ATTEMPTS + 1):
        is_last = attempt == _MOST_ATTEMPTS or adaptation.budget < 10 * wanted * adaptation.work
        drawn, sample = adaptation.held(wanted, efficiency, is_last)
        # A close proposal that fails only in its tail is mended for less than NUTS would cost.
        is_near = attempt < _ATTEMPTS_IF_NEAR and sample.efficiency > _GOOD_EFFICIENCY
        is_done = sample.is_reliable and sample.least_size() >= wanted
        if is_done or (is_last and not is_near) or not sample.efficiency:
            break
        # The larger sample has met a tail that the small ones missed, so it is a better guide.
        adaptation.learn(drawn, sample.weights, splits=True)
        efficiency = max(sample.efficiency, 0.4)
    return sample
