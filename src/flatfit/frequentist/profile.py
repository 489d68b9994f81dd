"""Profiles, and the intervals that are read off them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from flatfit.arguments import Setup
from flatfit.objective.base import Array
from flatfit.problems import InputError, Problem
from flatfit.results import Result, Table
from flatfit.solver.conditional import conditional, has_height
from flatfit.solver.diagnosis import MOST_STEPS, Maximum, diagnose
from flatfit.solver.newton import Solution, Status, climb
from flatfit.solver.scans import scanned
from flatfit.solver.starts import Candidates
lazy from flatfit.display import frequentist_plots

MakeFit = Callable[[Setup, Maximum], Any]
#: A point this much above the fit shows that the fit is not the maximum.
_HIGHER = 1e-4
_MOST_STEPS, _MOST_REFITS = 80, 4
#: A conditional fit may stop this many errors short: its last Newton step leaves the height wrong by about the cube.
_NEAR = 0.04
#: How far, in first steps, a profile is followed before its end counts as open.
_FARTHEST = 1e8
#: The further maxima that a profile is also followed from: at most this far below the fit, and this many.
_RIVAL, _MOST_RIVALS = 10.0, 4


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Interval(Result):
    """An end that the profile never drops to is the edge of the set, or infinite."""

    name: str
    level: float
    value: float
    low: float
    high: float
    #: A higher maximum that was met on the way. The interval is then taken about that.
    better_fit: Any = None
    _fit: Any = None

    def plot(self, ax: Any = None, **figure: Any) -> Any:
        """The profile, with the interval on it."""
        setup, maximum, sigmas = self._fit._setup, self._fit._maximum, sigmas_of(self.level)
        peak = Peak.of(setup, maximum, self.name)
        (index,), x = peak.indices, peak.maximum.x
        offsets = np.array([self.low, self.high]) - x[index]
        offsets = 1.3 * np.where(np.isfinite(offsets), offsets, np.array([-3, 3]) * sigmas * peak.first_step(index))
        ends = peak.setup.box.towards(x, x + offsets[:, None], 1e-3)[:, index]
        curve = profile_of(setup, maximum, self.name, np.linspace(ends[0], ends[1], 41), lambda *_: None)
        return frequentist_plots.interval(self, curve, sigmas**2, ax, **figure)

    def table(self) -> Table:
        columns = {"parameter": [self.name], "value": [self.value], "low": [self.low], "high": [self.high]}
        return Table(f"{100 * self.level:.4g}% profile interval", columns)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Profile(Result):
    name: str
    points: Array
    logdensity: Array
    #: The best values of the other parameters at each point.
    values: Mapping[str, Array]
    #: The height of the fit's own maximum.
    maximum: float
    better_fit: Any = None

    def plot(self, ax: Any = None, **figure: Any) -> Any:
        return frequentist_plots.profile(self, ax, **figure)

    def table(self) -> Table:
        columns = {self.name: self.points, "logdensity": self.logdensity, "drop": self.maximum - self.logdensity}
        return Table(f"Profile of {self.name}", columns)


def sigmas_of(level: float) -> float:
    """The half width, in standard errors, of a Gaussian interval that holds `level`."""
    if not 0 < level < 1:
        raise InputError(f"`level` must lie between 0 and 1, as in 0.95, not {level}")
    return NormalDist().inv_cdf((1 + level) / 2)


@dataclass
class Peak:
    """A maximum, in coordinates that include the model values to be held."""

    setup: Setup
    maximum: Maximum
    indices: list[int]

    @classmethod
    def of(cls, setup: Setup, maximum: Maximum, *names: str) -> Peak:
        elements = [setup.coordinates.element(name, "a profile") for name in names]
        exposed = setup.exposing(elements, maximum.x)
        indices = [int(exposed.coordinates.own[element]) for element in elements]
        for name, index in zip(names, indices, strict=True):
            if not exposed.box.free[index]:
                raise InputError(f"`{name}` is fixed, so it has no profile")
        peak = cls(exposed, maximum, indices)
        return peak if exposed.density is setup.density else peak.climbed_from(exposed.start)

    def climbed_from(self, x: Array) -> Peak:
        objective, box = self.setup.objective, self.setup.box
        return replace(self, maximum=diagnose(objective, box, climb(objective, x[None], box, most_steps=MOST_STEPS)))

    @property
    def summit(self) -> Solution:
        return replace(self.maximum.end[[0]], x=self.maximum.x[None].copy(), value=np.array([self.maximum.value]))

    def at(self, values: Array, near: Solution, tolerance: float) -> Solution:
        """The conditional maxima at each row of `values`."""
        held, targets = np.zeros(near.x.shape, bool), near.x.copy()
        held[:, self.indices], targets[:, self.indices] = True, values
        objective, box = self.setup.objective, self.setup.box
        tolerance = max(tolerance, objective.tolerance)
        found = conditional(objective, near, box, held, targets, tolerance)
        for lane in range(len(held)):
            if not len(starts := self._rivals(np.where(held[lane], targets[lane], found.x[lane]))):
                continue
            ends = climb(objective, starts, box.holding(self.indices), tolerance=1e-3, most_steps=30)
            heights = np.where(ends.status == Status.NO_FINITE_START, -np.inf, ends.value)
            if heights.max() > np.fmax(found.value[lane], -np.inf) + _HIGHER:
                best = ends[[int(heights.argmax())]]
                found.assign(lane, conditional(objective, best, box, held[[lane]], targets[[lane]], tolerance))
        return found

    def _rivals(self, x: Array) -> Array:
        """Starts from which the others may fit better than at `x`: further maxima, and other change points."""
        maximum, starts = self.maximum, [np.empty((0, x.size))]
        if maximum.others is not None:
            starts.append(maximum.others.x[maximum.others.value > maximum.value - _RIVAL][:_MOST_RIVALS])
        if "corner" in maximum.causes and (box := self.setup.box.holding(self.indices)).free.any():
            starts.append(scanned(Candidates(self.setup.objective, box, x), x))
        points = np.vstack(starts)
        points[:, self.indices] = x[self.indices]
        return points

    def is_below(self, values: Array) -> Array:
        return np.asarray(values > self.maximum.value + _HIGHER + 1e-11 * abs(self.maximum.value))

    def first_step(self, index: int) -> float:
        """A standard error of a coordinate, or a guess at one."""
        variance, x = self.maximum.covariance[index, index], self.maximum.x[index]
        bend = self.setup.objective.structure.diagonal(self.maximum.end.curvature)[0, index]
        slope = abs(self.maximum.end.gradient[0, index])
        if variance > 0 and self.maximum.end.moving[0, index]:
            return math.sqrt(variance)
        with np.errstate(divide="ignore"):
            step = float(1 / (np.sqrt(abs(bend)) + slope))
        return step if step < 1e3 * max(abs(x), 1.0) else 0.1 * (abs(x) or 1.0)


class _End:
    """The search for one end of an interval: Newton's method on the root of twice the drop, within a bracket."""

    def __init__(self, peak: Peak, side: int, sigmas: float) -> None:
        (self.index,) = peak.indices
        box, self.side, self.sigmas = peak.setup.box, side, sigmas
        self.origin, self.top, self.near = peak.maximum.x[self.index], peak.maximum.value, peak.summit
        self.edge = (box.high if side > 0 else box.low)[self.index]
        self.room = abs(self.edge - self.origin)
        self.is_open = (box.open_high if side > 0 else box.open_low)[self.index]
        self.first = sigmas * peak.first_step(self.index)
        #: Distances from the maximum: the farthest inside the interval, the nearest outside, and the next to try.
        self.inside, self.outside, self.distance = 0.0, math.inf, 0.0
        self.result: float | None = None
        #: The distance and the root of the last point that was possible.
        self.last = (0.0, 0.0)
        #: The fit at `inside`, and the distance at which the profile was seen to jump.
        self.within, self.jump = self.near, math.nan
        if math.isinf(self.edge) and peak.maximum.limit[self.index] == self.edge:
            self.result = float(self.edge)  # the fit runs off that way, and further out the density may overflow
        self._aim(self.first)

    @property
    def target(self) -> float:
        return float(self.edge if self.distance == self.room else self.origin + self.side * self.distance)

    def _aim(self, distance: float) -> None:
        if math.isfinite(self.outside):
            margin = 1e-3 * (self.outside - self.inside)
            self.distance = (
                distance
                if self.inside + margin < distance < self.outside - margin
                else (self.inside + self.outside) / 2
            )
        elif self.inside > _FARTHEST * self.first or self.room - self.inside <= 1e-9 * min(self.room, 1e3 * self.first):
            self.result = float(self.edge)
        elif distance < self.room or not self.is_open:
            self.distance = min(distance, self.room)
        else:
            self.distance = self.room - (self.room - self.inside) * (0.1 if self.inside < 0.95 * self.room else 1e-3)

    def is_rising(self, found: Solution) -> bool:
        return bool(found.converged[0] and self.side * found.gradient[0, self.index] * self.first > 1e-3)

    def learn(self, found: Solution) -> None:
        is_possible = found.status[0] != Status.NO_FINITE_START
        root = math.sqrt(2 * max(self.top - found.value[0], 0.0)) if is_possible else math.inf
        if root < self.sigmas:
            self.inside, self.within = self.distance, found
        else:
            self.outside = self.distance
        if is_possible and not has_height(found)[0] and root >= self.sigmas:
            self.result = math.nan  # the true profile may be higher than the point that was reached
            return
        slope = -self.side * found.gradient[0, self.index] / root if 0 < root < math.inf else 0.0
        if is_possible and self.distance != self.last[0]:
            if not found.converged[0]:  # at a kink the gradient is not the slope of the profile
                slope = (root - self.last[1]) / (self.distance - self.last[0])
            self.last = (self.distance, root)
        step = (self.sigmas - root) / slope if slope > 0 else math.inf
        if is_possible and (root < 2 * self.sigmas):
            self.near = found
        share, doubt = step / self.distance, 1e3
        if slope > 0 and found.converged[0]:
            # The cubic with the root's values and slopes here and at the maximum bends the step. Its own third
            # order tells how far it can be trusted.
            first, here = self.sigmas / self.first * self.distance / root, slope * self.distance / root
            bend, third = first + 2 * here - 3, first + here - 2
            doubt = abs(third) + abs(bend * share)
            step -= self.distance * bend * share**2 / here if doubt < 0.1 else 0.0
        if abs(share) < math.sqrt(1e-6 / (doubt + 1e-12)) and self.distance + step <= self.room:
            self.result = float(self.origin + self.side * (self.distance + step))
        elif self.outside - self.inside < 1e-8 * max(self.outside, self.first):
            if self.jump == self.outside:
                self.result = self.target
            else:  # the point beyond may only have been fitted from too far away
                self.jump = self.distance = self.outside
                self.outside, self.near = math.inf, self.within
        else:
            self._aim(self.distance + min(step, (2 if self.distance < 10 * self.first else 9) * self.distance))


