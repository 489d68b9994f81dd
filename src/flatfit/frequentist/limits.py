"""`upper_limit`: where CLs falls to one less the confidence level, observed and expected."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatfit.arguments import Model, Values, prepare
from flatfit.frequentist import asymptotics
from flatfit.frequentist.asymptotics import BAND
from flatfit.frequentist.hypotest import BAND_LABELS, asymptotic_p_values, by_toys, require_statistic, toys_for
from flatfit.frequentist.nearby import Points
from flatfit.frequentist.ratio import Curve, Ratio
from flatfit.objective.base import Array
from flatfit.problems import InputError, Problem, warn_of
from flatfit.provenance import recorded
from flatfit.results import Result, Table
from flatppl.executors.numpy_executor import Backend
lazy from flatfit.display import frequentist_plots
lazy from flatfit.frequentist.calibration import Toys

_MOST_STEPS = 60
#: After a Newton step of this relative size, what is left is about its square.
_LAST_STEP = 5e-3
#: A limit this many first guesses away counts as infinite.
_FARTHEST = 1e9
_TOY_POINTS, _MOST_EXTENSIONS = 9, 6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Limit(Result):
    """A limit is infinite where CLs stays too high over the whole range of the parameter."""

    poi: str
    level: float
    statistic: str
    method: str
    observed: float
    #: Without a signal, for an estimate from -2 to +2 standard errors off.
    expected: Array
    _curve: Callable[[int], tuple[Array, Array]]

    def curve(self, points: int = 30) -> tuple[Array, Array]:
        """Values of the parameter, and for each a row of CLs: observed, then the five expected."""
        return self._curve(points)

    def table(self) -> Table:
        columns = {"data": ["observed", *BAND_LABELS], self.poi: [self.observed, *self.expected]}
        return Table(f"{100 * self.level:.4g}% CLs upper limit ({self.method})", columns)

    def plot(self, ax: Any = None, **figure: Any) -> Any:
        """CLs against the parameter, with the expected bands."""
        return frequentist_plots.limit(self, ax, **figure)


class _Root:
    """Newton's method within a bracket, for where a rising function of the distance from the background passes 0."""

    def __init__(self, guess: float, room: float, is_open: bool) -> None:
        self.room, self.first = room * (1 - 1e-9 * is_open), guess
        self.below, self.above, self.distance = 0.0, math.inf, min(guess, self.room)
        self.result: float | None = None

    def learn(self, excess: float, slope: float) -> None:
        if math.isnan(excess):
            self.result = math.nan
            return
        self.below, self.above = (self.distance, self.above) if excess < 0 else (self.below, self.distance)
        aim = self.distance - excess / slope if 0 < slope < math.inf else math.nan
        if abs(aim - self.distance) < _LAST_STEP * self.distance and abs(excess) < 0.02 and aim <= self.room:
            self.result = aim
        elif self.below >= min(self.room, _FARTHEST * self.first):
            self.result = math.inf
        elif self.above - self.below < 1e-6 * self.above < math.inf:
            self.result = self.above
        else:
            low, high = max(self.below, self.distance / 30), min(self.above, 30 * self.distance)
            wild = high if self.above > high else low if self.below < low else math.sqrt(low * high)
            self.distance = min(aim if low < aim < high else wild, self.room)


def _root_and_slope(curve: Curve, found: Points) -> tuple[Array, Array]:
    root = np.sqrt(curve.ratio(found))
    with np.errstate(all="ignore"):
        return root, np.where(root > 0, -found.slope / root, 0.0)


def _sigmas_of_cls(root: float, a: float, is_bounded: bool) -> float:
    """CLs on a scale that is nearly linear in the parameter."""
    if math.isinf(root) or math.isinf(a):
        return math.inf
    return asymptotics.sigmas(asymptotics.cls(asymptotics.deficit(root * root, a, is_bounded), a) / 2) if a else 0.0


def _first_guess(ratio: Ratio) -> float:
    """The distance from the background at which the observed profile has dropped by about a half."""
    near, index = ratio.observed.near, ratio.index
    curvature = near.objective.structure.dense(near.top.curvature[0])
    response = near.response(np.array([index]))[0]
    width = math.sqrt(abs(response @ curvature @ response)) + abs(near.top.gradient[0, index]) / 4
    return 1 / width if 1e-100 < width < math.inf else 1.0


def _asymptotic(ratio: Ratio, level: float) -> Array:
    """The observed limit, then the expected ones. All six are found together, from the profiles' exact slopes."""
    ratio.require_regular_background()
    asimov, observed, null = ratio.asimov, ratio.observed, ratio.null
    goals = [asymptotics.sigmas((1 - level) / 2), *(asymptotics.distance_at_limit(shift, level) for shift in BAND)]
    sigma, is_open = _first_guess(ratio), bool(ratio.setup.box.open_high[ratio.index])
    guesses = [max(observed.best - null, 0.0) + sigma * goals[0], *(sigma * goal for goal in goals[1:])]
    roots = [_Root(guess, ratio.high - null, is_open) for guess in guesses]
    for _ in range(_MOST_STEPS):
        if not (going := [at for at, root in enumerate(roots) if root.result is None]):
            break
        values = np.minimum(null + np.array([roots[at].distance for at in going]), ratio.high)
        for at, value, a, slope in zip(
            going, values, *_root_and_slope(asimov, ratio.on_asimov(values, asimov)), strict=True
        ):
            if at:
                roots[at].learn(a - goals[at], slope)
                continue
            r, r_slope = 0.0, 0.0
            if value > observed.best:
                (r,), (r_slope,) = _root_and_slope(observed, ratio.on_observed(np.array([value])))
            here, h = _sigmas_of_cls(r, a, ratio.is_bounded), 1e-6 * (value - null)
            ahead = _sigmas_of_cls(r + h * r_slope, a + h * slope, ratio.is_bounded) if math.isfinite(here) else here
            roots[0].learn(here - goals[0], (ahead - here) / h if math.isfinite(here) else math.nan)
    ratio.check_precision(asimov)
    return null + np.array([math.nan if root.result is None else root.result for root in roots])


