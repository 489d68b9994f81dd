"""Follows a marginal down to a zero scale of a Gaussian that is not non-centred: a chain's steps, or the noise.

There the curvature of the draws grows without limit, and rounding swamps the gradient. But the marginal is
smooth in the variance. So once little is left to change, it is continued along its tangent in the variance.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from flatfit.objective.base import Array, Derivatives

#: The change of the log density on the rest of the way below which the tangent is good enough.
_FLAT = 5e-3
#: A scale may fall by the first factor at once. Beyond that it is lowered by the second at a time.
_LEAP, _RUNG = 12.0, 4.0


class Floors:
    def __init__(self, is_scale: Array) -> None:
        """`is_scale` marks the coordinates that it looks after, whose sets end at zero."""
        self.is_scale, self._none = is_scale, np.where(is_scale, 0.0, -np.inf)
        #: By data set: the values below which a scale is not evaluated without a look from above, and those of
        #: them that the tangent was good from.
        self._floors: dict[int, Array] = {}
        self._flat: dict[int, Array] = {}

    def _rows(self, known: dict[int, Array], data_sets: Array) -> Array:
        return np.array([known.get(data_set, self._none) for data_set in data_sets.tolist()]).reshape(
            -1, self._none.size
        )

    def flat(self, data_sets: Array) -> Array:
        return self._rows(self._flat, data_sets)

    def derivatives(self, evaluate: Callable[[Array, Array], Derivatives], x: Array, data_sets: Array) -> Derivatives:
        if not self.is_scale.any():
            return evaluate(x, data_sets)
        floors = self._rows(self._floors, data_sets)
        at = np.where(x > 0, np.maximum(x, floors), x)
        value, gradient, curvature = found = evaluate(at, data_sets)
        while True:
            is_flat = np.maximum(np.abs(gradient), np.abs(curvature.diagonal(0, 1, 2)) * at) * at < _FLAT
            if not (rows := np.flatnonzero(((at > x) & ~is_flat).any(axis=1))).size:
                break
            is_lost = np.isnan(value[rows, None])
            at[rows] = np.where(
                is_flat[rows], at[rows], np.where(is_lost, x[rows], np.maximum(x[rows], at[rows] / _RUNG))
            )
            value[rows], gradient[rows], curvature[rows] = evaluate(at[rows], data_sets[rows])
        # A floor stays where it is for as long as it holds, so that the values are those of one smooth function.
        flat, is_known = self.flat(data_sets), self.is_scale & np.isfinite(value[:, None])
        flat = np.where(is_known, np.where(is_flat, np.where(flat > 0, np.minimum(flat, at), at), 0.0), flat)
        floors = np.where(is_known, np.where(is_flat, flat, at / _LEAP), floors)
        self._flat.update(zip(data_sets.tolist(), flat, strict=True))
        self._floors.update(zip(data_sets.tolist(), floors, strict=True))
        if not (is_below := at > x).any():
            return found
        # The change of the variance, in units of the scale at `at`, and its derivative.
        change, share = np.where(is_below, (np.square(x) / at - at) / 2, 0.0), np.where(is_below, x / at, 1.0)
        own = np.where(is_below, -gradient / at, curvature.diagonal(0, 1, 2))
        value = value + np.vecdot(gradient, change)
        gradient = np.where(is_below, gradient * share, gradient - (curvature @ change[..., None])[..., 0])
        curvature = curvature * share[:, None] * share[..., None]
        curvature[:, np.arange(x.shape[1]), np.arange(x.shape[1])] = own
        return Derivatives(value, gradient, curvature)
