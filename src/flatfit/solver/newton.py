"""Newton's method with a trust region and true bounds, for a batch of starts at once.

It stops on the Newton decrement, the distance to the maximum in standard errors, which has no units.
A step that has become small is never taken for convergence.
"""

from __future__ import annotations

import enum
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from flatfit.objective.base import Array, Box, Derivatives, Objective
from flatfit.objective.structure import DENSE
from flatfit.solver.steps import LEAST_DAMPING, damped_step, kept_inside, length
from flatppl.executors.numpy_executor import single_threaded_blas

_EPS = float(np.finfo(float).eps)
#: Moving onto an edge that changes the log density by less than this changes nothing.
_NEGLIGIBLE = 1e-14
#: The curvature counts as settled once its pivots change by less than this in a step.
_SETTLED = 0.05
#: A decrement that rounding noise may leave, if steps can no longer reduce it.
_NOISY_DECREMENT = 1e-3
_MOST_STRETCHES = 12
#: A lane that gains little of what is promised, over this many steps, zigzags across a kink.
_ZIGZAG = 8
_FOUR_DIGITS, _DEAR = 4e-4, 1e6


class Status(enum.IntEnum):
    #: At a maximum with a settled, positive definite curvature.
    CONVERGED = 0
    #: The slope has vanished, but the curvature is singular, indefinite or still changing.
    IRREGULAR = 1
    #: No step helps, although the slope has not vanished: a kink, a wall or an overflow.
    STALLED = 2
    OUT_OF_STEPS = 3
    NO_FINITE_START = 4


@dataclass
class Solution:
    """Where each lane ended. For a converged lane, `x`, `value` and `gradient` include one last Newton step."""

    start: Array
    x: Array
    value: Array
    gradient: Array
    curvature: Array
    #: The coordinates that were neither held nor pressed against an end of the box.
    moving: Array
    status: Array
    steps: Array
    #: How many steps near the end gained little on the one before, as they do along an asymptote.
    crawls: Array
    #: How many steps the quadratic model misjudged, or had no maximum for.
    stumbles: Array
    #: For a single lane, the points that were accepted and their values.
    path: list[tuple[Array, float]] = field(default_factory=list)

    @property
    def converged(self) -> Array:
        return np.asarray(self.status == Status.CONVERGED)

    def __getitem__(self, lanes: Array | list[int] | slice) -> Solution:
        return Solution(**{name: value if name == "path" else value[lanes] for name, value in vars(self).items()})

    def assign(self, lane: int, other: Solution) -> None:
        for item in fields(self)[:-1]:
            getattr(self, item.name)[lane] = getattr(other, item.name)[0]

    @classmethod
    def joined(cls, *parts: Solution) -> Solution:
        columns: list[Any] = [np.concatenate([getattr(part, item.name) for part in parts]) for item in fields(cls)[:-1]]
        return cls(*columns)


def blas_for(objective: Objective) -> AbstractContextManager[None]:
    """BLAS's threads only help with large factorisations. Elsewhere they spin, and slow everything several times."""
    block = objective.structure.largest_block(objective.size)
    is_small = objective.size <= 16 and objective.work < 2e6 if block == objective.size else objective.size <= 10_000
    return nullcontext() if is_small or block > 1000 else single_threaded_blas()


def is_finite(point: Derivatives) -> Array:
    count = len(point.value)
    return np.asarray(
        np.isfinite(point.value + point.gradient.sum(axis=1) + point.curvature.reshape(count, -1).sum(axis=1))
    )


class _Lanes:
    """The state of the lanes that are still climbing. Every attribute has one row for each."""

    def __init__(self, x: Array, data: Array, box: Box, point: Derivatives) -> None:
        count = len(x)
        self.index, self.data, self.x = np.arange(count), data, x
        self.value, self.gradient, self.curvature = point
        spread = np.zeros(x.shape, bool)
        self.low, self.high, self.free = box.low + spread, box.high + spread, box.free | spread
        self.open_low, self.open_high = box.open_low | spread, box.open_high | spread
        self.scale = np.zeros(x.shape)
        #: The share of its distance to an end that a coordinate keeps in one step. It falls as steps press on.
        self.margin = np.full(x.shape, 0.1)
        self.radius = np.full(count, np.inf)
        #: The value some steps ago.
        self.earlier = np.full(count, -np.inf)
        self.pivots = np.full(x.shape, np.nan)
        #: The decrement before the last accepted step, and how much the pivots changed across that step.
        self.before, self.drift = np.full((2, count), np.inf)
        self.moved, self.undamped, self.stuck = np.zeros((3, count), bool)
        self.idle, self.crawls, self.stumbles, self.underrated = np.zeros((4, count), int)

    def keep(self, rows: Array) -> None:
        vars(self).update({name: array[rows] for name, array in vars(self).items()})