def _ends(peak: Peak, sigmas: float) -> list[float] | Array:
    """The two ends of the interval, or else a point that is higher than the maximum."""
    ends = [_End(peak, side, sigmas) for side in (-1, 1)]
    for _ in range(_MOST_STEPS):
        if not (going := [end for end in ends if end.result is None]):
            break
        found = peak.at(np.array([[end.target] for end in going]), Solution.joined(*(end.near for end in going)), _NEAR)
        if (higher := peak.is_below(found.value) & (found.status != Status.NO_FINITE_START)).any():
            return np.asarray(found.x[higher][0])
        for lane, end in enumerate(going):
            end.learn(found[[lane]])
            if end.is_rising(found[[lane]]):  # towards another maximum, which the next step might jump over
                other = climb(peak.setup.objective, found.x[[lane]], peak.setup.box, tolerance=_NEAR)
                if peak.is_below(other.value)[0]:
                    return np.asarray(other.x[0])
    return [math.nan if end.result is None else end.result for end in ends]


def _higher(name: str, peak: Peak, first: Maximum) -> Problem:
    gain = peak.maximum.value - first.value
    message = (
        f"the profile of `{name}` met a maximum that is higher by {gain:.3g}, "
        "so the fit was only a local one. Use `better_fit`."
    )
    return Problem("not_converged", (name,), message)


