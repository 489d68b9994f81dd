"""The covariance at a maximum."""

from __future__ import annotations

from typing import Any

import numpy as np

from flatfit.objective.base import Array, Box, Objective
from flatfit.objective.structure import DENSE, Inverse, Structure, unit_scales
from flatfit.solver.newton import Solution, climb

#: Past this ratio of a variance to the conditional one, what is left of the slope on a ridge could pass for curvature.
DOUBTFUL = 1e6
#: Past this ratio, the Hessian's own rounding shows in the errors.
ILL_CONDITIONED = 1e10
#: Past this ratio, rounding in the data's last digits could make the curvature up.
_HOPELESS = 1e22
#: Nearer to an end than this many standard errors is on it.
_ON_END = 2e-6
#: How many standard errors away the curvature is checked.
_PROBE = 0.05
_MOST_FORMED = 400


def doubtful(objective: Objective) -> float:
    """`DOUBTFUL`, or less for an objective whose climbs leave more of the slope."""
    return min(DOUBTFUL, 0.1 / objective.tolerance)


def inverse(curvature: Array, among: Array) -> Array:
    """For each lane, the inverse of a positive definite block, and 0 outside it."""
    scales = unit_scales(DENSE.diagonal(curvature), among)
    outer = scales[:, None] * scales[..., None]
    return np.asarray(np.linalg.inv(curvature * outer + np.eye(among.shape[1]) * ~among[:, None]) * outer)


def covariances(curvature: Array, free: Array, moving: Array) -> Array:
    """For each lane: over all `free` coordinates if the curvature allows; else over the `moving` ones, the rest NaN."""
    free = np.broadcast_to(free, moving.shape)
    among = free.copy()
    with np.errstate(all="ignore"):
        if (rows := np.flatnonzero((free != moving).any(axis=1))).size:
            among[rows] = np.where(DENSE.factor(curvature[rows], free[rows]).ok[:, None], free[rows], moving[rows])
        return without(inverse(curvature, among), free & ~among)


def covariance_at(structure: Structure, end: Solution, free: Array) -> Array:
    """`covariances` for one lane. That of a sparse curvature computes its entries when they are asked for."""
    if structure is DENSE:
        return np.asarray(covariances(end.curvature, free, end.moving)[0])
    with np.errstate(all="ignore"):
        among = free if structure.factor(end.curvature, free[None]).ok[0] else end.moving[0]
    return without(structure.inverse(end.curvature[0], among), free & ~among)


def unknown(free: Array) -> Array:
    """The covariance where no `free` coordinate has an error."""
    lazily: Any = Inverse(np.zeros(free.size), np.zeros_like, free)
    return lazily if free.size > _MOST_FORMED else np.asarray(lazily)


def without(covariance: Array, undetermined: Array) -> Array:
    if isinstance(covariance, Inverse):
        return covariance.without(undetermined)
    return np.where(undetermined[..., None] | undetermined[..., None, :], np.nan, covariance)


def on_ends(x: Array, box: Box, moving: Array, covariance: Array, tolerance: float = 0.0) -> Array:
    """The free coordinates that are on an end of the box: pressed against it, or at no distance that could matter.

    A climb to within `tolerance` stops about that far short of an end at which the slope vanishes.
    """
    room, nearest = np.minimum(x - box.low, box.high - x), max(_ON_END, 5 * tolerance)
    with np.errstate(invalid="ignore"):
        return np.asarray(box.free & (~moving | (room <= nearest * np.sqrt(covariance.diagonal(0, -2, -1)))))


def nearest_end(x: Array, box: Box) -> Array:
    return np.where(x - box.low < box.high - x, box.low, box.high)


def inflation(curvature: Array, covariance: Array) -> Array:
    """The largest ratio of a variance to the conditional one."""
    return np.asarray(np.nan_to_num(curvature.diagonal(0, -2, -1) * covariance.diagonal(0, -2, -1)).max(axis=-1))


def principal_axes(curvature: Array, among: Array) -> tuple[Array, Array]:
    """The eigenvalues of a block scaled to a unit diagonal, rising, and its eigenvectors in the coordinates."""
    scales = unit_scales(curvature.diagonal(), among)[among]
    values, vectors = np.linalg.eigh(np.nan_to_num(curvature[np.ix_(among, among)] * np.outer(scales, scales)))
    axes = np.zeros((among.size, values.size))
    axes[among] = vectors * scales[:, None]
    return values, axes


