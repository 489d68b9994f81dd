"""The directions in which a curvature is flat, and the covariance of what it does determine."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from flatfit.objective.base import Array
from flatfit.objective.structure import DENSE, Inverse, Structure, unit_scales
from flatfit.solver.errors import principal_axes

#: A smaller eigenvalue, of the curvature scaled to a unit diagonal, is flat.
_FLAT = 1e-7
_MOST_DIRECTIONS = 4


class Flatness:
    """Of the block `among` of one lane's curvature, from its eigenvectors."""

    def __init__(self, structure: Structure, curvature: Array, among: Array) -> None:
        self.structure, self.curvature, self.among = structure, curvature, among
        self.diagonal = structure.diagonal(curvature[None])[0]
        self.scales = unit_scales(self.diagonal, among)

    @cached_property
    def _axes(self) -> tuple[Array, Array]:
        return principal_axes(self.curvature, self.among)

    @cached_property
    def shares(self) -> Array:
        """For each coordinate, the squared length of its unit vector's part in the flat directions."""
        values, axes = self._axes
        return np.asarray(np.square(axes[:, values < _FLAT]).sum(axis=1) * np.abs(self.diagonal))

    @property
    def is_flat(self) -> Array:
        """The coordinates that take part in a direction without curvature."""
        return np.asarray((self.shares > 1e-6) | (self.among & (self.diagonal == 0)))

    def directions(self) -> Array:
        """A few, as rows, in which the curvature vanishes or is negative."""
        values, axes = self._axes
        return np.asarray(axes.T[values < _FLAT / 10][:_MOST_DIRECTIONS])

    def step(self, gradient: Array) -> Array:
        """Newton's, with the flat directions damped."""
        values, axes = self._axes
        return np.asarray(axes @ (gradient @ axes / np.maximum(np.abs(values), _FLAT)))

    def covariance(self) -> Array:
        """The pseudo-inverse."""
        values, axes = self._axes
        kept = values > _FLAT / 10
        return np.asarray((axes[:, kept] / values[kept]) @ axes[:, kept].T)


class _SparseFlatness(Flatness):
    """From two sparse factorisations, with the diagonal raised by the shares `e` and `2 e`.

    Along an eigenvector their inverses are `1 / (v + e)` and `1 / (v + 2 e)`. Twice the second less the first is
    `1 / v` where `v` is well above `e`, and 0 where it is 0. Their difference does the opposite.
    """

    @cached_property
    def _unit(self) -> Array:
        return np.where(self.diagonal == 0, 1.0, np.abs(self.diagonal))

    @cached_property
    def _shift(self) -> float:
        """The least that outweighs rounding and any negative curvature."""
        shifts = _FLAT / 100 * 4.0 ** np.arange(24)
        matrices, among = np.nan_to_num(self.curvature[None]), self.among[None]
        return float(next((e for e in shifts if self.structure.factor(matrices, among, e * self._unit).ok[0]), np.nan))

    @cached_property
    def _inverses(self) -> list[Inverse]:
        return [self.structure.inverse(self.curvature, self.among, k * self._shift * self._unit) for k in (1, 2)]

    @cached_property
    def shares(self) -> Array:
        near, far = self._inverses
        return np.asarray(2 * self._shift * self._unit * (near.variances - far.variances))

    def directions(self) -> Array:
        rows = np.random.default_rng(0).normal(size=(_MOST_DIRECTIONS * self.is_flat.any(), self.among.size))
        for _ in range(6 if len(rows) else 0):  # inverse iteration
            rows = self._inverses[0].times(rows * np.sqrt(self._unit)) * np.sqrt(self._unit)
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return np.asarray(rows * self.scales)

    def step(self, gradient: Array) -> Array:
        return np.asarray(self._inverses[0].times(gradient[None])[0])

    def covariance(self) -> Array:
        near, far = self._inverses
        variances = np.maximum(2 * far.variances - near.variances, 0.0)
        return Inverse(variances, lambda rows: 2 * far.times(rows) - near.times(rows), near.undetermined)


def flatness_of(structure: Structure, curvature: Array, among: Array) -> Flatness:
    return (Flatness if structure is DENSE else _SparseFlatness)(structure, curvature, among)