@dataclass
class _Plan:
    """The quadratic model at the current points, and its maximum."""

    moving: Array
    model: Array
    is_exact: Array
    step: Array
    decrement: Array

    def keep(self, rows: Array) -> None:
        vars(self).update({name: array[rows] for name, array in vars(self).items()})


@dataclass
class _Climb:
    objective: Objective
    tolerance: float
    is_near: bool
    may_stretch: bool
    is_cautious: bool

    @property
    def fading(self) -> float:
        return 0.9 if self.is_cautious else 0.7

    def plan(self, lanes: _Lanes) -> _Plan:
        structure, gradient = self.objective.structure, lanes.gradient
        diagonal = np.abs(structure.diagonal(lanes.curvature))
        room = np.where(gradient < 0, lanes.x - lanes.low, lanes.high - lanes.x)
        pressed = (gradient != 0) & (room * (np.abs(gradient) + diagonal * room) <= _NEGLIGIBLE)
        moving = lanes.free & ~pressed
        factor = structure.factor(lanes.curvature, moving)
        change = np.abs(factor.log_pivots - lanes.pivots).max(axis=1)
        lanes.drift = np.where(lanes.moved & (lanes.undamped | (change > _SETTLED)), change, lanes.drift)
        lanes.pivots = factor.log_pivots
        plan = _Plan(moving, lanes.curvature, factor.ok, factor.solve(gradient), np.zeros(len(moving)))
        if self.is_cautious:
            factor.ok[np.vecdot(gradient, plan.step) > 1] = False
        if not factor.ok.all():
            plan.model = plan.model.copy()
            self._replace_model(lanes, plan, np.flatnonzero(~factor.ok))
            diagonal = np.abs(structure.diagonal(plan.model))
        # Scales fall slowly, or a parameter whose effect fades would be thrown ever further.
        lanes.scale = np.maximum(np.sqrt(diagonal), np.where(lanes.moved, self.fading, 1.0)[:, None] * lanes.scale)
        if not factor.ok.all():
            rows = np.flatnonzero(~factor.ok)
            flat = np.sqrt(np.abs(gradient) / np.maximum(np.abs(lanes.x), 1.0))  # from the slope, if nothing bends
            lanes.scale = np.where(lanes.scale > 0, lanes.scale, flat)
            scale = np.where(lanes.scale[rows] > 0, lanes.scale[rows], 1.0)
            plan.step[rows], _ = damped_step(
                structure,
                plan.model[rows],
                gradient[rows],
                moving[rows],
                scale,
                1e8 * length(gradient[rows] / scale) + 1e-150,
            )
        plan.decrement = np.sqrt(np.abs(np.vecdot(gradient, plan.step)))
        return plan

    def _replace_model(self, lanes: _Lanes, plan: _Plan, rows: Array) -> None:
        """Where the curvature is not positive definite: the expected information, or the nearest that is."""
        structure = self.objective.structure
        information = self.objective.information(lanes.x[rows], lanes.data[rows])
        if information is not None:
            usable = np.isfinite(information.reshape(len(rows), -1).sum(axis=1))
            plan.model[rows[usable]] = information[usable]
        if information is not None or structure is not DENSE:
            diagonal = structure.diagonal(plan.model[rows])
            rows = rows[~structure.factor(plan.model[rows], plan.moving[rows], 1e-10 * diagonal + (diagonal == 0)).ok]
        if rows.size:
            plan.model[rows] = structure.made_positive(plan.model[rows], plan.moving[rows])

    def status(self, lanes: _Lanes, plan: _Plan) -> Array:
        """For each lane how it ends, or -1 if it goes on."""
        decrement, tolerance = plan.decrement, self.tolerance
        if decrement.min() > max(0.1, tolerance):
            return np.where(lanes.stuck, Status.STALLED.value, -1)
        # No point can be nearer than the spacing of floating-point numbers allows.
        diagonal = np.abs(self.objective.structure.diagonal(plan.model))
        spacing = 2 * _EPS * np.sqrt(np.vecdot(diagonal * plan.moving, np.square(lanes.x)))
        flat = decrement <= np.maximum(tolerance, np.minimum(spacing, 0.1))
        ahead = lanes.x + plan.step
        inside = ((ahead >= lanes.low) & (ahead <= lanes.high)).all(axis=1)
        # The last step is not evaluated if, at the rate that the curvature last changed, it would land within the
        # tolerance and leave the errors as they are: to that tolerance too, or to four digits where a pass is dear.
        change = lanes.drift * decrement / lanes.before
        most_change = max(3 * tolerance, _FOUR_DIGITS * (self.objective.work > _DEAR))
        foreseen = (decrement <= min(0.1, 10 * tolerance**0.5)) & (change * decrement <= 4 * tolerance)
        foreseen &= (change <= most_change) & inside
        gained_little = lanes.moved & (decrement > 0.3 * lanes.before)
        lanes.crawls += gained_little & ~flat & (decrement < 0.05)
        lanes.idle += flat | (gained_little & (decrement > 0.9 * lanes.before) & (decrement < _NOISY_DECREMENT))
        noisy = (lanes.stuck | (lanes.idle > 3)) & (decrement < _NOISY_DECREMENT)
        settled = (lanes.drift <= _SETTLED) | self.is_near
        status = np.where(lanes.stuck, Status.STALLED, -1)
        status[noisy | (flat & (lanes.idle > 3))] = Status.IRREGULAR
        status[plan.is_exact & settled & (flat | foreseen | noisy)] = Status.CONVERGED
        return status

    def propose(self, lanes: _Lanes, plan: _Plan) -> tuple[Array, Array, Array]:
        """The points to try, whether each step was damped, and which coordinates an end of the box stopped."""
        structure, step = self.objective.structure, plan.step.copy()
        scale = np.where(lanes.scale > 0, lanes.scale, 1.0)
        damping = np.where(plan.is_exact, 0.0, LEAST_DAMPING)
        damped = length(step * scale) > 1.2 * lanes.radius
        if (rows := np.flatnonzero(damped)).size:
            step[rows], damping[rows] = damped_step(
                structure, plan.model[rows], lanes.gradient[rows], plan.moving[rows], scale[rows], lanes.radius[rows]
            )
        below, above = lanes.low - lanes.x, lanes.high - lanes.x
        if ((step >= 0.9 * below) & (step <= 0.9 * above)).all():
            return lanes.x + step, damped, np.zeros(step.shape, bool)
        # A closed end is landed on at the second attempt, or when the maximum is near: there other parameters can
        # lose their meaning, and the climb would end early.
        lands = (lanes.margin < 0.1) | (plan.decrement < 2)[:, None]
        least = below * np.where(lands & ~lanes.open_low, 1.0, 1 - lanes.margin)
        most = above * np.where(lands & ~lanes.open_high, 1.0, 1 - lanes.margin)
        shift = damping[:, None] * np.square(scale)
        step = kept_inside(structure, plan.model, lanes.gradient, plan.moving, shift, step, least, most)
        trial = np.where(step == below, lanes.low, np.where(step == above, lanes.high, lanes.x + step))
        on_open_end = (lanes.open_low & (trial <= lanes.low)) | (lanes.open_high & (trial >= lanes.high))
        return np.where(on_open_end, lanes.x, trial), damped, (step != 0) & ((step == least) | (step == most))

    def advance(self, lanes: _Lanes, plan: _Plan) -> None:
        trial, damped, stopped = self.propose(lanes, plan)
        if self.may_stretch and (rows := np.flatnonzero((lanes.underrated >= 3) & (plan.decrement > 0.3))).size:
            trial[rows], stretched = self._stretch(lanes, rows, trial[rows])
        else:
            rows, stretched = np.zeros(0, int), np.zeros(0, bool)
        step = trial - lanes.x
        promised = np.vecdot(step, lanes.gradient - self.objective.structure.times(plan.model, step) / 2)
        point = self.objective.derivatives(trial, lanes.data)
        gain = point.value - lanes.value
        # Where rounding hides the gain, the gradients still show it.
        noise = 1e-7 + 10 * self.objective.tolerance**2 + 1e-12 * np.abs(lanes.value)
        ratio = gain / promised
        if (slight := ~(promised >= noise)).any():
            gain = np.where(slight & (np.abs(gain) < noise), np.vecdot(step, lanes.gradient + point.gradient) / 2, gain)
            is_last_digit = (plan.decrement <= self.tolerance) & (np.abs(gain) < noise)
            ratio = np.where(is_last_digit | ~step.any(axis=1), 1.0, np.where(promised > 0, gain / promised, -1.0))
        ratio[rows[stretched]] = 2.0
        accepted = is_finite(point) & (ratio > 1e-3)
        size = length(step * lanes.scale)
        good = accepted & (ratio > 0.25)
        radius = np.maximum(lanes.radius, 2.5 * size * (ratio > 0.75))
        if not good.all():
            shrunk = np.minimum(lanes.radius, size) * np.where(accepted, 0.5, np.where(ratio > -10, 0.3, 0.1))
            radius = np.where(good, radius, shrunk)
        lanes.radius = radius
        lanes.stuck = (damped | ~accepted) & ((np.abs(promised) < 1e-5 * noise) | ~(size > 0))
        lanes.underrated = np.where(accepted & (ratio > 1.1) & ~damped, lanes.underrated + 1, 0)
        lanes.stumbles += ~(plan.is_exact & good)
        lanes.moved, lanes.undamped = accepted, ~damped
        lanes.margin = np.where(stopped & accepted[:, None], np.maximum(np.square(lanes.margin), 1e-4), 0.1)
        lanes.before = np.where(accepted, plan.decrement, lanes.before)
        if accepted.all():
            lanes.x, (lanes.value, lanes.gradient, lanes.curvature) = trial, point
        else:
            for old, new in zip((lanes.x, lanes.value, lanes.gradient, lanes.curvature), (trial, *point), strict=True):
                old[accepted] = new[accepted]

    def _stretch(self, lanes: _Lanes, rows: Array, trial: Array) -> tuple[Array, Array]:
        """Doubles steps while that helps. Up an exponential or a power, Newton's own steps are far too short."""
        box = Box(lanes.low[rows], lanes.high[rows], *np.ones((3, len(rows), 1), bool))
        x, best = lanes.x[rows], self.objective.values(trial, lanes.data[rows])
        going, stretched = best > lanes.value[rows], np.zeros(len(rows), bool)
        for _ in range(_MOST_STRETCHES):
            if not going.any():
                break
            further, value = box.towards(trial, 2 * trial - x), np.full(len(rows), np.nan)
            value[going] = self.objective.values(further[going], lanes.data[rows[going]])
            going = np.isfinite(value) & (value > best + 0.1)
            trial[going], best[going], stretched[going] = further[going], value[going], True
        return trial, stretched


