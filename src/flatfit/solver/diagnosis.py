"""What a climb has found: a regular maximum, or which kind of trouble and in which coordinates."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from flatfit.objective.base import Array, Box, Objective
from flatfit.objective.structure import DENSE
from flatfit.problems import Problem
from flatfit.solver import errors, kinks, probes
from flatfit.solver.budget import affordable
from flatfit.solver.flatness import Flatness, flatness_of
from flatfit.solver.newton import Solution, Status, climb
from flatfit.solver.runaway import runaway

Cause = Literal["on_end", "ridge", "pole", "asymptote", "corner", "no_curvature", "twin", "rounding", "unfinished"]
MOST_STEPS = 2000
_MOST_RESTARTS = 6
_MOST_WORK_OF_CHECK = 1e9


@dataclass
class Maximum:
    """`x` is always a point with a finite density. `limit` is what to report: there NaN is undetermined."""

    x: Array
    value: float
    covariance: Array
    limit: Array
    #: For each kind of trouble, a mask of the coordinates that it concerns.
    causes: dict[Cause, Array]
    end: Solution
    #: The separate regular maxima that a search has found besides this one, highest first.
    others: Solution | None = None
    path: list[tuple[Array, float]] = field(default_factory=list)
    #: What is wrong with the objective itself, such as an approximation in it.
    problems: tuple[Problem, ...] = ()

    @property
    def is_regular(self) -> bool:
        return self.causes.keys() <= {"on_end", "twin"}


def most_steps(objective: Objective) -> int:
    """For a climb that may be long."""
    return affordable(objective, 1, MOST_STEPS // 10, MOST_STEPS)


def _maximum(
    box: Box, end: Solution, x: Array, value: float, covariance: Array, limit: Array | None = None, **causes: Array
) -> Maximum:
    """The errors of the coordinates in `causes` become NaN."""
    troubled = np.any([np.zeros(x.size, bool), *causes.values()], axis=0)
    covariance = errors.without(covariance, troubled)
    reached = errors.on_ends(x, box, end.moving[0], covariance) & ~troubled
    on_end = reached | causes.pop("on_end", False)
    limit = np.where(reached, errors.nearest_end(x, box), x if limit is None else limit)
    found = {name: mask for name, mask in {"on_end": on_end, **causes}.items() if mask.any()}
    return Maximum(x, value, covariance, limit, found, end)  # type: ignore[arg-type]


def _irregular(box: Box, end: Solution, flat: Flatness, limit: Array | None = None, **causes: Array) -> Maximum:
    covariance = errors.without(flat.covariance(), box.free & ~end.moving[0])
    return _maximum(box, end, end.x[0], float(end.value[0]), covariance, limit, **causes)


def _unfinished(box: Box, end: Solution) -> Maximum:
    return _maximum(box, end, end.x[0], float(end.value[0]), errors.unknown(box.free), unfinished=box.free)


def _without_maximum(box: Box, end: Solution, cause: str, which: Array, limit: Array) -> Maximum:
    """The density has no upper limit, so no parameter has a best value."""
    limit = np.where(which, limit, np.where(box.free, np.nan, end.x[0]))
    return Maximum(end.x[0], np.inf, errors.unknown(box.free), limit, {cause: which}, end)  # type: ignore[dict-item]


def _from_profiles(objective: Objective, box: Box, end: Solution, flat: Flatness, noise: float) -> Maximum | Array:
    """The verdict of profiles along the doubtful coordinates, or a higher point that they have met."""
    x, doubtful, heading = end.x[0], probes.suspects(end, flat), probes.headings(box, end)
    if heading[flat.is_flat].any():
        heading[flat.is_flat & probes.has_only_drifted(objective, end)] = 0
    seen = probes.profiles(objective, box, end, doubtful, noise)
    has_ended = end.status[0] == Status.IRREGULAR
    if seen.best_value > end.value[0] + 10 * noise and (has_ended or not seen.rising.any()):
        return seen.best

    def mask(rows: Array) -> Array:
        """The coordinates that were not profiled share the verdict of the likeliest one."""
        return np.isin(np.arange(x.size), [*seen.indices[rows], *(doubtful[len(rows) :] if rows[:1].any() else [])])

    level = np.isinf(seen.level_for)
    one_sided = (level.sum(axis=1) == 1) & (heading[seen.indices] == 0)
    below = np.where(one_sided[:, None], seen.lower[np.arange(len(level)), level[:, 0].astype(int)], np.nan)
    slides = one_sided & (seen.rising.any(axis=1) | probes.is_asymptote(objective, box, below))
    heading[seen.indices[slides]] = np.where(level[slides, 0], -1, 1)
    if not has_ended and not heading.any():
        return _unfinished(box, end)
    is_singular = flat.is_flat[seen.indices]
    is_long = seen.level_for.max(axis=1) > 30 * probes.conditional_errors(objective, end)[seen.indices]
    ridge = mask(level.any(axis=1) | (is_long & is_singular)) & (heading == 0)
    # No curvature at all, and yet a fall on both sides: a level stretch between two kinks or jumps.
    corner = mask(level.sum(axis=1) == 0) & (flat.diagonal == 0)
    if corner.any():  # a smooth flat top, such as that of a fourth power, has some curvature beside it
        beside = objective.derivatives(box.towards(x, x + corner * 1e-6 * (1 + np.abs(x)))[None]).curvature
        corner &= ~(np.abs(objective.structure.diagonal(beside)[0]) > 0)
    ridge = (ridge | (flat.is_flat & ridge.any() & (heading == 0))) & ~corner
    if not (ridge.any() or heading.any() or corner.any()):
        # A profile that falls long before the curvature says it should belongs to a flat top.
        spread = np.sqrt(flat.covariance().diagonal())[seen.indices]
        flat_topped = mask(is_singular | (seen.level_for.min(axis=1) < 1e-3 * spread))
        return _irregular(box, end, flat, no_curvature=flat_topped) if flat_topped.any() else _unfinished(box, end)
    limit = np.where(heading == 0, np.where(ridge, np.nan, x), np.where(heading > 0, box.high, box.low))
    causes = {"asymptote": np.isinf(limit), "on_end": (heading != 0) & np.isfinite(limit)}
    return _irregular(box, end, flat, limit, ridge=ridge, corner=corner, **causes)


def _if_regular(objective: Objective, box: Box, end: Solution) -> Maximum | None:
    """A converged climb is regular, unless it is very ill-conditioned or on a ridge that runs into a bound."""
    x, value = end.x[0], float(end.value[0])
    push = np.abs(end.gradient[0]) * probes.conditional_errors(objective, end)
    if (barely_pressed := box.free & ~end.moving[0] & (push < 1e-5)).any():
        end.moving[0] |= barely_pressed
        if not objective.structure.factor(end.curvature, end.moving).ok[0]:
            return None
    covariance = errors.covariance_at(objective.structure, end, box.free)
    ratios = np.nan_to_num(objective.structure.diagonal(end.curvature)[0] * covariance.diagonal())
    if ratios.max() > errors.ILL_CONDITIONED:
        return None
    doubted = [int(ratios.argmax())] if ratios.max() > errors.doubtful(objective) else []
    # A climb that began at its end has not seen whether the curvature holds over any distance.
    first_height = end.path[-1 - min(int(end.steps[0]), len(end.path) - 1)][1] if end.path else value
    if value - first_height < 1e-6 and objective.work * x.size < _MOST_WORK_OF_CHECK and objective.tolerance < 1e-5:
        doubted += list(errors.unlike_parabola(objective, box, x, value, np.where(end.moving[0], covariance, 0.0))[:4])
    on_end = errors.on_ends(x, box, end.moving[0], covariance, objective.tolerance)
    if objective.tolerance >= 1e-5 and errors.is_on_curved_ridge(objective, box, end, covariance):
        return None
    if not all(errors.is_confirmed(objective, box, x, value, covariance, index) for index in doubted):
        return None
    found = _maximum(box, end, x, value, covariance, np.where(on_end, errors.nearest_end(x, box), x))
    found.causes |= {"on_end": on_end} if on_end.any() else {}
    return found


def _is_far(end: Solution) -> Array:
    return np.asarray(np.abs(end.x[0]) > 1e30 * (1 + np.abs(end.start[0])))


def _if_divergent(objective: Objective, box: Box, end: Solution) -> Maximum | None:
    x = end.x[0]
    if (poles := probes.singular_coordinates(objective, box, end)).any():
        near_end = np.minimum(x - box.low, box.high - x) < 1e-6 * np.abs(end.start[0] - x)
        poles = poles & near_end if (poles & near_end).any() else poles
        return _without_maximum(box, end, "pole", poles, np.where(near_end, errors.nearest_end(x, box), x))
    far = _is_far(end)
    return (
        _without_maximum(box, end, "asymptote", far, np.copysign(np.inf, x))
        if far.any() and end.value[0] > 50
        else None
    )


def _if_runaway(objective: Objective, box: Box, end: Solution, noise: float) -> Maximum | None:
    if (found := runaway(objective, box, end, noise)) is None:
        return None
    limit = np.where(found.which, np.copysign(np.inf, end.x[0]), found.point.x[0])
    if found.diverges:
        return _without_maximum(box, end, "asymptote", found.which, limit)
    point = found.point
    point.moving[0] |= found.which
    flat = flatness_of(objective.structure, point.curvature[0], point.moving[0])
    return _irregular(box, point, flat, limit, asymptote=found.which)


def _if_narrow(objective: Objective, box: Box, end: Solution, noise: float) -> Maximum | None:
    """A maximum that only rounding keeps the solver from settling on."""
    curvature, moving = end.curvature[0], end.moving[0]
    if not moving.any() or objective.structure is not DENSE:
        return None
    values, axes = errors.principal_axes(curvature, moving)
    if (
        -1e-3 < values[0] < 1e2 / errors.ILL_CONDITIONED
        and (better := errors.whitened(objective, box, end)) is not None
    ):
        return _maximum(box, end, *better[:2], errors.without(better[2], box.free & ~moving))
    if noise > 1e-6 and values[0] > 1e-13 and np.sum(np.square(end.gradient[0] @ axes) / values) < 100 * noise:
        covariance = errors.covariances(curvature[None], box.free, end.moving)[0]
        return _maximum(box, end, end.x[0], float(end.value[0]), covariance, rounding=box.free & (noise > 1e-3))
    return None


def _verdict(objective: Objective, box: Box, end: Solution) -> Maximum | Array:
    """What the end of a climb is, or else a higher point to go on from."""
    if end.converged[0]:
        if (found := _if_regular(objective, box, end)) is not None:
            return found
        end.status[0] = Status.IRREGULAR
    if end.status[0] != Status.IRREGULAR and (found := _if_divergent(objective, box, end)) is not None:
        return found
    noise = probes.noise_of(objective, box, end)
    if (noise > 1e-6 or _is_far(end).any()) and (found := _if_runaway(objective, box, end, noise)) is not None:
        return found
    if (found := _if_narrow(objective, box, end, noise)) is not None:
        return found
    flat = flatness_of(objective.structure, end.curvature[0], end.moving[0])
    if end.status[0] == Status.IRREGULAR and (higher := probes.way_up(objective, box, end, flat, noise)) is not None:
        return higher
    # Fisher's information grows without limit as a mean nears its wall at 0, which hides the slope that is left.
    has_slope = (np.abs(end.gradient[0]) * probes.conditional_errors(objective, end))[end.moving[0]] > 1e-2
    is_blocked = (end.status[0] != Status.IRREGULAR or has_slope.any()) and not probes.headings(box, end).any()
    if is_blocked and (corner := kinks.corner(objective, box, end, noise)) is not None:
        if corner.sharp.any():
            end.moving[0] = box.free & (np.minimum(corner.x - box.low, box.high - corner.x) > 0)
            covariance = errors.without(corner.covariance, box.free & (corner.covariance.diagonal() == 0))
            return _maximum(box, end, corner.x, corner.value, covariance, corner=corner.sharp)
        if corner.value > end.value[0] + noise:
            return corner.x
    return _from_profiles(objective, box, end, flat, noise)


def diagnose(objective: Objective, box: Box, end: Solution) -> Maximum:
    """Examines the end of one lane, and climbs on if that shows a way."""
    path, start = list(end.path), end.start
    with np.errstate(all="ignore"):
        for _ in range(_MOST_RESTARTS):
            verdict = _verdict(objective, box, end)
            if isinstance(verdict, Maximum):
                break
            further = climb(objective, verdict[None], box, most_steps=most_steps(objective))
            if further.status[0] != Status.NO_FINITE_START:
                end, further.start = further, start
                path += end.path
        else:
            verdict = _unfinished(box, end)
        if verdict.causes.keys() in ({"ridge"}, {"unfinished"}) and objective.structure is DENSE:
            other = _if_runaway(objective, box, end, probes.noise_of(objective, box, end))
            if other is not None and not (verdict.causes.get("ridge", False) & np.isfinite(other.limit)).any():
                verdict = other
    verdict.path = path
    return verdict
