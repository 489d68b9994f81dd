"""The linear map in which NUTS moves, fitted to draws and their gradients."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from flatfit.bayesian.modes import Mode
from flatfit.objective.base import Array

#: A larger map is diagonal but for `_RANK` directions, unless that leaves a variance off by more than `_WORST_LEFT`.
_ALWAYS_DENSE, _RANK, _WORST_LEFT = 200, 24, 10.0


class _Stretches(NamedTuple):
    """Stands for the matrix that lengthens the orthonormal `directions` by `1 + gains`, and then scales the axes."""

    scales: Array
    directions: Array
    gains: Array

    def __matmul__(self, v: Any) -> Any:
        return self.scales * (v + self.directions @ (self.gains * (v @ self.directions)))


def _spectrum(root: Array) -> tuple[Array, Array, Array]:
    """Scales for the axes, and the directions and widths that those leave, the furthest from 1 first."""
    scales = np.sqrt(np.linalg.norm(root, axis=1) / np.linalg.norm(np.linalg.inv(root), axis=0))
    directions, widths, _ = np.linalg.svd(root / scales[:, None])
    scales, widths = scales * np.median(widths), widths / np.median(widths)
    order = np.argsort(-np.abs(np.log(widths)))
    return scales, directions[:, order], widths[order]


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray((vectors * values**exponent) @ vectors.T)


@dataclass(frozen=True)
class Metric:
    centre: Array
    #: A matrix, or what is cheaper to multiply by.
    factor: Array | _Stretches

    @classmethod
    def of(cls, mode: Mode, is_dense: bool | None = None) -> Metric:
        if is_dense or mode.centre.size <= _ALWAYS_DENSE:
            return cls(mode.centre, mode.root)
        scales, directions, widths = _spectrum(mode.root)
        if is_dense is None and not 1 / _WORST_LEFT < widths[_RANK] ** 2 < _WORST_LEFT:
            return cls(mode.centre, mode.root)
        return cls(mode.centre, _Stretches(scales, directions[:, :_RANK], widths[:_RANK] - 1))

    @cached_property
    def root(self) -> Array:
        if not isinstance(self.factor, _Stretches):
            return self.factor
        scales, directions, gains = self.factor
        return np.asarray(scales[:, None] * (np.eye(scales.size) + (directions * gains) @ directions.T))

    @cached_property
    def inverse(self) -> Array:
        return np.linalg.inv(self.root)

    def refitted(self, points: Array, slopes: Array) -> Metric:
        """To the geometric mean of the points' covariance and the inverse of their gradients'. It keeps its form.

        For a Gaussian that is exact from few points, however slowly they move. It is shrunk towards the old
        correlations or towards none, whichever fits the points better.
        """
        (count, size), centre, is_dense = points.shape, points.mean(axis=0), not isinstance(self.factor, _Stretches)
        if not (points.std(axis=0) * slopes.std(axis=0) > 0).all():
            return Metric.of(Mode(self.centre, self.root / 10, 0.0), is_dense)
        options = []
        for root, inverse in ((self.root, self.inverse), (np.eye(size), np.eye(size))):
            x, g = (points - centre) @ inverse.T, (slopes - slopes.mean(axis=0)) @ root
            scales = np.sqrt(x.std(axis=0) / g.std(axis=0))
            x, g = x / scales, g * scales
            options.append((np.square(x + g).sum(), root * scales, x, g))
        _, root, x, g = min(options, key=lambda option: option[0])
        spread, steepness = ((y.T @ y + size * np.eye(size)) / count for y in (x, g))
        half = _power(spread, 0.5)
        turn = _power(half @ _power(half @ steepness @ half, -0.5) @ half, 0.5)
        # A long tail has small gradients, so only the points themselves show how far an axis must reach.
        reach = np.linalg.solve(turn, x.T).std(axis=1)
        return Metric.of(Mode(centre, root @ turn * reach, 0.0), is_dense)
