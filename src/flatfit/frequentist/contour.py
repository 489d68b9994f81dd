"""The joint confidence region of two parameters, by the profile likelihood."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatfit.arguments import Setup
from flatfit.frequentist.profile import MakeFit, Peak, sigmas_of
from flatfit.objective.base import Array
from flatfit.problems import InputError, Problem, whole_number
from flatfit.results import Result, Table
from flatfit.solver.conditional import has_height
from flatfit.solver.diagnosis import Maximum
from flatfit.solver.newton import Status
lazy from flatfit.display import frequentist_plots

_MOST_STEPS, _MOST_REFITS = 60, 4
#: A ray that is this many errors long has no end.
_FARTHEST = 1e6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contour(Result):
    """`points` has a row `(a, b)` for each ray from the maximum: where the profile first drops far enough."""

    names: tuple[str, str]
    level: float
    best: Array
    points: Array
    #: A higher maximum that was met on the way. The region is then taken about that.
    better_fit: Any = None

    def table(self) -> Table:
        return Table(f"{100 * self.level:.4g}% profile region", dict(zip(self.names, self.points.T, strict=True)))

    def plot(self, ax: Any = None, **figure: Any) -> Any:
        return frequentist_plots.contour(self, ax, **figure)


def _directions(peak: Peak, count: int) -> Array:
    """One error long, and spread evenly around the error ellipse."""
    covariance = peak.maximum.covariance[np.ix_(peak.indices, peak.indices)]
    if not (covariance[0, 0] > 0 and np.prod(covariance.diagonal()) > covariance[0, 1] ** 2):
        covariance = np.diag([peak.first_step(index) ** 2 for index in peak.indices])
    angles = np.linspace(0, 2 * math.pi, count, endpoint=False)
    return np.asarray(np.stack([np.cos(angles), np.sin(angles)], 1) @ np.linalg.cholesky(covariance).T)


def _followed(peak: Peak, radius: float, count: int) -> tuple[Array, Array] | Array:
    """The end of each ray and whether an edge of the box cut it; or else a point that is higher than the maximum."""
    box, indices = peak.setup.box, peak.indices
    origin, directions = peak.maximum.x[indices], _directions(peak, count)
    low, high = box.low[indices], box.high[indices]
    with np.errstate(all="ignore"):
        rooms = np.where(directions > 0, high - origin, low - origin) / directions
    rooms *= 1 - 1e-9 * np.where(directions > 0, box.open_high[indices], box.open_low[indices])
    room = np.where(directions == 0, np.inf, rooms).min(axis=1)
    inside, outside, length = np.zeros(count), np.full(count, np.inf), np.minimum(radius, room)
    ends, near = np.where(room > 0, np.nan, 0.0), peak.summit[np.zeros(count, int)]
    going = np.flatnonzero(room > 0)
    for _ in range(_MOST_STEPS):
        if not going.size:
            break
        here = length[going]
        found = peak.at(np.clip(origin + here[:, None] * directions[going], low, high), near[going], 1e-3)
        is_possible = found.status != Status.NO_FINITE_START
        if (higher := is_possible & peak.is_below(found.value)).any():
            return np.asarray(found.x[higher][0])
        with np.errstate(all="ignore"):
            root = np.where(is_possible, np.sqrt(2 * np.maximum(peak.maximum.value - found.value, 0)), np.inf)
            aim = here + (root - radius) * root / np.vecdot(found.gradient[:, indices], directions[going])
        is_in = root < radius
        for lane in np.flatnonzero(has_height(found) & (root < 2 * radius)).tolist():
            near.assign(going[lane], found[[lane]])
        inside[going[is_in]], outside[going[~is_in]] = here[is_in], here[~is_in]
        least, most = inside[going], np.minimum(outside[going], 4 * here)
        ends[going] = np.select(
            [
                has_height(found) & (np.abs(root - radius) < 1e-3) & (np.abs(aim - here) < 1e-2 * here),
                is_in & (here >= np.minimum(room[going], _FARTHEST)),
                most - least < 1e-7 * most,
            ],
            [np.minimum(aim, room[going]), room[going], here],
            np.nan,
        )
        is_lost = is_possible & ~has_height(found) & ~is_in
        halfway = np.where(np.isfinite(outside[going]), (least + most) / 2, most)
        length[going] = np.minimum(np.where((least < aim) & (aim < most), aim, halfway), room[going])
        going = going[np.isnan(ends[going]) & ~is_lost]
    with np.errstate(invalid="ignore"):
        offsets = np.where(directions == 0, 0 * np.nan_to_num(ends, nan=np.nan)[:, None], ends[:, None] * directions)
    return np.clip(origin + offsets, low, high), ends == room


def contour_of(setup: Setup, maximum: Maximum, a: str, b: str, level: float, count: int, make_fit: MakeFit) -> Contour:
    sigmas_of(level)
    peak, count = Peak.of(setup, maximum, a, b), whole_number(count, "points", 4, 10_000)
    if peak.indices[0] == peak.indices[1]:
        raise InputError("a contour needs two different parameters")
    points, is_cut = np.full((count, 2), np.nan), np.zeros(count, bool)
    for _ in range(_MOST_REFITS):
        if "unfinished" in peak.maximum.causes or peak.maximum.value == math.inf:
            break
        if isinstance(found := _followed(peak, math.sqrt(-2 * math.log1p(-level)), count), tuple):
            points, is_cut = found
            break
        peak = peak.climbed_from(found)
    is_better, others = peak.maximum.value > maximum.value + 1e-4, peak.maximum.others
    drop = -math.log1p(-level)
    problems = [
        Problem(kind, (a, b), message)  # type: ignore[arg-type]
        for kind, holds, message in (
            (
                "not_converged",
                is_better,
                "the region met a higher maximum, so the fit was only a local one. Use `better_fit`.",
            ),
            (
                "not_converged",
                np.isnan(points).any(),
                "the profile could not be followed along some rays, which are NaN.",
            ),
            ("at_bound", is_cut.any(), "the region reaches the edge of the parameters' sets, which closes it there."),
            (
                "multimodal",
                others is not None and (others.value > peak.maximum.value - drop).any(),
                "another maximum is high enough to belong to the region, which may have parts that are not shown.",
            ),
        )
        if holds
    ]
    return Contour(
        names=(a, b),
        level=level,
        best=peak.maximum.limit[peak.indices],
        points=points,
        better_fit=make_fit(peak.setup, peak.maximum) if is_better else None,
        problems=tuple(problems),
    )
