"""The profile likelihood ratio of one parameter of interest, on the observed and on the Asimov data."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from flatfit.arguments import Setup, Values, box_and_start
from flatfit.frequentist.asimov import Averaged
from flatfit.frequentist.experiment import Experiment
from flatfit.frequentist.nearby import TOLERANCE, Neighbourhood, Points
from flatfit.objective.base import Array, Objective
from flatfit.objective.density import ModelDensity, settings, targets
from flatfit.objective.staged import StagedObjective
from flatfit.problems import FitError, InputError, Problem, listed
from flatfit.solver.diagnosis import MOST_STEPS, Maximum, diagnose
from flatfit.solver.errors import DOUBTFUL, inflation
from flatfit.solver.flatness import flatness_of
from flatfit.solver.newton import blas_for, climb
from flatfit.solver.wording import problems_of
from flatppl.measures.likelihood import Likelihood

T = TypeVar("T")
#: A conditional fit this much above the free one shows that the free one is not the maximum.
HIGHER = 1e-4
_MOST_REFITS = 4
#: Where twice the drop is larger than this, a conditional fit is checked for a second maximum.
_FAR_OUT = 9.0
#: In standard errors, for a fit of which only the height is used: that is off by the square.
_FOR_HEIGHTS = 5e-3
#: A background value on an open end of the set is taken this far inside it.
_INSIDE = 1e-12


def poi_of(setup: Setup, poi: str | None) -> tuple[str, int]:
    """The label of the parameter of interest, and its place among the flat model values."""
    coordinates = setup.coordinates
    if poi is None and setup.module is not None and (binding := (given := settings(setup.module)).poi):
        poi = given.parameters[binding].name if binding in given.parameters else binding
    if poi is None:
        free = coordinates.labels_of(np.flatnonzero(setup.box.free))
        if len(free) != 1:
            raise InputError(f"name the parameter of interest with `poi`: one of {listed(free)}")
        poi = free[0]
    element = coordinates.element(poi, "`poi`")
    if coordinates.own[element] >= 0 and not setup.box.free[coordinates.own[element]]:
        raise InputError(f"the parameter of interest `{poi}` is fixed")
    return coordinates.labels[element], element


def statistic_of(name: str, ratio: Any, best: Any, value: float) -> Any:
    """The one-sided statistics are 0 where the estimate lies on the other side of the tested value."""
    is_zero = best > value if name in ("q", "qtilde") else best < value if name == "q0" else False
    return np.where(is_zero, 0.0, ratio)


class _Higher(Exception):
    def __init__(self, x: Array) -> None:
        self.x = x


class Curve:
    """The profile in the coordinate `index`. Each point is reached from the nearest that is known."""

    def __init__(self, near: Neighbourhood, index: int) -> None:
        self.near, self.index, self.top = near, index, float(near.top.value[0])
        self.known, self._fitted = near.top.x.copy(), np.empty(0)

    @property
    def best(self) -> float:
        return float(self.known[0, self.index])

    def suggest(self, points: Array) -> None:
        """Points that are near the profile, to start from."""
        self.known = np.vstack([self.known, points])

    def at(self, values: Array, tolerance: float = _FOR_HEIGHTS) -> Points:
        nearest = np.abs(values[:, None] - self.known[:, self.index]).argmin(axis=1)
        found = self.near.at(np.full(values.size, self.index), values, self.known[nearest], tolerance)
        is_new = (np.abs(values[:, None] - self._fitted) > 0.2 * np.abs(values - self.best)[:, None]).all(axis=1)
        for row in np.flatnonzero(is_new & np.isfinite(found.value)).tolist():
            for _ in range(_MOST_REFITS):
                if not self._improve(found, row, tolerance):
                    break
        self._fitted = np.append(self._fitted, values)
        self.suggest(found.x[np.isfinite(found.value)])
        return found

    def _improve(self, found: Points, row: int, tolerance: float) -> bool:
        """Whether a higher maximum was found for that row, and has taken its place."""
        starts = self.near.ways_up(self.index, found.x[row], found.value[row], self.ratio(found)[row] > _FAR_OUT)
        if not len(starts):
            return False
        others = self.near.at(np.full(len(starts), self.index), starts[:, self.index], starts, tolerance)
        best = np.nan_to_num(others.value, nan=-np.inf).argmax()
        if not others.value[best] > found.value[row] + HIGHER:
            return False
        for mine, theirs in zip(found, others, strict=True):
            mine[row] = theirs[best]
        return True

    def ratio(self, found: Points) -> Array:
        """Twice the drop from the top."""
        return np.maximum(2 * (self.top - found.value), 0.0)


class Ratio:
    """`null` is the value of the parameter of interest under the background hypothesis.

    If `is_bounded`, its estimate is kept from going below that.
    """

    def __init__(
        self, setup: Setup, poi: str | None, null: float, is_bounded: bool, bounds: Values, search: bool | None
    ) -> None:
        _require_likelihood(setup)
        self.name, element = poi_of(setup, poi)
        setup = setup.exposing([element], setup.start)
        self.index = int(setup.coordinates.own[element])
        # An imported file's upper bound is only a range to search, which a limit may well pass.
        if not any(element in setup.coordinates.elements(name, "`bounds`") for name in bounds or {}):
            setup = _rebounded(setup, element, "high", math.nan)
        low, self.high = float(setup.box.low[self.index]), float(setup.box.high[self.index])
        if not low <= null < self.high:
            raise InputError(
                f"the background hypothesis is `{self.name}` = {null:g}, but it ranges from {low:g} to {self.high:g}; "
                "give another `null`"
            )
        self.is_bounded = is_bounded or null == low
        self.named_null = float(null)
        self.null = null + (_INSIDE * max(1.0, abs(null)) if null == low and setup.box.open_low[self.index] else 0.0)
        self.setup = _rebounded(setup, element, "low", self.null) if self.is_bounded else setup
        self.search = search
        self.problems: list[Problem] = []
        self._fit()

    @cached_property
    def _experiment(self) -> Experiment:
        return Experiment.of(self.setup.density)

    def _fit(self) -> None:
        """From given starts, one climb under the programs that the Asimov data will use. Else as `fit` does."""
        setup = self.setup
        if (
            not self.search
            and self.has_asimov
            and setup.given[setup.box.free].all()
            and isinstance(setup.objective, StagedObjective)
        ):
            objective = self._experiment.observed or setup.objective
            end = climb(objective, setup.start[None], setup.box, tolerance=TOLERANCE)
            near = Neighbourhood(objective, setup.box, end)
            if near.covariance is not None and inflation(end.curvature[0], near.covariance) < DOUBTFUL:
                self.observed = Curve(near, self.index)
                return
        self.setup, maximum = setup.solve(self.search)
        self._adopt(self.setup.objective, maximum)

    def _adopt(self, objective: Objective, maximum: Maximum) -> None:
        problems = [p for p in problems_of(maximum, self.setup.coordinates) if p.kind != "at_bound"]
        if "unfinished" in maximum.causes or maximum.value == math.inf:
            raise FitError(problems)
        top = replace(maximum.end[[0]], x=maximum.x[None].copy(), value=np.array([maximum.value]))
        self.observed, self.problems = Curve(Neighbourhood(objective, self.setup.box, top), self.index), problems

    def settled(self, compute: Callable[[], T]) -> T:
        """`compute()`, begun again from a new free fit whenever a conditional one turns out higher."""
        for _ in range(_MOST_REFITS):
            try:
                with blas_for(self.setup.objective):
                    return compute()
            except _Higher as higher:
                objective, box = self.observed.near.objective, self.setup.box
                self._adopt(
                    objective, diagnose(objective, box, climb(objective, higher.x[None], box, most_steps=MOST_STEPS))
                )
                for name in ("background", "meaningless", "asimov"):
                    vars(self).pop(name, None)
        message = (
            f"fits with `{self.name}` held kept beating the free fit, so its maximum is unknown. Try `search=True`."
        )
        raise FitError([Problem("not_converged", (self.name,), message)])

    def require_inside(self, value: float) -> None:
        box = self.setup.box
        if not (math.isfinite(value) and box.contains(np.full(box.low.size, value))[self.index]):
            raise InputError(
                f"`{self.name}` cannot be {value:g}: it ranges from {box.low[self.index]:g} to {self.high:g}"
            )

    def report(self, problem: Problem) -> None:
        if not any(known.kind == problem.kind and known.parameters == problem.parameters for known in self.problems):
            self.problems.append(problem)

    def _checked(self, found: Points, values: Array, data: str) -> Points:
        if self.null != self.named_null:  # a density that still falls steeply there is 0 on the open end itself
            found.value[(values == self.null) & (found.slope * (self.null - self.named_null) > 1e-3)] = -np.inf
        for value in values[np.isnan(found.value)][:1]:
            message = (
                f"the fit to the {data} data with `{self.name}` = {value:g} did not converge, so what needs it is NaN. "
                "Look at `profile`, or give `bounds` that keep the model valid."
            )
            self.report(Problem("not_converged", (self.name,), message))
        return found

    def on_observed(self, values: Array, tolerance: float = _FOR_HEIGHTS) -> Points:
        found = self.observed.at(values, tolerance)
        if (higher := found.value > self.observed.top + HIGHER + 1e-11 * abs(self.observed.top)).any():
            raise _Higher(found.x[higher][0])
        return self._checked(found, values, "observed")

    def on_asimov(self, values: Array, curve: Curve) -> Points:
        return self._checked(curve.at(values), values, "Asimov")

    def conditional(self, value: float) -> Points:
        """The one fit to the observed data with the parameter of interest at `value`."""
        top = self.observed.near.top
        if value == self.observed.best:
            return Points(top.x, top.value, top.gradient[:, self.index], top.converged)
        return self.on_observed(np.array([value]), TOLERANCE)

    @cached_property
    def background(self) -> Points:
        return self.conditional(self.null)

    def drawable(self, found: Points) -> Array:
        """The point of a conditional fit, for data to be made from."""
        if not np.isfinite(found.value[0]):
            value = found.x[0, self.index]
            cause = "did not converge" if np.isnan(found.value[0]) else "finds the data impossible"
            message = (
                f"the fit with `{self.name}` = {value:g} {cause}, so there is nothing to base expected results on. "
                "Give the model some background, another `null`, or `bounds` that keep it valid."
            )
            raise FitError([Problem("not_converged", (self.name,), message)])
        return np.asarray(found.x[0])

    @cached_property
    def meaningless(self) -> list[str]:
        """The parameters that the data no longer determine without the signal, such as the place of a peak."""
        near, box, found = self.observed.near, self.setup.box, self.background
        structure, x = near.objective.structure, found.x
        if not np.isfinite(found.value[0]) or (found.is_regular[0] and self.observed.best == self.null):
            return []
        curvature, inside = near.curvature_at(x[0]), box.free & (box.low < x) & (x < box.high)
        inside[:, self.index] = False
        is_flat = inside & (np.abs(structure.diagonal(curvature)) <= 1e-8 * structure.diagonal(near.top.curvature))
        if not is_flat.any() and not structure.factor(curvature, inside).ok[0]:
            is_flat = flatness_of(structure, curvature[0], inside[0]).is_flat[None]
        return self.setup.coordinates.labels_of(np.flatnonzero(is_flat[0])) if is_flat.any() else []

    def require_regular_background(self) -> None:
        """The asymptotic laws need every other parameter to keep its meaning without the signal."""
        if labels := self.meaningless:
            message = (
                f"with `{self.name}` = {self.named_null:g} the data do not determine {listed(labels)}, so the "
                "asymptotic formulas do not hold. Fix it, which gives a local result, or use `toys`."
            )
            self.report(Problem("not_identified", tuple(labels), message))

    def prepare_for_toys(self) -> None:
        """Toys allow for such a parameter, if every fit searches: it gives a maximum at every bump of the data."""
        if self.search is None and self.meaningless:
            self.search = True
            self._fit()
        self.problems = [p for p in self.problems if p.kind != "not_identified" or self.name in p.parameters]

    @property
    def has_asimov(self) -> bool:
        return isinstance(self.setup.density, ModelDensity)

    def asimov_about(self, x: Array) -> Curve:
        """The profile of the mean log density of data that are drawn at `x`, which is its maximum."""
        mean_data = self._experiment.mean_data
        objective = Averaged(self._experiment, x) if mean_data is None else mean_data.at(x)
        value = objective.slopes(x[None])[0][0]
        if not np.isfinite(value):
            message = f"the Asimov data at `{self.name}` = {x[self.index]:g} have no finite log density; use toys."
            raise FitError([Problem("no_finite_start", (self.name,), message)])
        return Curve(self.observed.near.about(objective, x, value), self.index)

    @cached_property
    def asimov(self) -> Curve:
        return self.asimov_about(self.drawable(self.background))

    def check_precision(self, curve: Curve) -> None:
        """Simulated Asimov data are judged at the last point that was fitted to them."""
        objective = curve.near.objective
        if isinstance(objective, Averaged) and (noise := objective.noise(curve.known[-1])) > 0.03:
            message = (
                f"the Asimov data had to be simulated, which leaves their statistic uncertain by {noise:.0%}; use toys."
            )
            self.report(Problem("poor_approximation", (self.name,), message))

    @property
    def method(self) -> str:
        is_simulated = self.has_asimov and self._experiment.mean_data is None
        return "asymptotic, simulated Asimov data" if is_simulated else "asymptotic"


def _rebounded(setup: Setup, element: int, side: str, end: float) -> Setup:
    """With another "low" or "high" bound on one flat model value. NaN leaves that of its set."""
    ends, unstarted = getattr(setup.choices, side).copy(), np.nan * setup.choices.start
    ends[element] = end
    choices = replace(setup.choices, **{side: ends})
    box = box_and_start(setup.coordinates, replace(choices, start=unstarted))[0]
    start = np.maximum(setup.start, box.low)
    return replace(
        setup,
        choices=replace(choices, start=np.fmax(choices.start, choices.low) + 0 * choices.start),
        box=box,
        start=start,
    )


def _require_likelihood(setup: Setup) -> None:
    if isinstance(setup.density, ModelDensity) and not isinstance(setup.density.target.subject, Likelihood):
        names = targets(setup.module)["likelihood"] if setup.module else []
        remedy = f"name {listed(names)} as the target" if names else "make one with `likelihoodof`"
        raise InputError(f"a test needs a likelihood, and `{setup.density.name}` is not one; {remedy}")
