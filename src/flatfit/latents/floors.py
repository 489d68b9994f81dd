"""Follows a marginal down to a zero scale of a Gaussian that is not non-centred: a chain's steps, or the noise.

There the curvature of the draws grows without limit, and rounding swamps the gradient. But the marginal is
smooth in the variance. So from a floor at which little is left to change, it goes on as a parabola in that.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from flatfit.objective.base import Array, Derivatives

#: At a floor, the slope and the bend change the log density by less than these on the way to zero.
_SLOPE, _BEND = 5e-3, 2e-4
#: A scale may fall by the first factor at once. Beyond that it is lowered by the second at a time.
_LEAP, _RUNG = 12.0, 4.0


def _is_floor(at: Array, found: Derivatives) -> Array:
    bend = found.curvature.diagonal(0, 1, 2) * at + found.gradient
    return np.asarray((np.abs(found.gradient) * at < _SLOPE) & (np.abs(bend) * at < _BEND))


def _continued(found: Derivatives, at: Array, x: Array) -> Derivatives:
    """From `at` to `x`, along a parabola in the coordinates `x^2 / (2 at)`."""
    is_below, diagonal = at > x, np.eye(x.shape[1])
    change, share = np.where(is_below, (np.square(x) / at - at) / 2, 0.0), np.where(is_below, x / at, 1.0)
    bend = found.curvature + np.where(is_below, found.gradient / at, 0.0)[..., None] * diagonal
    slope = found.gradient - (bend @ change[..., None])[..., 0]
    curvature = bend * share[:, None] * share[..., None] - np.where(is_below, slope / at, 0.0)[..., None] * diagonal
    return Derivatives(found.value + np.vecdot(found.gradient + slope, change) / 2, slope * share, curvature)


class Floors:
    def __init__(self, is_scale: Array) -> None:
        """`is_scale` marks the coordinates that it looks after, whose sets end at zero."""
        self.is_scale, self._none = is_scale, np.where(is_scale, 0.0, -np.inf)
        #: By data set: the floors that have been found, and the lowest values to evaluate next.
        self._floors: dict[int, Array] = {}
        self._lowest: dict[int, Array] = {}

    def _rows(self, known: dict[int, Array], data_sets: Array) -> Array:
        rows = [known.get(data_set, self._none) for data_set in data_sets.tolist()]
        return np.array(rows).reshape(-1, self._none.size)

    def reopen(self) -> None:
        """Floors that were found with an estimated curvature are lower than need be, so they are sought again."""
        for data_set, floors in self._floors.items():
            self._lowest[data_set] = np.maximum(self._lowest[data_set], _RUNG**2 * floors)
        self._floors.clear()

    def is_under(self, x: Array, data_sets: Array) -> Array:
        """For each row, whether some scale is below its floor."""
        return np.asarray(((x > 0) & (x < self._rows(self._floors, data_sets))).any(axis=1))

    def derivatives(self, evaluate: Callable[[Array, Array], Derivatives], x: Array, data_sets: Array) -> Derivatives:
        if not self.is_scale.any():
            return evaluate(x, data_sets)
        floors, lowest = self._rows(self._floors, data_sets), self._rows(self._lowest, data_sets)
        found = evaluate(at := np.where(x > 0, np.maximum(x, lowest), x), data_sets)
        while (rows := np.flatnonzero(((at > x) & ~(is_floor := _is_floor(at, found))).any(axis=1))).size:
            lower = np.where(np.isnan(found.value[:, None]), x, np.maximum(x, at / _RUNG))
            at[rows] = np.where(is_floor | (at == x), at, lower)[rows]
            for array, new in zip(found, evaluate(at[rows], data_sets[rows]), strict=True):
                array[rows] = new
        # A floor stays where it is for as long as it holds, so that the values are those of one smooth function.
        is_known = self.is_scale & np.isfinite(found.value[:, None])
        floors = np.where(is_known, np.where(floors > 0, np.minimum(floors, at), at) * is_floor, floors)
        lowest = np.where(is_known, np.where(is_floor, floors, at / _LEAP), lowest)
        self._floors.update(zip(data_sets.tolist(), floors, strict=True))
        self._lowest.update(zip(data_sets.tolist(), lowest, strict=True))
        return _continued(found, at, x) if (at > x).any() else found