def unlike_parabola(objective: Objective, box: Box, x: Array, value: float, covariance: Array) -> Array:
    """The coordinates for which a look along the straight line of the profile does not bear the covariance out."""
    indices = np.flatnonzero(covariance.diagonal() > 0)
    steps = np.nan_to_num(_PROBE * covariance[:, indices] / np.sqrt(covariance.diagonal()[indices])).T
    points = np.where(box.contains(x + steps).all(axis=1, keepdims=True), x + steps, box.towards(x, x - steps))
    drops = (value - objective.values(points)) / (_PROBE**2 / 2)
    return np.asarray(indices[~((drops > 0.2) & (drops < 5))])


def is_confirmed(objective: Objective, box: Box, x: Array, value: float, covariance: Array, index: int) -> bool:
    """Whether the profile of a coordinate falls, a twentieth of an error away, about as the covariance says."""
    step = _PROBE * covariance[index] / np.sqrt(covariance[index, index])
    starts = x + np.nan_to_num(step) * np.array([[-1.0], [1.0]])
    starts = starts[box.contains(starts)[:, index]]
    if not len(starts):
        return False
    found = climb(objective, box.towards(x, starts), box.holding([index]), tolerance=1e-3, is_near=True)
    drops = (value - found.value[np.isfinite(found.value)]) / (_PROBE**2 / 2)
    return bool(drops.size and (drops > 0.2).all() and drops.min() < 5)


def is_on_curved_ridge(objective: Objective, box: Box, end: Solution, covariance: Array) -> bool:
    """For a rough climb: whether an error that reaches far past an end of the box comes from what is left of the slope.

    The profile of that coordinate is then level, away from that end, where it should fall. If the first probe
    overshoots the ridge, a nearer one is tried.
    """
    x, spread = end.x[0], np.sqrt(covariance.diagonal())
    for index in np.flatnonzero(end.moving[0] & (spread > 2 * np.minimum(x - box.low, box.high - x)))[:4]:
        side = 1 if x[index] - box.low[index] < box.high[index] - x[index] else -1
        for share in (_PROBE, _PROBE / 10):
            start = x + side * share * np.nan_to_num(covariance[index]) / spread[index]
            if box.contains(start)[index]:
                found = climb(objective, box.towards(x, start[None]), box.holding([index]), is_near=True)
                if abs(drop := end.value[0] - found.value[0]) < 0.1 * share**2:
                    return True
                if drop < 0.1:
                    break
    return False


def whitened(objective: Objective, box: Box, end: Solution) -> tuple[Array, float, Array] | None:
    """The maximum, its value and the covariance, found again along the principal axes, if it is regular there.

    Forming a Hessian squares the condition number. Along those axes it is near 1, so this tells a very
    narrow valley, such as that of a polynomial in calendar years, from a ridge.
    """
    x, curvature = end.x[0], end.curvature[0]
    if not end.moving[0].any() or not curvature.diagonal()[end.moving[0]].all():
        return None
    values, basis = principal_axes(curvature, end.moving[0])
    for _ in range(3):
        basis = basis / np.sqrt(np.maximum(np.abs(values), 1e-16))
        if (rotated := objective.in_basis(x, basis)) is None:
            return None
        everywhere = Box.unbounded(rotated.size)
        found = climb(rotated, np.zeros((1, rotated.size)), everywhere, most_steps=20)
        x = x + basis @ found.x[0]
        if not (np.isfinite(found.curvature).all() and box.contains(x).all()):
            return None
        if found.converged[0]:
            own, value = inverse(found.curvature, everywhere.free[None])[0], float(found.value[0])
            covariance = basis @ own @ basis.T
            is_real = inflation(curvature, covariance) < _HOPELESS and all(
                is_confirmed(rotated, everywhere, found.x[0], value, own, index) for index in range(min(4, len(own)))
            )
            return (x, value, covariance) if is_real else None
        values, axes = principal_axes(found.curvature[0], everywhere.free)
        basis = basis @ axes
    return None