def climb(
    objective: Objective,
    starts: Array,
    box: Box,
    *,
    lanes: Array | None = None,
    tolerance: float | None = None,
    most_steps: int = 200,
    is_near: bool = False,
    may_stretch: bool = True,
    is_cautious: bool = False,
) -> Solution:
    """Climbs from each row of `starts`, for the data set that `lanes` gives it, to within `tolerance` standard errors.

    `is_near` says that the starts are close to maxima known to be regular, as in a profile, so that a
    small decrement is trusted at once. A cautious climb begins with short steps and steers by the
    expected information until it is near, so that it keeps to the slope that it started on.
    """
    x = np.array(starts, float)
    data = np.arange(len(x)) if lanes is None else lanes
    method = _Climb(
        objective, objective.tolerance if tolerance is None else tolerance, is_near, may_stretch, is_cautious
    )
    with np.errstate(all="ignore"), blas_for(objective):
        point = objective.derivatives(x, data)
        columns: list[Any] = [array.copy() for array in (x, x, *point)]
        columns += [np.zeros(x.shape, bool), *np.zeros((4, len(x)), int)]
        result = Solution(*columns)
        result.status[:] = Status.NO_FINITE_START
        state = _Lanes(x, data, box, Derivatives(*(np.array(array) for array in point)))
        state.radius[:] = 1.0 if is_cautious else np.inf
        if not (finite := is_finite(point)).all():
            state.keep(finite)
        for steps in range(most_steps + 1 if finite.any() else 0):
            if len(x) == 1 and (not steps or state.moved[0]):
                result.path.append((state.x[0].copy(), float(state.value[0])))
            plan = method.plan(state)
            if steps % _ZIGZAG == 0 and steps > _ZIGZAG and objective.has_kinks():
                state.stuck |= (state.value - state.earlier < 0.02 * plan.decrement**2) & (state.stumbles > steps / 3)
                state.earlier = state.value.copy()
            status = method.status(state, plan)
            if steps == most_steps:
                status[status < 0] = Status.OUT_OF_STEPS
            if (ended := status >= 0).any():
                _record(result, objective, state, plan, status, steps)
                if ended.all():
                    break
                state.keep(~ended)
                plan.keep(~ended)
            method.advance(state, plan)
    return result


def _record(result: Solution, objective: Objective, state: _Lanes, plan: _Plan, status: Array, steps: int) -> None:
    rows = np.flatnonzero(status >= 0)
    at, x, gradient, curvature = state.index[rows], state.x[rows], state.gradient[rows], state.curvature[rows]
    box = Box(state.low[rows], state.high[rows], state.open_low[rows], state.open_high[rows], state.free[rows])
    last = np.where((status[rows] == Status.CONVERGED)[:, None], plan.step[rows], 0.0)
    result.x[at] = box.towards(x, x + last)
    step = result.x[at] - x
    change = objective.structure.times(curvature, step)
    result.value[at] = state.value[rows] + np.vecdot(step, gradient - change / 2)
    result.gradient[at], result.curvature[at], result.moving[at] = gradient - change, curvature, plan.moving[rows]
    result.status[at], result.steps[at] = status[rows], steps
    result.crawls[at], result.stumbles[at] = state.crawls[rows], state.stumbles[rows]