def _asymptotic_curve(ratio: Ratio, limits: Array, points: int) -> tuple[Array, Array]:
    finite = limits[np.isfinite(limits)] - ratio.null
    reach = min(
        1.25 * finite.max() if finite.size else 10 * _first_guess(ratio), (ratio.high - ratio.null) * (1 - 1e-9)
    )
    values = ratio.null + reach * np.linspace(0, 1, points + 1)[1:] ** 1.5

    def rows() -> Array:
        distances = np.sqrt(ratio.asimov.ratio(ratio.on_asimov(values, ratio.asimov)))
        statistics = ratio.observed.ratio(ratio.on_observed(values)) * (values > ratio.observed.best)
        tests = [asymptotic_p_values("q", q, a, ratio.is_bounded) for q, a in zip(statistics, distances, strict=True)]
        return np.array([[test["cls"], *test["expected"]] for test in tests])

    return values, ratio.settled(rows)


def _by_toys(ratio: Ratio, statistic: str, level: float, toys: Toys) -> tuple[Array, Array, Array]:
    """The limits, from CLs on a grid that the asymptotic ones suggest and that grows until it holds them all."""
    known = list(ratio.problems)
    guesses = _asymptotic(ratio, level) - ratio.null
    ratio.problems, room = known, (ratio.high - ratio.null) * (1 - 1e-9)
    guesses = (
        guesses[np.isfinite(guesses)] if np.isfinite(guesses).any() else np.array([min(_first_guess(ratio), room)])
    )
    rows: dict[float, Array] = {}
    wanted = list(np.geomspace(0.8 * guesses.min(), min(1.2 * guesses.max(), room), _TOY_POINTS))
    for _ in range(_MOST_EXTENSIONS):
        for distance in wanted:
            test = by_toys(ratio, statistic, ratio.null + distance, toys, is_scan=True)
            rows[distance] = np.array([test["cls"], *test["expected"]])
        low, high = min(rows), max(rows)
        wanted = [low / 1.5] * bool((rows[low] < 1 - level).any())
        wanted += [min(1.3 * high, room)] * bool((rows[high] >= 1 - level).any() and high < room)
    distances = np.array(sorted(rows))
    cls = np.array([rows[distance] for distance in distances])
    limits = np.full(6, math.nan)
    for at, column in enumerate(np.log(np.maximum(cls, 0.5 / toys.count)).T - math.log(1 - level)):
        last = max(np.flatnonzero(column >= 0), default=-1)
        if 0 <= last < column.size - 1:
            limits[at] = np.interp(0.0, -column[last : last + 2], distances[last : last + 2])
        elif last >= 0 and distances[-1] >= room:
            limits[at] = math.inf
    if (tail := toys.count * (1 - level) * asymptotics.tail(2)) < 2:
        message = (
            f"{toys.count:,} toys leave about {tail:.1g} in the tail that sets the lowest expected limit; "
            f"draw at least {2 * toys.count / tail:,.0f}."
        )
        ratio.report(Problem("poor_approximation", (ratio.name,), message))
    return ratio.null + limits, ratio.null + distances, cls


@recorded
def upper_limit(
    model: Model,
    target: str | None = None,
    *,
    data: Any = None,
    start: Values = None,
    fixed: Values = None,
    bounds: Values = None,
    poi: str | None = None,
    level: float = 0.95,
    null: float = 0.0,
    statistic: str = "qtilde",
    toys: int | None = None,
    seed: int = 0,
    search: bool | None = None,
    integrate: str = "auto",
    executor: Any = None,
    backend: Backend = None,
) -> Limit:
    """The CLs upper limit on `poi`, observed and expected. It needs no range. The options are those of `hypotest`."""
    require_statistic(statistic, ("qtilde", "q"))
    if not 0.5 < level < 1:
        raise InputError(f"`level` must lie between 0.5 and 1, as in 0.95, not {level}")
    setup = prepare(
        model, target, data=data, start=start, fixed=fixed, bounds=bounds, integrate=integrate, backend=backend
    )
    ratio = Ratio(setup, poi, null, statistic == "qtilde", bounds, search)
    if (plan := toys_for(toys, seed, executor)) is None:
        limits = ratio.settled(lambda: _asymptotic(ratio, level))
    else:
        limits, *grid = ratio.settled(lambda: _by_toys(ratio, statistic, level, plan))
    if np.isinf(limits).any():
        message = (
            f"CLs stays above {1 - level:.3g} as far as `{ratio.name}` can go, so a limit is infinite. Widen its range."
        )
        ratio.report(Problem("at_bound" if math.isfinite(ratio.high) else "unbounded", (ratio.name,), message))
    if np.isnan(limits).any():
        message = f"CLs could not be followed to a limit on `{ratio.name}`, which is NaN. Look at `profile`."
        ratio.report(Problem("not_converged", (ratio.name,), message))
    result = Limit(
        poi=ratio.name,
        level=level,
        statistic="qtilde" if ratio.is_bounded else "q",
        method=ratio.method if plan is None else f"{plan.count:,} toys",
        observed=float(limits[0]),
        expected=limits[1:],
        problems=tuple(ratio.problems),
        _curve=lambda points: _asymptotic_curve(ratio, limits, points) if plan is None else (grid[0], grid[1]),
    )
    warn_of(result.problems)
    return result