def interval_of(setup: Setup, maximum: Maximum, name: str, level: float, make_fit: MakeFit) -> Interval:
    sigmas, peak = sigmas_of(level), Peak.of(setup, maximum, name)
    ends: list[float] | Array = [math.nan, math.nan]
    for _ in range(_MOST_REFITS):
        if peak.maximum.value == math.inf or isinstance(ends := _ends(peak, sigmas), list):
            break
        peak, ends = peak.climbed_from(ends), [math.nan, math.nan]
    is_better = peak.maximum.value > maximum.value + _HIGHER
    problems = [_higher(name, peak, maximum)] if is_better else []
    (index,) = peak.indices
    edges = [
        end
        for end, edge in zip(ends, (peak.setup.box.low[index], peak.setup.box.high[index]), strict=True)
        if end == edge
    ]
    if np.isnan(ends).any() or "unfinished" in peak.maximum.causes:
        ends = [math.nan, math.nan] if "unfinished" in peak.maximum.causes else ends
        problems.append(
            Problem(
                "not_converged",
                (name,),
                f"the profile of `{name}` could not be followed to an end, or has no maximum to start from. "
                "Look at `profile`, and at the problems of the fit.",
            )
        )
    if (others := peak.maximum.others) is not None:
        places = others.x[others.value > peak.maximum.value - sigmas**2 / 2, index]
        if (apart := places[(places < ends[0]) | (places > ends[1])]).size:
            message = (
                f"another maximum, at `{name}` = {apart[0]:g}, is also within this level, so the interval is only one "
                "piece of the allowed values. Look at `profile`, or give `bounds` that exclude the other."
            )
            problems.append(Problem("multimodal", (name,), message))
    for edge in edges:
        message = f"the profile of `{name}` does not drop far enough before {edge:g}, so the interval is open to there."
        problems.append(Problem("at_bound", (name,), message))
    better = make_fit(peak.setup, peak.maximum) if is_better else None
    return Interval(
        name=name,
        level=level,
        value=float(peak.maximum.limit[index]),
        low=ends[0],
        high=ends[1],
        better_fit=better,
        problems=tuple(problems),
    )


