"""Importance weights, smoothed and judged by their Pareto tail (Vehtari, Simpson, Gelman, Yao and Gabry 2024)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flatfit.objective.base import Array
from flatfit.problems import whole_number

#: Past this shape of their tail, weights give no usable estimate.
WORST_K = 0.7
#: The shape ignores the scale. If no weight is this many times the mean, their tail cannot matter.
_HARMLESS_WEIGHT = 3.0


def generator(seed: int) -> np.random.Generator:
    return np.random.Generator(np.random.Philox(whole_number(seed, "seed", 0, 2**64 - 1)))


def log_sum_exp(logs: Array, axis: int | None = None) -> Array:
    top = np.max(logs, axis=axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0.0)
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.exp(logs - top).sum(axis=axis)) + top.squeeze(axis))


def shares(logs: Array) -> Array:
    """Weights that sum to 1, from their logarithms."""
    return np.asarray(np.exp(logs - log_sum_exp(logs)))


def effective_size(weights: Array) -> float:
    return float(weights.sum() ** 2 / (weights @ weights))


def pareto_fit(excess: Array) -> tuple[float, float]:
    """The shape and scale of a generalised Pareto law for rising values, by Zhang and Stephens's (2009) estimate."""
    count = excess.size
    tried = 30 + int(math.sqrt(count))
    rates = 1 / excess[-1] + (1 - np.sqrt(tried / (np.arange(tried) + 0.5))) / (3 * excess[int(count / 4 + 0.5) - 1])
    shapes = np.log1p(-np.outer(rates, excess)).mean(axis=1)
    rate = rates @ shares(count * (np.log(-rates / shapes) - shapes - 1))
    shape = float(np.log1p(-rate * excess).mean())
    return (count * shape + 5) / (count + 10), -shape / rate  # as if ten more values had the shape 1/2


@dataclass(frozen=True)
class Weights:
    """`logs` are the log ratios of a density to that which independent points were drawn from."""

    logs: Array

    @cached_property
    def _tail(self) -> tuple[float, Array]:
        count = self.logs.size
        length = math.ceil(min(count / 5, 3 * math.sqrt(count)))
        if np.isfinite(self.logs).sum() <= length or length < 5:
            return math.inf, np.isfinite(self.logs) + 1e-300
        weights = np.exp(self.logs - self.logs.max())
        top = np.argpartition(weights, count - length - 1)[-length - 1 :]
        top = top[np.argsort(weights[top])]
        floor, excess = weights[top[0]], weights[top[1:]] - weights[top[0]]
        if excess[length // 4 - 1] < 1e-9 * floor and excess[-1] < 1e-6:  # equal but for rounding
            return -math.inf, weights
        if excess[length // 4 - 1] < 1e-250:
            return math.inf, weights
        shape, scale = pareto_fit(excess)
        with np.errstate(over="ignore"):
            quantiles = scale * np.expm1(-shape * np.log1p(-(np.arange(length) + 0.5) / length)) / shape
        weights[top[1:]] = np.minimum(floor + quantiles, 1.0)
        return shape, weights

    @property
    def pareto_k(self) -> float:
        return self._tail[0]

    @cached_property
    def smoothed(self) -> Array:
        return np.asarray(self._tail[1] / self._tail[1].sum())

    @property
    def effective_size(self) -> float:
        """The smaller of that before and after smoothing."""
        if not np.isfinite(self.logs).any():
            return 0.0
        return min(effective_size(self.smoothed), effective_size(shares(self.logs)))

    @property
    def is_reliable(self) -> bool:
        return self.pareto_k <= WORST_K or self.is_harmless

    @property
    def is_harmless(self) -> bool:
        return bool(self.logs.max() < self.log_mean + math.log(_HARMLESS_WEIGHT))

    @property
    def log_mean(self) -> float:
        """The log of the density's integral."""
        return float(log_sum_exp(self.logs)) - math.log(self.logs.size)

    @property
    def log_mean_error(self) -> float:
        """One standard error."""
        return math.sqrt(max(1 / self.effective_size - 1 / self.logs.size, 1e-24)) if self.effective_size else math.inf


def resampled(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Indices in random order, each as nearly in proportion to its weight as `count` allows."""
    sums = np.cumsum(weights)
    return rng.permutation(np.searchsorted(sums, (np.arange(count) + rng.random()) * (sums[-1] / count)))


def moments(points: Array, weights: Array) -> tuple[Array, Array]:
    """The mean and the standard deviation of each column."""
    points, weights = points[weights > 0], weights[weights > 0]
    mean = weights @ points
    return mean, np.sqrt(weights @ np.square(points - mean))


def bulk(points: Array, weights: Array | None = None) -> Array:
    """Standardised columns that end at two standard deviations, so that a heavy tail cannot rule an average."""
    mean, sd = (points.mean(axis=0), points.std(axis=0)) if weights is None else moments(points, weights)
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.clip((points - mean) / sd, -2.0, 2.0))
