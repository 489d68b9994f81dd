"""The step that a quadratic model suggests, inside a trust region and a box."""

from __future__ import annotations

import numpy as np

from flatfit.objective.base import Array
from flatfit.objective.structure import Structure

_MOST_SHIFTS, _MOST_RESOLVES = 12, 4
#: The damping, relative to the scales, that makes a singular model solvable.
LEAST_DAMPING = 1e-13


def length(vectors: Array) -> Array:
    return np.sqrt(np.vecdot(vectors, vectors))


def damped_step(
    structure: Structure, model: Array, gradient: Array, moving: Array, scale: Array, radius: Array
) -> tuple[Array, Array]:
    """The best step whose scaled length is about `radius`, and its damping (Moré and Sorensen, 1983).

    `model` has no negative curvature. Newton's method on the reciprocal length rises to the root from below.
    """
    weights = np.square(scale)
    reach = length(gradient * moving / scale) / radius  # this damping is always enough
    damping = np.minimum(LEAST_DAMPING, reach)
    step, todo = np.zeros_like(gradient), np.arange(len(gradient))
    for _ in range(_MOST_SHIFTS):
        factor = structure.factor(model[todo], moving[todo], damping[todo, None] * weights[todo])
        step[todo] = factor.solve(gradient[todo]) * factor.ok[:, None]
        pulled = step[todo] * weights[todo]
        size = length(step[todo] * scale[todo])
        more = (size / radius[todo] - 1) * np.square(size) / np.vecdot(pulled, factor.solve(pulled))
        usable = factor.ok & np.isfinite(more)
        again = ~factor.ok | ~(size <= 1.2 * radius[todo])
        todo, more, usable = todo[again], more[again], usable[again]
        if not todo.size:
            break
        damping[todo] = np.where(
            usable, damping[todo] + more, np.sqrt(np.maximum(damping[todo], 1e-16) * np.maximum(reach[todo], 1))
        )
    return step * np.minimum(1, 1.2 * radius / length(step * scale))[:, None], damping


def kept_inside(
    structure: Structure,
    model: Array,
    gradient: Array,
    moving: Array,
    shift: Array,
    step: Array,
    least: Array,
    most: Array,
) -> Array:
    """`step` between `least` and `most`. Coordinates that would leave stop there, and the others adjust."""
    held = ~moving
    for _ in range(_MOST_RESOLVES):
        inside = np.clip(step, least, most)
        stopped = inside != step
        step, held = inside, held | stopped
        if not (todo := np.flatnonzero(stopped.any(axis=1))).size:
            return step
        fixed = step[todo] * held[todo]
        factor = structure.factor(model[todo], ~held[todo], shift[todo])
        rest = factor.solve(gradient[todo] - structure.times(model[todo], fixed))
        step[todo] = np.where(factor.ok[:, None], fixed + rest, step[todo])
    return np.clip(step, least, most)