def _points(peak: Peak, name: str, points: Any) -> Array:
    (index,), box = peak.indices, peak.setup.box
    along = replace(box, **{key: getattr(box, key)[index] for key in ("low", "high", "open_low", "open_high")})
    if isinstance(points, int | np.integer):
        if points < 2:
            raise InputError("`points` must be at least 2, or a list of values")
        x = peak.maximum.x[index]
        low, high = along.towards(x, x + 3 * peak.first_step(index) * np.array([-1, 1]))
        return np.linspace(low, high, int(points))
    values = np.array(points, float, ndmin=1)
    if values.ndim != 1 or not values.size or not (along.contains(values) & np.isfinite(values)).all():
        raise InputError(
            f"`points` must be a list of values that `{name}` can take, from {along.low:g} to {along.high:g}"
        )
    return values


def profile_of(setup: Setup, maximum: Maximum, name: str, points: Any, make_fit: MakeFit) -> Profile:
    """Both sides are followed outwards from the maximum, each point from the one before."""
    peak = Peak.of(setup, maximum, name)
    values, (index,) = _points(peak, name, points), peak.indices
    offsets = values - peak.maximum.x[index]
    order = np.argsort(np.abs(offsets))
    sides, near = [list(order[offsets[order] < 0]), list(order[offsets[order] >= 0])], [peak.summit, peak.summit]
    x, heights = np.full((values.size, peak.maximum.x.size), np.nan), np.full(values.size, np.nan)
    while going := [side for side in (0, 1) if sides[side]]:
        rows = [sides[side].pop(0) for side in going]
        found = peak.at(values[rows, None], Solution.joined(*(near[side] for side in going)), 1e-6)
        for lane, (side, row) in enumerate(zip(going, rows, strict=True)):
            if has_height(found)[lane]:
                x[row], heights[row], near[side] = found.x[lane], found.value[lane], found[[lane]]
            elif found.status[lane] == Status.NO_FINITE_START:
                heights[row] = -np.inf
    problems, better = [], None
    if (failed := np.isnan(heights)).any():
        message = (
            f"the fit did not converge at {failed.sum()} points of the profile of `{name}`, "
            f"the first at {values[failed][0]:g}; they are NaN."
        )
        problems.append(Problem("not_converged", (name,), message))
    if peak.is_below(heights).any():
        peak = peak.climbed_from(x[np.nanargmax(heights)])
        problems, better = [*problems, _higher(name, peak, maximum)], make_fit(peak.setup, peak.maximum)
    others = peak.setup.coordinates.named(peak.setup.coordinates.to_model(x))
    others.pop(name, None)
    return Profile(
        name=name,
        points=values,
        logdensity=heights,
        values=others,
        maximum=peak.maximum.value,
        better_fit=better,
        problems=tuple(problems),
    )
