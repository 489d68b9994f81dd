"""What a climb has found: a regular maximum, or which kind of trouble and in which coordinates."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from flatfit.objective.base import Array, Box, Objective
from flatfit.problems import Problem
from flatfit.solver import errors, kinks, probes
from flatfit.solver.newton import Solution, Status, climb

Cause = Literal["on_end", "ridge", "pole", "asymptote", "corner", "no_curvature", "twin", "unfinished"]
MOST_STEPS = 2000
_MOST_RESTARTS = 6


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


def _maximum(
    box: Box, end: Solution, x: Array, value: float, covariance: Array, limit: Array | None = None, **causes: Array
) -> Maximum:
    """The errors of the coordinates in `causes` become NaN."""
    troubled = np.any([np.zeros(x.size, bool), *causes.values()], axis=0)
    covariance = errors.without(covariance, troubled)
    on_end = errors.on_ends(x, box, end.moving[0], covariance) & ~troubled | causes.pop("on_end", False)
    limit = np.where(on_end, errors.nearest_end(x, box), x if limit is None else limit)
    found = {name: mask for name, mask in {"on_end": on_end, **causes}.items() if mask.any()}
    return Maximum(x, value, covariance, limit, found, end)  # type: ignore[arg-type]


def _irregular(box: Box, end: Solution, curvature: Array, limit: Array | None = None, **causes: Array) -> Maximum:
    covariance = errors.without(errors.pseudo_inverse(curvature, end.moving[0]), box.free & ~end.moving[0])
    return _maximum(box, end, end.x[0], float(end.value[0]), covariance, limit, **causes)


def _unfinished(box: Box, end: Solution) -> Maximum:
    nothing = np.zeros((end.x.size, end.x.size))
    return _maximum(box, end, end.x[0], float(end.value[0]), nothing, unfinished=box.free)


def _without_maximum(box: Box, end: Solution, cause: str, which: Array, limit: Array) -> Maximum:
    """The density has no upper limit, so no parameter has a best value."""
    nothing = errors.without(np.zeros((which.size, which.size)), box.free)
    limit = np.where(which, limit, np.where(box.free, np.nan, end.x[0]))
    return Maximum(end.x[0], np.inf, nothing, limit, {cause: which}, end)  # type: ignore[dict-item]


def _from_profiles(objective: Objective, box: Box, end: Solution) -> Maximum | Array:
    """The verdict of profiles along the doubtful coordinates, or a higher point that they have met."""
    x, doubtful = end.x[0], probes.suspects(objective, end)
    seen = probes.profiles(objective, box, end, doubtful)
    gain = seen.best_value - end.value[0]
    if gain > 10 * probes.noise_of(end.value[0]) and (end.status[0] == Status.IRREGULAR or not seen.rising.any()):
        return seen.best
    level = np.isinf(seen.level_for)
    one_sided = level.sum(axis=1) == 1
    below = np.where(one_sided[:, None], seen.lower[np.arange(len(level)), level[:, 0].astype(int)], np.nan)
    runs_off = one_sided & (seen.rising.any(axis=1) | probes.is_asymptote(objective, box, below))
    if end.status[0] != Status.IRREGULAR and not runs_off.any():
        return _unfinished(box, end)
    ends = np.where(level[:, 0], box.low[seen.indices], box.high[seen.indices])
    is_long = seen.level_for.max(axis=1) > 30 * probes.conditional_errors(objective, end)[seen.indices]
    curvature = objective.structure.dense(end.curvature[0])
    values, axes = errors.principal_axes(curvature, end.moving[0])
    is_singular = (np.abs(axes[:, values < 1e-7]).T * np.sqrt(np.abs(curvature.diagonal())) > 1e-3).any(axis=0) | (
        curvature.diagonal() == 0
    )
    is_ridge = ~runs_off & (level.any(axis=1) | (is_long & is_singular[seen.indices]))

    def mask(rows: Array) -> Array:
        """The coordinates that were not profiled share the verdict of the likeliest one."""
        return np.isin(np.arange(x.size), [*seen.indices[rows], *(doubtful[len(rows) :] if rows[:1].any() else [])])

    causes = {
        "ridge": mask(is_ridge),
        "asymptote": mask(runs_off & np.isinf(ends)),
        "on_end": mask(runs_off & np.isfinite(ends)),
    }
    if not any(which.any() for which in causes.values()):
        wide = (
            seen.level_for.min(axis=1)
            < 1e-3 * np.sqrt(np.abs(errors.pseudo_inverse(curvature, end.moving[0]).diagonal()))[seen.indices]
        )
        flat_topped = mask(wide | is_singular[seen.indices])
        return _irregular(box, end, curvature, no_curvature=flat_topped) if flat_topped.any() else _unfinished(box, end)
    limit = np.where(causes["ridge"], np.nan, x)
    limit[causes["asymptote"]] = np.copysign(np.inf, x - end.start[0])[causes["asymptote"]]
    limit[seen.indices[runs_off]] = ends[runs_off]
    return _irregular(box, end, curvature, limit, **causes)


def _verdict(objective: Objective, box: Box, end: Solution) -> Maximum | Array:
    """What the end of a climb is, or else a higher point to go on from."""
    x, status, curvature = end.x[0], end.status[0], objective.structure.dense(end.curvature[0])
    if status == Status.CONVERGED:
        covariance = errors.covariances(curvature[None], box.free, end.moving)[0]
        if errors.inflation(curvature, covariance) < errors.ILL_CONDITIONED:
            return _maximum(box, end, x, float(end.value[0]), covariance)
        end.status[0] = status = Status.IRREGULAR
    elif status == Status.IRREGULAR:
        if (higher := probes.way_up(objective, box, end)) is not None:
            return higher
    elif (poles := probes.singular_coordinates(objective, box, end)).any():
        near_end = np.minimum(x - box.low, box.high - x) < 1e-6 * np.abs(end.start[0] - x)
        poles = poles & near_end if (poles & near_end).any() else poles
        return _without_maximum(box, end, "pole", poles, np.where(near_end, errors.nearest_end(x, box), x))
    elif (far := np.abs(x) > 1e30 * (1 + np.abs(end.start[0]))).any() and end.value[0] > 50:
        return _without_maximum(box, end, "asymptote", far, np.copysign(np.inf, x))
    if end.moving[0].any() and errors.principal_axes(curvature, end.moving[0])[0][0] < 1e2 / errors.ILL_CONDITIONED:
        if (better := errors.whitened(objective, box, end)) is not None:
            return _maximum(box, end, *better[:2], errors.without(better[2], box.free & ~end.moving[0]))
    if (found := kinks.corner(objective, box, end)) is not None:
        if found.sharp.any():
            covariance = errors.without(found.covariance, box.free & (found.covariance.diagonal() == 0))
            end.moving[0] = box.free & (np.minimum(found.x - box.low, box.high - found.x) > 0)
            return _maximum(box, end, found.x, found.value, covariance, corner=found.sharp)
        if found.value > end.value[0] + probes.noise_of(found.value):
            return found.x
    return _from_profiles(objective, box, end)


def diagnose(objective: Objective, box: Box, end: Solution) -> Maximum:
    """Examines the end of one lane, and climbs on if that shows a way."""
    path, start = list(end.path), end.start
    with np.errstate(all="ignore"):
        for _ in range(_MOST_RESTARTS):
            verdict = _verdict(objective, box, end)
            if isinstance(verdict, Maximum):
                break
            further = climb(objective, verdict[None], box, most_steps=MOST_STEPS)
            if further.status[0] != Status.NO_FINITE_START:
                end, further.start = further, start
                path += end.path
        else:
            verdict = _unfinished(box, end)
    verdict.path = path
    return verdict
